"""PyTorch's at::Tensor and c10::TensorImpl."""

from __future__ import annotations

import math
import struct

from dbgext.debugger.values.adapter import (
    Adapter,
    NotAllocated,
    NotDense,
    behind_handle,
    garbage,
    on_device,
)
from dbgext.debugger.values.cuda import CUDA_DRIVER
from dbgext.debugger.values.devices import OnCuda, OnDevice
from dbgext.native.facts import Facts, Schema, facts_for
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import PYTHON_HEADER, class_names
from dbgext.native.runtimes import Runtime, version_in
from dbgext.runtimes.torch.devices import copy_to_host
from dbgext.runtimes.torch.enums import enum_name
from dbgext.support.errors import WRAPPER, DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import MAX_RANK, TensorView

_PYTHON_CLASSES = ("torch._C.TensorBase", "torch._C._TensorBase")
INLINE_RANK = 5
_DTYPE_TO_FLAGS, _IS_A_WRAPPED_NUMBER = 5, 0x80  # a bit field has no offset to ask the compiler for
_DTYPE_TO_DEVICE = 2
_RANK = "c10::TensorImpl.sizes_and_strides_.size_"
_SIZES = "c10::TensorImpl.sizes_and_strides_.inlineStorage_"
_STORAGE = "c10::TensorImpl.storage_"
_OFFSET = "c10::TensorImpl.storage_offset_"
_COUNT = "c10::TensorImpl.numel_"
_DTYPE = "c10::TensorImpl.data_type_"
_KEYS = "c10::TensorImpl.key_set_"
_DATA = "c10::StorageImpl.data_ptr_.ptr_.data_"
_DEVICE = "c10::StorageImpl.data_ptr_.device_.type_"
_BYTES = "c10::StorageImpl.size_bytes_"
_BACKEND_BITS = "c10::BackendComponent.EndOfBackendKeys"

# The types whose names differ from ours. Integers of fewer than 8 bits take a byte each.
_DTYPES = {
    "qint8": "int8", "quint8": "uint8", "qint32": "int32", "float4_e2m1fn_x2": "float4_e2m1fn",
    "bits16": "uint16", **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2"), "uint8"),
    **{f"{kind}{bits}": f"{kind}8" for kind in ("int", "uint") for bits in range(1, 8)},
}  # fmt: skip
_ENUMS = {
    "c10::DeviceType": ("CPU", "CUDA", "HIP", "XLA", "XPU", "MPS", "Meta"),
    "c10::DispatchKey": ("Conjugate", "Negative", "ZeroTensor", "Python"),
    "c10::BackendComponent": ("EndOfBackendKeys",),
}
_PLAIN_CLASSES = ("c10::TensorImpl", "at::QTensorImpl")
# Subclasses of TensorImpl, and how to get a plain tensor from each.
_NOT_DENSE = {
    "Sparse": ("sparse", "read its .values() or .to_dense()"),
    "Opaque": ("in the opaque mkldnn layout", "read its .to_dense()"),
    "Nested": ("nested", "read one of its .unbind()"),
}


class Undefined(NotDense):
    code = "undefined"


class NoData(NotDense):
    code = "no_data"


class Wrapper(NotDense):
    code = WRAPPER


def version(module: Module) -> str | None:
    header = "include/torch/csrc/api/include/torch/version.h"
    return version_in(
        module, r'(?:__version__ = |TORCH_VERSION\s+\\?\s*)["\'](\d+\.\d+\.\d+)', "version.py", header
    )


SCHEMA = Schema(
    "torch",
    r"libc10\.so",
    ("c10/core/TensorImpl.h", "c10/core/StorageImpl.h"),
    (
        *(_RANK, _SIZES, _STORAGE, _OFFSET, _COUNT, _DTYPE, _KEYS, _DATA, _DEVICE, _BYTES),
        *(f"{enum}.{name}" for enum, names in _ENUMS.items() for name in names),
    ),
    version,
    flags=lambda include: ["-std=c++20"],
    enums=frozenset(_ENUMS),
)


def find_impl(process: Process, address: int) -> tuple[int, str] | None:
    return behind_handle(
        process, address, lambda name: "TensorImpl" in name or name.endswith("TensorWrapper")
    )


def _has_key(facts: Facts, keys: int, name: str) -> bool:
    return bool(keys >> (facts[_BACKEND_BITS] + facts[f"c10::DispatchKey.{name}"] - 1) & 1)


def _check_class(name: str) -> None:
    if name == "c10::UndefinedTensorImpl":
        raise Undefined("the tensor is undefined", "stop after it has been assigned")
    if name not in _PLAIN_CLASSES:
        unknown = (f"a wrapper ({name})", "read the tensor that it wraps")
        what, hint = next((text for part, text in _NOT_DENSE.items() if part in name), unknown)
        raise NotDense(f"the tensor is {what}", hint)


def _dtype_of(code: int) -> DType:
    name = enum_name("ScalarType", code)
    if (dtype := DTYPES.get(_DTYPES.get(name, name))) is None:
        raise DbgextError(f"torch dtype {name} is not supported", "read a .view(torch.uint8)")
    return dtype


def _unpaired(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shape and strides of single values, given those of pairs.

    The axis along which the pairs follow each other doubles, as in a .safetensors file.
    Without such an axis, one is added.
    """
    adjacent = [axis for axis, stride in enumerate(strides) if stride == 1]
    if not adjacent:
        return (*shape, 2), (*(2 * stride for stride in strides), 1)
    packed = max(adjacent, key=lambda axis: (shape[axis] > 1, axis))
    return (
        tuple(2 * size if axis == packed else size for axis, size in enumerate(shape)),
        tuple(1 if axis == packed else 2 * stride for axis, stride in enumerate(strides)),
    )


def _check_device(process: Process, impl: int) -> None:
    """A device may have a class of its own, with no storage."""
    facts = facts_for(process, SCHEMA)
    kind, _, is_set = process.memory.unpack("bb?", impl + facts[_DTYPE] + _DTYPE_TO_DEVICE)
    if is_set and (device := enum_name("DeviceType", kind)) not in ("cpu", "meta"):
        raise OnDevice(device, lambda debuggee: copy_to_host(debuggee, impl, _dtype_of))


def gpu_of(process: Process, impl: int) -> int | None:
    """Return the number of the CUDA device that a tensor is on."""
    at = impl + facts_for(process, SCHEMA)[_DTYPE] + _DTYPE_TO_DEVICE
    kind, index, is_set = process.memory.unpack("bb?", at)
    return index if is_set and enum_name("DeviceType", kind) == "cuda" else None


def tensor_view(
    process: Process, address: int, found: tuple[int, str] | None = None, reads_cuda: bool = False
) -> TensorView:
    """`found` is what `find_impl` gives. With `reads_cuda`, the process's memory includes its GPUs'."""
    found = found or find_impl(process, address)
    if found is None:
        process.memory.pointer(address)
        raise garbage("torch", address, "no TensorImpl vtable")
    impl, class_name = found
    facts, memory = facts_for(process, SCHEMA), process.memory
    if class_name not in _PLAIN_CLASSES and not any(part in class_name for part in _NOT_DENSE):
        _check_device(process, impl)
    _check_class(class_name)
    header = memory.read(impl, max(facts[_KEYS], facts[_DTYPE], facts[_COUNT]) + 8)

    def word(query: str) -> int:
        return int.from_bytes(header[facts[query] : facts[query] + 8], "little")

    rank, keys, storage = word(_RANK), word(_KEYS), word(_STORAGE)
    if rank > MAX_RANK:
        raise garbage("torch", impl, f"rank {rank}")
    if rank <= INLINE_RANK:
        numbers = struct.unpack_from(f"<{2 * INLINE_RANK}q", header, facts[_SIZES])
        shape, strides = numbers[:rank], numbers[INLINE_RANK : INLINE_RANK + rank]
    else:
        numbers = memory.unpack(f"{2 * rank}q", word(_SIZES))
        shape, strides = numbers[:rank], numbers[rank:]
    if not storage:
        raise NotAllocated
    if not (process.class_at(storage) or "").endswith("StorageImpl"):
        raise garbage("torch", impl, "no StorageImpl vtable")
    device = facts.names("c10::DeviceType").get(memory.integer(storage + facts[_DEVICE], 1), "accelerator")
    if device == "Meta" or _has_key(facts, keys, "ZeroTensor"):
        raise NoData("the tensor is a meta or zero tensor, which has no data", "read a real one")
    if device != "CPU" and not (reads_cuda and device == "CUDA"):
        # PyTorch's own copy waits for no other stream, and could ruin a capture. ROCm goes by CUDA's name.
        if device == "CUDA" and process.module_named(CUDA_DRIVER):
            raise OnCuda(lambda: tensor_view(process, address, found, reads_cuda=True))
        _check_device(process, impl)
        raise on_device(device)
    if math.prod(shape) != word(_COUNT):
        raise garbage("torch", impl, "its sizes and element count disagree")
    code = word(_DTYPE) & 0xFFFF
    dtype, is_quantised = _dtype_of(code), enum_name("ScalarType", code).startswith("q")
    data = memory.pointer(storage + facts[_DATA])
    if not data and word(_COUNT):
        if _has_key(facts, keys, "Python"):
            raise Wrapper("the tensor is a Python subclass with no data", "read the tensor that it wraps")
        raise NotAllocated
    if dtype.group > 1:
        shape, strides = _unpaired(shape, strides)
    return TensorView(
        data,
        shape,
        dtype,
        strides,
        word(_OFFSET) * dtype.group,
        allocation_size=memory.pointer(storage + facts[_BYTES]),
        conjugate=_has_key(facts, keys, "Conjugate"),
        negate=_has_key(facts, keys, "Negative"),
        type_name="at::Tensor",
        note="quantised codes; --scale and --zero-point dequantise them" if is_quantised else "",
    )


def header_layouts(facts: Facts) -> tuple[struct.Struct, slice]:
    """What `tensor_view` goes by: a TensorImpl's storage and geometry, and a part of that storage."""
    start = min(facts[each] for each in (_RANK, _SIZES, _OFFSET, _COUNT, _DTYPE, _KEYS))
    end = max(facts[_KEYS], facts[_DTYPE], facts[_COUNT]) + 8
    layout = struct.Struct(f"<{facts[_STORAGE]}xQ{start - facts[_STORAGE] - 8}x{end - start}s")
    return layout, slice(facts[_DATA], max(facts[_DEVICE], facts[_BYTES]) + 8)


def placing_words(process: Process, handle: int) -> list[int]:
    """Return the addresses of the words that say where an at::Tensor lies, and in what shape."""
    facts, memory = facts_for(process, SCHEMA), process.memory
    impl = memory.pointer(handle)
    axes = range(min(memory.pointer(impl + facts[_RANK]), INLINE_RANK))
    words = [handle, *(impl + facts[each] for each in (_STORAGE, _OFFSET, _RANK))]
    words += [impl + facts[_SIZES] + 8 * (first + axis) for first in (0, INLINE_RANK) for axis in axes]
    storage = memory.pointer(impl + facts[_STORAGE])
    return [*words, storage + facts[_DATA]] if storage else words


def is_wrapped_number(process: Process, impl: int) -> bool:
    """Whether the tensor only carries a Python number to an operator."""
    flags = impl + facts_for(process, SCHEMA)[_DTYPE] + _DTYPE_TO_FLAGS
    return bool(process.memory.integer(flags, 1) & _IS_A_WRAPPED_NUMBER)


def python_handle(process: Process, address: int, header: int = PYTHON_HEADER) -> int | None:
    """Older releases, such as 2.8, keep it in a MaybeOwned, which starts with a flag."""
    if not set(_PYTHON_CLASSES) & set(class_names(process.memory, address, header)):
        return None
    inside = address + header
    return inside if find_impl(process, inside) else inside + 8


def _python_view(process: Process, address: int) -> TensorView:
    return tensor_view(process, python_handle(process, address) or address)


ADAPTER = Adapter(
    ("at::Tensor", "at::TensorBase", "c10::TensorImpl"),
    tensor_view,
    recognises=lambda process, address: find_impl(process, address) is not None,
    python_types=dict.fromkeys(_PYTHON_CLASSES, _python_view),
)
RUNTIME = Runtime(
    libraries=r"libtorch_cpu\.so|libc10\.so",
    version=version,
    operator_frame=r"at::_ops::(\w+)::call",
    traced_in=r"libtorch_cpu\.so",
    python_packages="torch",
    python_files="-packages/(torch|triton)/|^<eval_with_key",
)
