"""DLPack's DLTensor, its two managed forms and their Python capsules. The standard fixes the layout."""

from __future__ import annotations

from dbgext.debugger.values.adapter import Adapter, NotAllocated, garbage, on_device
from dbgext.debugger.values.devices import on_cuda
from dbgext.native.process import Process
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.view import MAX_RANK, TensorView

_TENSOR = "Qi4xiBBHQQQ"  # data, device, rank, type code, bits, lanes, sizes, strides, byte offset
_VERSIONED_HEAD = 32  # it ends with the flags
_IS_PADDED = 1 << 2  # a value of fewer than 8 bits takes a whole byte
_LATEST_MINOR = 255  # no pointer looks like a version number this small
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_TYPES = {
    6: "bool", 10: "float8_e4m3fn", 11: "float8_e4m3fnuz", 12: "float8_e5m2", 13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu", 17: "float4_e2m1fn",
}  # fmt: skip
_HOST_DEVICES = (1, 3, 11)  # the CPU, and memory that CUDA or ROCm has pinned
_CUDA_DEVICES = (2, 13)  # its own memory, and managed memory
_DEVICES = {4: "OpenCL", 7: "Vulkan", 8: "Metal", 10: "ROCm", 14: "oneAPI"}
_LAST_DEVICE = 63


def _dtype(code: int, bits: int, flags: int) -> DType:
    dtype = DTYPES.get(_NAMED_TYPES.get(code) or f"{_KINDS.get(code)}{bits}")
    if dtype is None or 8 * dtype.size != bits * dtype.group or (bits < 8 and flags & _IS_PADDED):
        raise DbgextError(
            f"DLPack type {code} of {bits} bits is not supported", "give its data with --shape and --dtype"
        )
    return dtype


def tensor_view(process: Process, address: int) -> TensorView:
    memory = process.memory
    major, minor = memory.unpack("II", address)
    flags = 0
    if major == 1 and minor <= _LATEST_MINOR:
        address += _VERSIONED_HEAD
        flags = memory.pointer(address - 8)
    data, device, rank, code, bits, lanes, sizes, steps, offset = memory.unpack(_TENSOR, address)
    if not (0 <= rank <= MAX_RANK and 0 < device <= _LAST_DEVICE and lanes):
        raise garbage("DLPack", address, f"rank {rank} on device {device}")
    if device not in (*_HOST_DEVICES, *_CUDA_DEVICES):
        raise on_device(_DEVICES.get(device, "accelerator"))
    shape = memory.unpack(f"{rank}q", sizes)
    strides = memory.unpack(f"{rank}q", steps) if steps else ()
    if not data and 0 not in shape:
        raise NotAllocated
    if lanes > 1:
        shape, strides = (*shape, lanes), strides and (*(lanes * stride for stride in strides), 1)
    view = TensorView(data + offset, shape, _dtype(code, bits, flags), strides, type_name="DLTensor")
    if device in _CUDA_DEVICES:
        raise on_cuda(view)
    return view


def _capsule_view(process: Process, address: int) -> TensorView:
    tensor, name = process.memory.unpack("QQ", address + PYTHON_HEADER)
    label = process.memory.c_string(name) if name else ""
    if label not in ("dltensor", "dltensor_versioned"):  # its consumer renames it, and may have freed it
        raise DbgextError(f"the capsule '{label}' holds no live DLPack tensor", "read the array made from it")
    return tensor_view(process, tensor)


ADAPTER = Adapter(
    ("DLTensor", "DLManagedTensor", "DLManagedTensorVersioned"),
    tensor_view,
    python_types={"PyCapsule": _capsule_view},
)
