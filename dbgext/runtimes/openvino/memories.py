"""The CPU plugin's memory objects, as tensors in their logical order."""

from __future__ import annotations

import math

from dbgext.debugger.values.adapter import NotAllocated
from dbgext.runtimes.openvino.library import FIRST_METHOD, Library, Unrecognised
from dbgext.support.errors import DbgextError
from dbgext.tensor.layouts import blocked_tag
from dbgext.tensor.view import Blocking, TensorView

MEMORY = "ov::intel_cpu::IMemory"
_BLOCK, _DESCRIPTOR = "ov::intel_cpu::IMemoryBlock", "ov::intel_cpu::MemoryDesc"
_BLOCKED, _OF_ONEDNN = "ov::intel_cpu::BlockedMemoryDesc", "ov::intel_cpu::DnnlMemoryDesc"
_EMPTY = "ov::intel_cpu::EmptyMemoryDesc"
_MEMORY_SIZE = 96
_VECTOR = 24
_SHAPE = 24  # in a MemoryDesc: the least, the greatest and the actual sizes
_AFTER_VECTORS = (
    8 + 4 * _VECTOR
)  # in a BlockedMemoryDesc; a CpuBlockedMemoryDesc has its type and offset there
_ONEDNN_SIZES, _ONEDNN_OFFSET = 8, 304  # in a dnnl_memory_desc
_UNDEFINED = (1 << 64) - 1


def _laid_out(
    shape: tuple[int, ...], sizes: tuple[int, ...], strides: tuple[int, ...], order: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[Blocking | None, ...], str]:
    """Return each axis's stride and blocks, and the layout's name. `order` has the axis of each size."""
    rank = len(shape)
    steps = sorted((stride, size) for size, stride in zip(sizes, strides) if size > 1)
    if not (
        len(sizes) == len(strides) == len(order)
        and sorted(order[:rank]) == list(range(rank))
        and max(order) < rank
        and all(stride * size <= outer for (stride, size), (outer, _) in zip(steps, steps[1:]))
    ):
        raise Unrecognised("layout of a memory descriptor")
    outer, blocking = [], []
    for axis, length in enumerate(shape):
        (count, stride), *inner = (each[:2] for each in zip(sizes, strides, order) if each[2] == axis)
        if count != -(-length // math.prod(size for size, _ in inner)):
            raise Unrecognised("layout of a memory descriptor")
        outer.append(stride)
        blocking.append(Blocking(tuple(inner[::-1])) if inner else None)
    return tuple(outer), tuple(blocking), blocked_tag(outer, list(zip(order[rank:], sizes[rank:])))


class Memories:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._offsets: dict[tuple[int, str], int] = {}

    def _member(self, memory: int, base: str) -> int:
        library = self._library
        key = library.memory.pointer(memory), base
        if key not in self._offsets:
            self._offsets[key], _ = library.member(memory, _MEMORY_SIZE, base)
        return library.memory.pointer(memory + self._offsets[key])

    def is_a_tensor(self, memory: int) -> bool:
        """Return False for a placeholder, such as an absent bias."""
        library = self._library
        if not memory or library.class_of(memory).endswith("MemoryStub"):
            return False
        return _EMPTY not in library.bases(self._member(memory, _DESCRIPTOR))

    def _offset(self, descriptor: int, shape: tuple[int, ...]) -> int:
        memory, bases = self._library.memory, self._library.bases(descriptor)
        if _OF_ONEDNN not in bases:
            return memory.pointer(descriptor + bases[_BLOCKED] + _AFTER_VECTORS + 8)
        theirs = memory.pointer(descriptor + bases[_OF_ONEDNN] + 8)
        if memory.unpack(f"{len(shape)}Q", theirs + _ONEDNN_SIZES) != shape:
            raise Unrecognised("layout of a oneDNN descriptor")
        return memory.pointer(theirs + _ONEDNN_OFFSET)

    def view(self, memory: int) -> TensorView:
        library = self._library
        descriptor = self._member(memory, _DESCRIPTOR)
        bases = library.bases(descriptor)
        if _BLOCKED not in bases:
            raise DbgextError("OpenVINO keeps it in an opaque format of oneDNN")
        least, _, shape = (library.numbers(descriptor + _SHAPE + _VECTOR * n) for n in range(3))
        if _UNDEFINED in shape:
            raise NotAllocated
        if least != shape:
            raise Unrecognised("layout of a shape")
        dtype = library.dtype(library.call_method(descriptor, FIRST_METHOD) & 0xFFFFFFFF)  # getPrecision
        if 0 in shape:
            return TensorView(0, shape, dtype)
        address = library.call_method(self._member(memory, _BLOCK), FIRST_METHOD)  # getRawPtr
        blocked = descriptor + bases[_BLOCKED]
        sizes, strides, order, starts = (library.numbers(blocked + 8 + _VECTOR * n) for n in range(4))
        if any(starts) or self._offset(descriptor, shape):
            raise DbgextError("OpenVINO keeps it at an offset into its memory, which is not supported")
        if not shape:
            return TensorView(address, (), dtype)
        strides, blocking, name = _laid_out(shape, sizes, strides, order)
        return TensorView(
            address, shape, dtype, strides, 0, blocking if any(blocking) else (), layout_name=name
        )
