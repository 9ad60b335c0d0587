"""OpenCV's cv::Mat, with its channels as the last axis, as in the Python bindings."""

from __future__ import annotations

import contextlib
from typing import NamedTuple

from dbgext.debugger.values.adapter import Adapter, NotAllocated, element_strides, garbage
from dbgext.native.process import Process
from dbgext.native.runtimes import Runtime
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import MAX_RANK, TensorView

_MAGIC = 0x42FF  # in the upper half of `flags`, of Mat and UMat alike
_TYPE_MASK = 0xFFF
_DEPTHS = (
    "uint8", "int8", "uint16", "int16", "int32", "float32", "float64", "float16",
    "bfloat16", "bool", "uint64", "int64", "uint32",
)  # fmt: skip
_MARK_OF_5, _MAX_RANK_OF_5 = 153, 10  # OpenCV 5 keeps this number before the data pointer
_PROXY_OF_MAT = 1


class _Header(NamedTuple):
    depth: int
    channels: int
    sizes: tuple[int, ...]
    steps: tuple[int, ...]
    data: int
    start: int
    limit: int


def _header(process: Process, address: int) -> _Header | None:
    """Each layout keeps its rank twice, which tells it from the other and from a UMat."""
    memory = process.memory
    flags, rank, mark = memory.unpack("Ii8xi", address)
    if flags >> 16 != _MAGIC or not 0 <= rank <= MAX_RANK:
        return None
    if mark == _MARK_OF_5:
        data, start, limit, copy = memory.unpack("QQ8xQ16xi", address + 24)
        sizes, steps, depth_bits = address + 84, address + 128, 5
        if max(copy, 0) != rank or rank > _MAX_RANK_OF_5:  # the copy is -1 when it is empty
            return None
    else:
        data, start, limit, sizes, steps = memory.unpack("QQ8xQ16xQQ", address + 16)
        depth_bits = 3
        if (rank <= 2 and sizes != address + 8) or memory.integer(sizes - 4, 4) != rank:
            return None
    channels, depth = divmod(flags & _TYPE_MASK, 1 << depth_bits)
    shape, byte_strides = memory.unpack(f"{rank}i", sizes), memory.unpack(f"{rank}q", steps)
    return _Header(depth, channels + 1, shape, byte_strides, data, start, limit)


def _find(process: Process, address: int) -> _Header | None:
    """A Mat, or the one that an InputArray or OutputArray stands for."""
    with contextlib.suppress(UnreadableMemory):
        flags, held = process.memory.unpack("I4xQ", address)
        return _header(process, held if flags >> 16 & 31 == _PROXY_OF_MAT else address)
    return None


def mat_view(process: Process, address: int) -> TensorView:
    found = _find(process, address)
    if found is None:
        process.memory.pointer(address)
        raise DbgextError(
            f"there is no cv::Mat at {address:#x}",
            "it may be freed, a UMat, or an InputArray of something else, so name the object itself",
        )
    if not found.data and (not found.sizes or 0 not in found.sizes):
        raise NotAllocated
    if found.depth >= len(_DEPTHS):
        raise DbgextError(f"OpenCV depth {found.depth} is not supported", "read its convertTo(CV_32F)")
    dtype, shape = DTYPES[_DEPTHS[found.depth]], found.sizes
    strides = element_strides(shape, found.steps, dtype)
    if found.data < found.start or (strides and shape[-1] > 1 and strides[-1] != found.channels):
        raise garbage("OpenCV", address, "its steps do not fit its type")
    if found.channels > 1:
        shape, strides = (*shape, found.channels), (*strides, 1)
    return TensorView(
        found.data, shape, dtype, strides, allocation_size=found.limit - found.data, type_name="cv::Mat"
    )


ADAPTER = Adapter(
    ("cv::Mat", "cv::Mat_"),
    mat_view,
    recognises=lambda process, address: _find(process, address) is not None,
    holder_names=("cv::_InputArray",),
    bases={"cv::Mat_": "cv::Mat"},
)
RUNTIME = Runtime(libraries=r"libopencv_core\.so")
