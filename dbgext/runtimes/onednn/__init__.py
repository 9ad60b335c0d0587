"""oneDNN 2 and 3 memory objects.

The structures are private, so no header describes them. The descriptor's offsets have held since
version 1; everything else is found by RTTI, and every field is checked before it is believed.
"""

from __future__ import annotations

import struct
from dataclasses import replace

from dbgext.debugger.values.adapter import Adapter, NotAllocated, NotDense, behind_handle, garbage, on_device
from dbgext.native.process import Process
from dbgext.native.runtimes import Runtime
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.layouts import blocked_tag, blocking_for
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

MAX_RANK = 12
_DESCRIPTOR = struct.Struct("<ii96si4x96s96sqi4x96si4x96s96s")
_DESCRIPTOR_IN_MEMORY = 24
_STORAGE_SEARCH = range(_DESCRIPTOR_IN_MEMORY + _DESCRIPTOR.size, 1024, 8)
_STORAGE_DATA = 48
_BLOCKED = 2
_DTYPES = {
    1: "float16", 2: "bfloat16", 3: "float32", 4: "int32", 5: "int8", 6: "uint8", 7: "float64", 8: "bool",
    9: "float8_e5m2", 10: "float8_e4m3fn", 11: "int4", 12: "uint4", 13: "float8_e8m0fnu",
    14: "float4_e2m1fn", 15: "float4_e3m0", 16: "int64",
}  # fmt: skip


def _rank(first: int, second: int) -> int:
    """Later 3.x releases put an "is initialised" byte in front of the rank."""
    return second if first & 0xFF == 1 and 0 < second <= MAX_RANK else first


def descriptor_rank(memory: Memory, descriptor: int) -> int:
    """0 for a descriptor of nothing."""
    first, second, size = memory.unpack("iiq", descriptor)
    return _rank(first, second) if second or size else 0


def descriptor_view(process: Process, descriptor: int, data: int) -> TensorView:
    """The view that a dnnl_memory_desc gives of the buffer at `data`."""
    fields = _DESCRIPTOR.unpack(process.memory.read(descriptor, _DESCRIPTOR.size))
    first, second, dims, dtype, padded, starts, offset, kind, strides, block_count, lengths, axes = fields
    rank = _rank(first, second)
    if kind == 0 and not any(dims):
        raise NotAllocated
    if not 0 < rank <= MAX_RANK:
        raise garbage("oneDNN", descriptor, f"rank {rank}")
    if kind != _BLOCKED:
        raise NotDense(
            f"oneDNN format kind {kind} (packed, Winograd or sparse) is opaque",
            "reorder it to a plain format",
        )
    if dtype not in _DTYPES:
        raise DbgextError(f"oneDNN data type {dtype} is not supported", "reorder it to f32")
    if not 0 <= block_count <= MAX_RANK:
        raise garbage("oneDNN", descriptor, f"{block_count} inner blocks")
    dims, padded, starts, strides = (
        struct.unpack_from(f"<{rank}q", a) for a in (dims, padded, starts, strides)
    )
    inner = list(zip(*(struct.unpack_from(f"<{block_count}q", a) for a in (axes, lengths))))
    if any(not 0 <= axis < rank or not 0 < length <= 1 << 16 for axis, length in inner):
        raise garbage("oneDNN", descriptor, "impossible inner blocks")
    blocking = blocking_for(rank, inner, starts)
    for size, room, start, stride, block in zip(dims, padded, starts, strides, blocking):
        if min(size, start, stride) < 0 or room < size + start:
            raise garbage("oneDNN", descriptor, "sizes, padding and strides disagree")
        offset += 0 if block else start * stride
    tag = blocked_tag(strides, inner)
    return TensorView(data, dims, DTYPES[_DTYPES[dtype]], strides, offset, blocking, layout_name=tag)


def _storage(process: Process, memory: int) -> tuple[int, str]:
    """Version 2 holds a pointer to its storage, and version 3 a vector of them."""
    key = ("onednn storage", process.memory.pointer(memory))
    for place in [process.cache[key]] if key in process.cache else _STORAGE_SEARCH:
        word = process.memory.pointer(memory + place)
        if word and (found := behind_handle(process, word, lambda name: "memory_storage" in name)):
            process.cache[key] = place
            return found
    raise garbage("oneDNN", memory, "no storage")


def descriptor_size(process: Process, memory: int) -> int:
    """From a dnnl_memory, whose storage follows its descriptor."""
    _storage(process, memory)
    return int(process.cache["onednn storage", process.memory.pointer(memory)] - _DESCRIPTOR_IN_MEMORY)


def _find(process: Process, address: int) -> int | None:
    found = behind_handle(process, address, lambda name: name == "dnnl_memory")
    return found[0] if found else None


def memory_view(process: Process, address: int) -> TensorView:
    memory = _find(process, address)
    if memory is None:
        if process.memory.pointer(address) == 0:
            raise NotAllocated
        raise garbage("oneDNN", address, "no dnnl_memory vtable")
    storage, kind = _storage(process, memory)
    if not kind.endswith("::cpu_memory_storage_t"):
        raise on_device("OpenCL or SYCL")
    data = process.memory.pointer(storage + _STORAGE_DATA)
    view = descriptor_view(process, memory + _DESCRIPTOR_IN_MEMORY, data)
    if view.size and not data:
        raise NotAllocated
    return replace(view, type_name="dnnl::memory")


ADAPTER = Adapter(
    ("dnnl::memory", "mkldnn::memory", "dnnl_memory"),
    memory_view,
    recognises=lambda process, address: _find(process, address) is not None,
)
RUNTIME = Runtime(
    libraries=r"libdnnl\.so", traced_in=r"libdnnl\.so", operator_entry=("dnnl_primitive_execute", 4)
)
