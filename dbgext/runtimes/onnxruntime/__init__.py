"""ONNX Runtime's Tensor, OrtValue and Ort::Value.

Its internal headers do not compile outside its own build. The few offsets here have held for years, and
every tensor is checked against them: its element type by RTTI, and its shape by pointing into itself.
"""

from __future__ import annotations

import struct

from dbgext.debugger.values.adapter import Adapter, NotAllocated, NotDense, on_device
from dbgext.debugger.values.devices import on_cuda
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.rtti import vtables
from dbgext.native.runtimes import Runtime, version_in
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import MAX_RANK, TensorView

LIBRARY = r"libonnxruntime\.so|onnxruntime_pybind11_state"
LAUNCH_STEP = "N11onnxruntime16LaunchKernelStepE"
VALUE_SIZE = 24  # a shared_ptr and a type
VALUE_TYPE = 16
# Data, the shape's span (rank and pointer), its heap buffer, the element type, the allocator's name.
_TENSOR = struct.Struct("<Q16xQQ40xQQQ")
_SMALL_SHAPE, _ELEMENT_TYPE = 40, 88
_STRING = 8
ELEMENT_TYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool",
    10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16", 17: "float8_e4m3fn",
    18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz", 21: "uint4", 22: "int4",
    23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip
_OTHER_VALUES = {
    "onnxruntime::SequenceTensorType": "a sequence",
    "onnxruntime::SequenceType<": "a sequence",
    "onnxruntime::MapType<": "a map",
    "onnxruntime::SparseTensorType": "a sparse tensor",
    "onnxruntime::OpaqueType<": "an opaque value",
}
_TENSOR_VALUE = "onnxruntime::TensorType"


def version(module: Module) -> str | None:
    return (
        version_in(module, r'__version__ = "(.+)"', "__init__.py")
        or version_in(module, r"Version: (\S+)", "lib/pkgconfig/libonnxruntime.pc")
        or module.name.partition(".so.")[2]
        or None
    )


def _class_behind(process: Process, address: int) -> str:
    try:
        return process.class_at(process.memory.pointer(address)) or ""
    except UnreadableMemory:
        return ""


def _is_tensor(process: Process, address: int) -> bool:
    if not _class_behind(process, address + _ELEMENT_TYPE).startswith("onnxruntime::PrimitiveDataType<"):
        return False
    _, first, second, heap, _, _ = _TENSOR.unpack(process.memory.read(address, _TENSOR.size))
    rank, sizes = sorted((first, second))  # gsl::span and std::span keep them in opposite orders
    return rank <= MAX_RANK and sizes in (address + _SMALL_SHAPE, heap)


def _is_value(process: Process, address: int) -> bool:
    return _class_behind(process, address + VALUE_TYPE).startswith((_TENSOR_VALUE, *_OTHER_VALUES))


def _dtype(process: Process, element_type: int) -> DType:
    size, number = process.memory.unpack("Qi", element_type + 16)
    if number == _STRING:
        raise NotDense("a tensor of strings has no numbers", "read the node that converts them")
    if number not in ELEMENT_TYPES or DTYPES[ELEMENT_TYPES[number]].size != size:
        raise DbgextError(f"ONNX element type {number} is not supported", "read the result of a Cast")
    return DTYPES[ELEMENT_TYPES[number]]


def _tensor_view(process: Process, address: int, type_name: str) -> TensorView:
    data, first, second, _, element_type, place = _TENSOR.unpack(process.memory.read(address, _TENSOR.size))
    rank, sizes = sorted((first, second))
    shape = process.memory.unpack(f"{rank}q", sizes) if rank else ()
    view = TensorView(data, shape, _dtype(process, element_type), type_name=type_name)
    if view.size and not data:
        raise NotAllocated
    allocator = process.memory.c_string(place, 64) if view.size else "Cpu"
    if not any(word in allocator.lower() for word in ("cpu", "pinned")):
        raise on_cuda(view) if allocator == "Cuda" else on_device(allocator)
    return view


def _unverified(process: Process, address: int) -> DbgextError:
    module = process.module_named(LIBRARY)
    release = version(module) if module else None
    return DbgextError(
        f"{address:#x} is not a live tensor of ONNX Runtime {release or '(unknown release)'}, "
        "or this build lays its tensors out in another way",
        "check the expression and the frame, and see docs/runtimes.md for supported builds",
    )


def value_view(process: Process, value: int) -> TensorView:
    """Of an OrtValue."""
    tensor, kind = process.memory.pointer(value), _class_behind(process, value + VALUE_TYPE)
    for prefix, noun in _OTHER_VALUES.items():
        if kind.startswith(prefix):
            raise NotDense(f"the value is {noun}, not a dense tensor", "read a tensor taken from it")
    if not tensor:
        raise NotAllocated
    if not (kind.startswith(_TENSOR_VALUE) and _is_tensor(process, tensor)):
        raise _unverified(process, value)
    return _tensor_view(process, tensor, "OrtValue")


def _value_at(process: Process, address: int) -> int | None:
    """An OrtValue, or the one that a handle holds. The handle comes first: anything may lie beside it."""
    try:
        held = process.memory.pointer(address)
    except UnreadableMemory:
        return None
    return next((each for each in (held, address) if _is_value(process, each)), None)


def view(process: Process, address: int) -> TensorView:
    if value := _value_at(process, address):
        return value_view(process, value)
    if _is_tensor(process, address):
        return _tensor_view(process, address, "onnxruntime::Tensor")
    raise _unverified(process, address) if process.memory.pointer(address) else NotAllocated


def _python_view(process: Process, address: int) -> TensorView:
    return value_view(process, process.memory.pointer(address + PYTHON_HEADER))


ADAPTER = Adapter(
    (
        "Ort::Value",
        "Ort::ConstValue",
        "Ort::UnownedValue",
        "Ort::detail::ConstValueImpl",
        "Ort::detail::ValueImpl",
        "OrtValue",
        "onnxruntime::Tensor",
    ),
    view,
    recognises=lambda process, address: _is_tensor(process, address) or bool(_value_at(process, address)),
    python_types={"onnxruntime.capi.onnxruntime_pybind11_state.OrtValue": _python_view},
)
RUNTIME = Runtime(
    libraries=LIBRARY,
    version=version,
    ignores_caps=True,
    traced_in=LIBRARY,
    is_linked_into=lambda program: LAUNCH_STEP in vtables(program, LAUNCH_STEP),
    python_packages="onnxruntime",
    python_files="/onnxruntime/capi/",
    namespaces=("onnxruntime::", "OrtApis::"),
)
