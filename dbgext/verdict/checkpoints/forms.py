"""The ways in which converters rearrange a weight."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from dbgext.numerics.derived import whole_box
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box, box_shape, dense_strides

Shape = tuple[int, ...]

SLAB_ELEMENTS = 1 << 23  # of one weight that are held in memory

_MOST_PERMUTED_AXES = 5
_HEAD_SIZES = range(4, 513, 2)
_MOST_PARTS, _SMALLEST_PART = 512, 4


class Form(NamedTuple):
    """Reshape to `split`, take `box`, put the axes in the order `axes`, and merge them into `shape`."""

    split: Shape
    box: Box
    axes: tuple[int, ...]
    shape: Shape
    head_size: int = 0  # if the two halves of each head's rows are interleaved
    part: str = ""  # such as "rows 0 to 63"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_permuted(self) -> bool:
        return not self.head_size and list(self.axes) != sorted(self.axes)

    def is_beside(self, other: Form) -> bool:
        """Return whether two parts of one weight are cut in the same way, and do not overlap."""
        gaps = (one.stop <= two.start or two.stop <= one.start for one, two in zip(self.box, other.box))
        return self.split == other.split and any(gaps)

    def origins(self, positions: Array) -> Array:
        """Return where the elements at some row-major positions lie in the weight itself."""
        extents = box_shape(self.box)
        indices = np.unravel_index(positions, [extents[axis] for axis in self.axes])
        strides = dense_strides(self.split)
        terms = ((index + self.box[axis].start) * strides[axis] for index, axis in zip(indices, self.axes))
        return np.asarray(sum(terms))


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1) or (1,)


def is_regrouping(first: Shape, second: Shape) -> bool:
    """Return whether one shape only splits axes of the other, so that every index keeps its meaning."""
    ends = [set(itertools.accumulate(squeezed(shape), operator.mul)) for shape in (first, second)]
    return math.prod(first) == math.prod(second) and (ends[0] <= ends[1] or ends[1] <= ends[0])


def whole_forms(shape: Shape) -> Iterator[Form]:
    """The first is the weight as it is."""
    shape = squeezed(shape)
    orders = itertools.permutations(range(len(shape)))
    for axes in itertools.islice(orders, None if len(shape) <= _MOST_PERMUTED_AXES else 1):
        yield Form(shape, whole_box(shape), axes, tuple(shape[axis] for axis in axes))
    for size in (each for each in _HEAD_SIZES if len(shape) <= 2 and shape[0] % each == 0):
        split = (shape[0] // size, 2, size // 2, math.prod(shape[1:]))
        yield Form(split, whole_box(split), (0, 2, 1, 3), shape, head_size=size)


def _part(split: Shape, axis: int, taken: slice, shape: Shape, text: str) -> Iterator[Form]:
    box, axes = (*whole_box(split)[:axis], taken, *whole_box(split)[axis + 1 :]), tuple(range(len(split)))
    yield Form(split, box, axes, shape, part=text)
    if len(shape) == 2:  # either the rows or the columns are one axis of `split`
        is_last_whole = axis < len(split) - 1 and split[-1] == shape[-1]
        turned = (axes[-1], *axes[:-1]) if is_last_whole else (*axes[1:], 0)
        yield Form(split, box, turned, shape[::-1], part=text)


def _layers(shape: Shape) -> Iterator[Form]:
    """Yield each layer or expert of a stack, with its axes in each order."""
    for index, order in itertools.product(range(shape[0]), itertools.permutations(range(1, len(shape)))):
        box, turned = (slice(index, index + 1), *whole_box(shape[1:])), tuple(shape[axis] for axis in order)
        yield Form(shape, box, (0, *order), turned, part=f"entry {index}")


def part_forms(shape: Shape, wanted: Collection[Shape]) -> Iterator[Form]:
    """Yield the parts of a fused, stacked or padded weight that could have one of some shapes."""
    shape = squeezed(shape)
    if 2 < len(shape) <= _MOST_PERMUTED_AXES and math.prod(shape[1:]) in map(math.prod, wanted):
        yield from _layers(shape)
    for axis in sorted({0, len(shape) - 1}):
        whole, rest = shape[axis], shape[:axis] + shape[axis + 1 :]
        noun = "elements" if not rest else "columns" if axis else "rows"
        sizes = {math.prod(each) for each in wanted if set(rest) <= set(each)}
        for length in sorted(size // math.prod(rest) for size in sizes if size % math.prod(rest) == 0):
            is_layer = length == 1 and not axis and 1 < len(rest) < _MOST_PERMUTED_AXES
            if is_layer or length >= whole or length * math.prod(rest) < _SMALLEST_PART:
                continue
            taken, step = squeezed((*shape[:axis], length, *shape[axis + 1 :])), math.gcd(whole, length)
            starts = range(0, whole - length + 1, step)
            for start in starts if len(starts) <= _MOST_PARTS else (0, whole - length):
                text = f"{noun} {start} to {start + length - 1}"
                yield from _part(shape, axis, slice(start, start + length), taken, text)
            if whole == 3 * length and len(shape) <= 2:  # GPT-NeoX and BLOOM fuse Q, K and V head by head
                for size, third in itertools.product(_HEAD_SIZES, range(3)):
                    if length % size == 0 and size < length:
                        split = (*shape[:axis], length // size, 3, size, *shape[axis + 1 :])
                        text = f"block {third} of every three blocks of {size} {noun}"
                        yield from _part(split, axis + 1, slice(third, third + 1), taken, text)


class _Reshaped(Tensor):
    def __init__(self, base: Tensor, shape: Shape) -> None:
        self.shape, self.dtype, self._base = shape, base.dtype, base

    def read(self, box: Box | None = None) -> Array:
        """Read the whole rows of the base that the box touches."""
        box, base = box or whole_box(self.shape), self._base
        if self.shape == base.shape or not self.size:
            return base.read(box if self.size else None).reshape(box_shape(box))
        strides = dense_strides(self.shape)
        low = sum(part.start * stride for part, stride in zip(box, strides))
        high = sum((part.stop - 1) * stride for part, stride in zip(box, strides))
        rows, skipped = list(whole_box(base.shape)), 0
        for axis, length in enumerate(dense_strides(base.shape)):
            rows[axis] = slice((low - skipped) // length, (high - skipped) // length + 1)
            skipped += rows[axis].start * length
            if rows[axis].stop - rows[axis].start > 1:
                break
        flat = base.read(tuple(rows)).reshape(-1)[low - skipped :]
        steps = [stride * flat.itemsize for stride in strides]
        return np.array(np.lib.stride_tricks.as_strided(flat, box_shape(box), steps), order="C")


class _Picked(Tensor):
    """It keeps a slab of rows, since a few rows of a transposed matrix are scattered all over its file."""

    def __init__(self, base: Tensor, form: Form) -> None:
        self.shape = tuple(box_shape(form.box)[axis] for axis in form.axes)
        self.dtype, self._base, self._form = base.dtype, base, form
        self._rows, self._slab = range(0), np.empty(0)

    def read(self, box: Box | None = None) -> Array:
        rows, *rest = box or whole_box(self.shape)
        if rows.start < self._rows.start or rows.stop > self._rows.stop:
            stop = max(rows.stop, rows.start + SLAB_ELEMENTS * self.shape[0] // self.size)
            self._rows, inner = range(rows.start, min(stop, self.shape[0])), list(self._form.box)
            axis = self._form.axes[0]
            first = inner[axis].start
            inner[axis] = slice(first + self._rows.start, first + self._rows.stop)
            self._slab = self._base.read(tuple(inner)).transpose(self._form.axes)
        inside = slice(rows.start - self._rows.start, rows.stop - self._rows.start)
        return np.ascontiguousarray(self._slab[(inside, *rest)])


def in_form(tensor: Tensor, form: Form, shape: Shape) -> Tensor:
    """Return a weight in a form, and then reshaped. It is still read a box at a time."""
    if form.part or form.head_size or form.is_permuted:
        tensor = _Picked(_Reshaped(tensor, form.split), form)
    return tensor if tensor.shape == shape else _Reshaped(tensor, shape)
