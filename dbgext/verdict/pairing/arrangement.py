"""Arrangement: how a tensor's elements line up with those of its twin in another layout."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Optional

import numpy as np

from dbgext.numerics.causes.layout import axis_orders, squeezed
from dbgext.numerics.derived import Reordered, permuted, reshaped
from dbgext.tensor.decode import Array
from dbgext.tensor.source import ArrayTensor, Tensor, ViewTensor
from dbgext.tensor.view import dense_strides, shape_text

Shape = tuple[int, ...]
Cut = Optional[tuple[tuple[int, int], ...]]  # a start and a stop for each axis

_SMALLEST_HEAD, _LARGEST_HEAD = 4, 512


def cut_shape(cut: Cut, shape: Shape) -> Shape:
    return shape if cut is None else tuple(stop - start for start, stop in cut)


def cut_text(cut: Cut, shape: Shape) -> str:
    parts = (
        ":" if stop - start == size else f"{start}:{stop}" for (start, stop), size in zip(cut or (), shape)
    )
    return f"[{', '.join(parts)}]"


def _cut(tensor: Tensor, cut: Cut) -> Tensor:
    if cut is None:
        return tensor
    box = tuple(itertools.starmap(slice, cut))
    if not isinstance(tensor, ViewTensor):
        return ArrayTensor(tensor.read(box), tensor.dtype)
    part = ViewTensor(tensor.view.sliced(box), tensor.memory)
    part.dtype = tensor.dtype
    return part


def _reshape(tensor: Tensor, shape: Shape) -> Tensor:
    is_fit = squeezed(tensor.shape) == squeezed(shape)
    if is_fit and isinstance(tensor, ViewTensor) and not tensor.view.blocking:
        steps = iter([stride for size, stride in zip(tensor.shape, tensor.view.strides) if size != 1])
        strides = tuple(0 if size == 1 else next(steps) for size in shape)
        result = ViewTensor(replace(tensor.view, shape=shape, strides=strides), tensor.memory)
        result.dtype = tensor.dtype
        return result
    return reshaped(tensor, shape) or ArrayTensor(tensor.read().reshape(shape), tensor.dtype)


def _interleaving(length: int, head: int) -> Array:
    """The order that turns each head's two halves into neighbouring pairs, or back if `head` is negative."""
    halves = (2, head // 2) if head > 0 else (-head // 2, 2)
    return np.arange(length).reshape(-1, *halves).swapaxes(1, 2).reshape(-1)


class Arrangement(NamedTuple):
    """`reference[their_cut].reshape(split).transpose(axes)` has the order of `actual[our_cut]`."""

    split: Shape = ()
    axes: Shape = ()
    head: int = 0  # the last axis is then interleaved in heads of this length, as RoPE's two conventions are
    our_cut: Cut = None
    their_cut: Cut = None
    is_sorted: bool = False  # the order is unknown, so both sides' values are sorted
    unmerged: Shape = ()  # the shape that `their_cut` is of, if it cuts an axis that was merged into another
    is_unknown: bool = False  # sorted in name only, since a run has no values

    @property
    def is_part(self) -> bool:
        return self.our_cut is not None or self.their_cut is not None

    @property
    def reorders(self) -> bool:
        return bool(self.axes or self.head or self.is_sorted)

    @property
    def is_within_an_axis(self) -> bool:
        """Whether it is known to be more than a transposition."""
        return bool(self.head or (self.is_sorted and not self.is_unknown))

    def applied(self, actual: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
        """Both in the actual side's shape, so that indices are its own."""
        if self.is_sorted:
            ours, theirs = (ArrayTensor(np.sort(one.read(), None), one.dtype) for one in (actual, reference))
            return ours, theirs
        reference = _reshape(reference, self.unmerged) if self.unmerged else reference
        actual, reference = _cut(actual, self.our_cut), _cut(reference, self.their_cut)
        if self.axes:
            reference = permuted(_reshape(reference, self.split), self.axes)
        if reference.shape != actual.shape:
            reference = _reshape(reference, actual.shape)
        if self.head:
            order = _interleaving(actual.shape[-1], self.head)
            reference = Reordered(reference, len(actual.shape) - 1, order)
        return actual, reference

    def indices(self, positions: Array, ours: Shape, theirs: Shape) -> tuple[Array, Array]:
        """Where some elements of the compared part lie in each whole tensor, all as flat indices."""
        moved = positions
        if self.head:
            length = cut_shape(self.our_cut, ours)[-1]
            moved = moved - moved % length + _interleaving(length, self.head)[moved % length]
        if self.axes:
            strides = dense_strides(self.split)
            index = np.unravel_index(moved, [self.split[axis] for axis in self.axes])
            moved = np.dot([strides[axis] for axis in self.axes], index)
        their_places = _in_whole(moved, self.their_cut, self.unmerged or theirs)
        return _in_whole(positions, self.our_cut, ours), their_places

    def describe(self, ours: Shape, theirs: Shape) -> str | None:
        if self.is_unknown:
            return "compared by figures that ignore order, since the layouts differ and values are lacking"
        if self.is_sorted:
            return "compared after sorting: both hold the same values, in another order"
        steps = [f".reshape({shape_text(self.unmerged)})"] if self.unmerged else []
        steps += [cut_text(self.their_cut, self.unmerged or theirs)] if self.their_cut else []
        if self.axes and self.split != cut_shape(self.their_cut, theirs):
            steps.append(f".reshape({shape_text(self.split)})")
        steps += [f".transpose{self.axes}"] if self.axes else []
        steps += [f", interleaved in heads of {abs(self.head)}"] if self.head else []
        part = f"{cut_text(self.our_cut, ours)} was " if self.our_cut else ""
        return f"{part}compared with reference{''.join(steps)}" if steps or part else None


AS_IT_IS = Arrangement()
UNKNOWN_ORDER = Arrangement(is_sorted=True, is_unknown=True)


def _in_whole(positions: Array, cut: Cut, shape: Shape) -> Array:
    if cut is None:
        return positions
    index = np.unravel_index(positions, cut_shape(cut, shape))
    strides = dense_strides(shape)
    return np.asarray(np.dot(strides, index) + sum(start * step for (start, _), step in zip(cut, strides)))


def _refines(finer: Sequence[int], shape: Shape) -> bool:
    """Whether merging neighbouring axes gives `shape`."""
    ends = set(itertools.accumulate(finer, operator.mul))
    return ends.issuperset(itertools.accumulate(squeezed(shape), operator.mul))


def _splits(shape: Shape, other: Shape) -> Iterator[Shape]:
    """The shape, and then the shape with one axis split by a length of the other, as heads are."""
    yield shape
    for axis, size in enumerate(shape):
        for length in set(other):
            if 1 < length < size and size % length == 0:
                for parts in {(length, size // length), (size // length, length)}:
                    yield (*squeezed(shape[:axis]), *parts, *squeezed(shape[axis + 1 :]))


@functools.lru_cache(maxsize=1024)
def transpositions(ours: Shape, theirs: Shape) -> tuple[Arrangement, ...]:
    """The ways to transpose one shape into the other, the plainest first."""
    found = [AS_IT_IS]
    for split in _splits(theirs, ours):
        fitting = (axes for axes in axis_orders(split) if _refines([split[n] for n in axes], ours))
        found += [Arrangement(split, axes) for axes in fitting]
    for axes in axis_orders(ours):
        if _refines(split := tuple(ours[n] for n in axes), theirs):
            found.append(Arrangement(split, tuple(np.argsort(axes).tolist())))
    return tuple(dict.fromkeys(found))


def announced(ours: Shape, theirs: Shape) -> Arrangement:
    """What the shapes alone suggest, for values that are too wrong to tell."""
    own, other = squeezed(ours), squeezed(theirs)
    if own == other or sorted(own) != sorted(other):
        return AS_IT_IS
    if len(set(own)) == len(own):
        return Arrangement(other, tuple(map(other.index, own)))
    # A square picture, with its channels last on one side.
    *batch, first, second, third = range(max(len(own), 3))
    for axes in ((*batch, second, third, first), (*batch, third, first, second)) if len(own) > 2 else ():
        if tuple(other[each] for each in axes) == own:
            return Arrangement(other, axes)
    return AS_IT_IS


def interleavings(plain: Sequence[Arrangement], ours: Shape) -> tuple[Arrangement, ...]:
    found = []
    for each in plain:
        length = (cut_shape(each.our_cut, ours) or (1,))[-1]
        heads = (
            size for size in range(_SMALLEST_HEAD, min(length, _LARGEST_HEAD) + 1, 2) if length % size == 0
        )
        found += [each._replace(head=head * sign) for head in heads for sign in (1, -1)]
    return tuple(found)


def size_compared(arrangement: Arrangement, ours: Shape) -> int:
    return math.prod(cut_shape(arrangement.our_cut, ours))
