"""Halide's halide_buffer_t and the classes around it. Its first dimension, x, becomes the last axis."""

from __future__ import annotations

from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.adapter import Adapter, NotAllocated, NotDense, garbage
from dbgext.native.process import Process
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import MAX_RANK, TensorView, shape_text

_BUFFER = "16xQQBBHiQ"  # host, flags, the type's code, bits and lanes, dimensions, dim
_DIMENSION, _DIMENSION_BYTES = "iii", 16  # min, extent, stride
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat"}
_DEVICE_DIRTY = 2
_HANDLE = "Halide::Buffer"


def buffer_view(process: Process, address: int) -> TensorView:
    """Takes a halide_buffer_t, or a Runtime::Buffer, which begins with one."""
    host, flags, code, bits, lanes, rank, dims = process.memory.unpack(_BUFFER, address)
    if flags & _DEVICE_DIRTY and flags < 4:
        raise NotDense("the buffer's newest values are on a device", "stop after its copy_to_host()")
    if not host and 0 <= rank <= MAX_RANK:
        raise NotAllocated
    dtype = DTYPES.get("bool" if (code, bits) == (1, 1) else f"{_KINDS.get(code)}{bits}")
    if dtype is None or dtype.group > 1 or lanes != 1 or not 0 <= rank <= MAX_RANK:
        raise garbage(
            "Halide", address, f"{rank} dimensions of type code {code}, {bits} bits and {lanes} lanes"
        )
    axes = [process.memory.unpack(_DIMENSION, dims + _DIMENSION_BYTES * n) for n in reversed(range(rank))]
    starts, shape, strides = (tuple(axis[part] for axis in axes) for part in range(3))
    notes = ["x is the last axis"] * (rank > 1) + [f"starts at {shape_text(starts)}"] * any(starts)
    return TensorView(host, shape, dtype, strides, type_name="halide_buffer_t", note=", ".join(notes))


def typed_view(process: Process, value: Value) -> TensorView:
    if template_name(value.type.names[-1]) != _HANDLE:
        return buffer_view(process, cxx.address_of(value))
    contents = cxx.nested_member(value, "ptr")
    if contents and not contents.integer():
        raise NotAllocated
    buffer = find_member(contents.dereference(), "buf") if contents else None
    if buffer is None:
        raise DbgextError(f"the debug info of {_HANDLE} lacks its contents", "build with -fstandalone-debug")
    return buffer_view(process, cxx.address_of(buffer))


ADAPTER = Adapter(("halide_buffer_t", "Halide::Runtime::Buffer", _HANDLE), buffer_view, typed_view)
