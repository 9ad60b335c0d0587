"""TensorView: where each element of a tensor lies in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType, dtype_named

if TYPE_CHECKING:
    from numpy.typing import NDArray

MAX_RANK = 32
MAX_ELEMENTS = 1 << 40
SKETCH_SIZE = 32  # see sketch.py, which needs NumPy
VAST_ELEMENTS, VAST_REPEATS = 1 << 28, 16  # PyTorch's shim has the same

Box = tuple[slice, ...]  # one slice for each axis, each with a start and a stop and no step


@dataclass(frozen=True)
class Blocking:
    """How a blocked axis splits its index. The axis's stride then counts whole blocks."""

    levels: tuple[tuple[int, int], ...]  # (length, stride), innermost first
    start: int = 0
    step: int = 1

    @property
    def length(self) -> int:
        return math.prod(length for length, _ in self.levels)

    def offset(self, index: int, block_stride: int) -> int:
        index, offset = self.start + index * self.step, 0
        for length, stride in self.levels:
            index, remainder = divmod(index, length)
            offset += remainder * stride
        return offset + index * block_stride

    def blocks_holding(self, start: int, stop: int) -> range:
        ends = [(self.start + index * self.step) // self.length for index in (start, stop - 1)]
        return range(min(ends), max(ends) + 1)


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


def column_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return dense_strides(shape[::-1])[::-1]


def shape_text(shape: Sequence[int]) -> str:
    return f"[{', '.join(map(str, shape))}]"


def check_shape(shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise DbgextError(f"rank {len(shape)} is above the limit of {MAX_RANK}", "check the shape")
    if shape and (min(shape) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENTS):
        raise DbgextError(
            f"shape {shape_text(shape)} is not plausible",
            "check --shape, or whether the tensor has been constructed yet",
        )


@dataclass(frozen=True, eq=False)
class Factors:
    """Scales or zero points that differ from one group of a tensor's elements to the next."""

    table: NDArray[Any]  # one number for each group, with an axis for each of `whole`
    whole: tuple[int, ...]  # the shape that was divided into groups
    group: tuple[int, ...]  # the shape of one group
    places: TensorView  # its offsets are each element's row-major position in `whole`

    def sliced(self, index: Sequence[int | slice]) -> Factors:
        return replace(self, places=self.places.sliced(index))


@dataclass(frozen=True)
class TensorView:
    """A tensor's place in memory: `TensorView(address, shape, "f32", strides=...)`.

    Strides and `offset` count elements; no strides means dense row-major.
    """

    address: int
    shape: tuple[int, ...]
    dtype: DType
    strides: tuple[int, ...] = ()
    offset: int = 0
    blocking: tuple[Blocking | None, ...] = ()  # one for each axis, or empty
    allocation_size: int | None = None  # bytes known to be valid from `address` on
    conjugate: bool = False
    negate: bool = False
    scale: float | Factors | None = None
    zero_point: float | Factors = 0
    type_name: str = ""
    layout_name: str = ""
    note: str = ""
    dtype_choices: tuple[str, ...] = ()  # when the tensor keeps only the size of its elements
    axis: int | None = None  # with `group`, says which elements share each number of an array of scales
    group: int | tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        shape = tuple(self.shape)
        check_shape(shape)
        strides = tuple(self.strides or dense_strides(shape))
        if len(strides) != len(shape):
            raise DbgextError(
                f"{len(strides)} strides do not fit shape {shape_text(shape)}", "give one for each axis"
            )
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "strides", strides)
        if not TYPE_CHECKING and isinstance(self.dtype, str):
            object.__setattr__(self, "dtype", dtype_named(self.dtype))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def value_dtype(self) -> DType:
        """The type of the values once a scale has been applied."""
        if self.scale is None:
            return self.dtype
        return DTYPES["float64" if self.dtype.name == "float64" else "float32"]

    @property
    def has_factors(self) -> bool:
        """Whether its scale or zero point varies. Only `sliced` can then give it another shape."""
        return isinstance(self.scale, Factors) or isinstance(self.zero_point, Factors)

    @cached_property
    def is_dense(self) -> bool:
        return not any(self.blocking) and all(
            size <= 1 or stride == dense
            for size, stride, dense in zip(self.shape, self.strides, dense_strides(self.shape))
        )

    @property
    def is_verbatim(self) -> bool:
        """Whether the bytes in memory are already those of a .npy file."""
        changed = self.dtype.widened or self.conjugate or self.negate or self.scale is not None
        return not changed and self.is_dense

    @property
    def is_vast(self) -> bool:
        """Whether it repeats a little memory so often that reading each element would stall a program."""
        if self.size <= VAST_ELEMENTS:
            return False
        low, high = self.byte_range()
        return self.size > VAST_REPEATS * ((high - low) // self.dtype.size * self.dtype.group)

    def affordable(self) -> TensorView | None:
        """Itself, or if it is vast, one index of each broadcast axis. None if that is still vast."""
        if not self.is_vast:
            return self
        view = self.sliced([slice(None) if stride else slice(1) for stride in self.strides])
        return None if view.is_vast else view

    def blocking_of(self, axis: int) -> Blocking | None:
        return self.blocking[axis] if self.blocking else None

    def byte_range(self) -> tuple[int, int]:
        """The lowest address that the view touches and one past the highest, padding included."""
        return self._byte_range

    @cached_property
    def _byte_range(self) -> tuple[int, int]:
        if self.size == 0:
            return self.address, self.address
        low = high = self.offset
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides)):
            first, last = 0, size - 1
            if blocking := self.blocking_of(axis):
                blocks = blocking.blocks_holding(0, size)
                first, last = blocks[0], blocks[-1]
                high += sum((length - 1) * inner for length, inner in blocking.levels)
            low += min(first * stride, last * stride)
            high += max(first * stride, last * stride)
        group, size = self.dtype.group, self.dtype.size
        return self.address + low // group * size, self.address + (high // group + 1) * size

    def check_extent(self) -> None:
        """Refuse a view that cannot be what its header claims."""
        if self.size == 0:
            return
        if self.address == 0:
            raise DbgextError("the data pointer is null", "stop after the tensor has been allocated")
        low, high = self.byte_range()
        if self.allocation_size is not None and (
            low < self.address or high - self.address > self.allocation_size
        ):
            raise DbgextError(
                f"{self.dtype} {shape_text(self.shape)} needs bytes {low - self.address} to "
                f"{high - self.address} of an allocation of {self.allocation_size}",
                "check the shape, or stop after the tensor has been allocated",
            )
        if low < 0 or high > 1 << 64:
            raise DbgextError("the strides reach outside the address space", "check --strides")

    def sliced(self, index: Sequence[int | slice]) -> TensorView:
        """The view that NumPy's basic indexing would give."""
        if len(index) > len(self.shape):
            raise DbgextError(
                f"{len(index)} indices are too many for shape {shape_text(self.shape)}", "check --slice"
            )
        offset, shape, strides, blockings = self.offset, [], [], []
        for axis, (size, stride) in enumerate(zip(self.shape, self.strides)):
            item = index[axis] if axis < len(index) else slice(None)
            blocking = self.blocking_of(axis)
            if isinstance(item, int):
                if not -size <= item < size:
                    raise DbgextError(f"index {item} is outside axis {axis} of size {size}", "check --slice")
                offset += blocking.offset(item % size, stride) if blocking else item % size * stride
                continue
            kept = range(size)[item]
            step = kept.step if len(kept) > 1 else 1
            if blocking:
                start = blocking.start + kept.start * blocking.step
                blocking = Blocking(blocking.levels, start, blocking.step * step)
            else:
                offset += kept.start * stride
                stride *= step
            shape.append(len(kept))
            strides.append(stride)
            blockings.append(blocking)
        return replace(
            self,
            shape=tuple(shape),
            strides=tuple(strides),
            offset=offset,
            blocking=tuple(blockings),
            scale=self.scale.sliced(index) if isinstance(self.scale, Factors) else self.scale,
            zero_point=self.zero_point.sliced(index)
            if isinstance(self.zero_point, Factors)
            else self.zero_point,
        )
