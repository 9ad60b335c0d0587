"""Where in a tensor the wrong elements lie."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from dbgext.numerics.metrics import Metrics, comparable_tiles, norm, paired_tiles
from dbgext.numerics.tolerance import Tolerance
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import first_index
from dbgext.tensor.view import Box, dense_strides, shape_text

_LONGEST_MAPPED_AXIS = 1 << 20


def _noun(axis: int, rank: int) -> str:
    if rank == 4:
        return ("batch item", "channel", "row", "column")[axis]
    return {1: "column", 2: "row"}.get(rank - axis, "slice") if rank > 1 else "element"


def _indices_text(indices: Array, size: int, noun: str) -> str:
    first, last, count = int(indices[0]), int(indices[-1]), len(indices)
    if last - first + 1 == count:
        span = f"index {first}" if count == 1 else f"indices {first} to {last}"
        if first == 0 or last == size - 1:
            amount = noun if count == 1 else counted(count, noun)
            return f"the {'first' if first == 0 else 'last'} {amount}, {span}"
        return f"{counted(count, noun)}, {span}"
    steps = np.diff(indices)
    if count > 3 and steps.min() == steps.max():
        return f"one {noun} in every {steps[0]}, indices {first} to {last}"
    listed = ", ".join(map(str, indices[:6].tolist())) + (", ..." if count > 6 else "")
    return f"{counted(count, noun)}, indices {listed}"


class ErrorMap:
    """The wrong elements' shadow on each axis, and what they hold."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self.count = 0
        self.first: tuple[int, ...] = ()
        self.last: tuple[int, ...] = ()
        self.zeros = 0  # wrong elements that are 0 on the actual side
        self.largest_reference = 0.0  # among the wrong elements
        self.rest_norm = 0.0  # of the error in all the others
        self._depth = 0  # the furthest that one lies from the edge of the last two axes
        mapped = (axis for axis, size in enumerate(shape) if 1 < size <= _LONGEST_MAPPED_AXIS)
        self._touched = {axis: np.zeros(shape[axis], bool) for axis in mapped}

    def add(self, box: Box, wrong: Array) -> None:
        if not (count := int(np.count_nonzero(wrong))):
            return
        first = first_index(wrong, box)
        from_end = np.unravel_index(int(wrong.reshape(-1)[::-1].argmax()), wrong.shape)
        last = tuple(part.stop - 1 - int(offset) for offset, part in zip(from_end, box))
        self.first = min(first, self.first) if self.count else first
        self.last = max(last, self.last)
        self.count += count
        rank = len(self.shape)
        for axis, touched in self._touched.items():
            touched[box[axis]] |= wrong.any(tuple(other for other in range(rank) if other != axis))
        if rank >= 2 and self._depth < 4:
            found = np.nonzero(wrong.any(tuple(range(rank - 2))))
            places = [index + part.start for index, part in zip(found, box[-2:])]
            depths = [np.minimum(place, size - 1 - place) for place, size in zip(places, self.shape[-2:])]
            self._depth = max(self._depth, int(np.minimum(depths[0], depths[1]).max()))

    def indices(self, axis: int) -> Array:
        """Those along the axis that hold a wrong element."""
        return np.flatnonzero(self._touched.get(axis, np.zeros(0, bool)))

    def _is_no_accident(self, share: float, places: int) -> bool:
        """Whether this many errors scattered at random would hardly ever fall in so small a share."""
        return share <= 0.5 and (self.count - places) * math.log(share) < math.log(1e-3)

    def _axis_regions(self) -> list[tuple[float, str]]:
        regions = []
        for axis, touched in self._touched.items():
            indices, size = np.flatnonzero(touched), self.shape[axis]
            if len(self.shape) > 1 and self._is_no_accident(len(indices) / size, len(indices)):
                where = _indices_text(indices, size, _noun(axis, len(self.shape)))
                regions.append((len(indices) / size, f"{where} of axis {axis}"))
        return regions

    def _border_region(self) -> list[tuple[float, str]]:
        if len(self.shape) < 2 or self._depth >= 4:
            return []
        width, (rows, columns) = self._depth + 1, self.shape[-2:]
        share = 1 - max(rows - 2 * width, 0) * max(columns - 2 * width, 0) / (rows * columns)
        text = f"a border of {counted(width, 'element')} around the last two axes"
        return [(share, text)] if self._is_no_accident(share, 2) else []

    def _stretch_region(self) -> list[tuple[float, str]]:
        size, strides = math.prod(self.shape), dense_strides(self.shape)
        start, last = (sum(i * step for i, step in zip(index, strides)) for index in (self.first, self.last))
        length = last - start + 1
        if not self._is_no_accident(length / size, 2) and not (length == self.count <= size / 2):
            return []
        amount = counted(length, "element")
        if last == size - 1:
            return [(length / size, f"the tail: the last {amount}, from {shape_text(self.first)}")]
        return [
            (length / size, f"a stretch of {amount}, {shape_text(self.first)} to {shape_text(self.last)}")
        ]

    def region(self) -> tuple[float, str] | None:
        """The smallest simple region that holds every wrong element, and its share of the tensor."""
        if self.count <= 1:
            return (
                (1 / math.prod(self.shape), f"one element, {shape_text(self.first)}") if self.count else None
            )
        candidates = []
        if axes := self._axis_regions():
            candidates.append((math.prod(share for share, _ in axes), " and ".join(text for _, text in axes)))
        # Other shapes have to be clearly tighter to be a better description than whole rows or channels.
        others = self._stretch_region() + self._border_region()
        candidates += [other for other in others if not axes or other[0] < 0.7 * candidates[0][0]]
        return min(candidates, default=None)

    def where(self) -> tuple[str, ...]:
        region = self.region()
        return (f"wrong only in {region[1]}",) if region and math.prod(self.shape) > 1 else ()


def map_errors(actual: Tensor, reference: Tensor, metrics: Metrics, tolerance: Tolerance) -> ErrorMap:
    errors = ErrorMap(actual.shape)
    for box, ours, theirs in comparable_tiles(actual, reference, metrics):
        wrong = tolerance.outside(ours, theirs)
        errors.rest_norm = math.hypot(errors.rest_norm, norm(((ours - theirs) * ~wrong).reshape(-1)))
        if wrong.any():
            errors.add(box, wrong)
            errors.zeros += int(np.count_nonzero(wrong & (ours == 0)))
            errors.largest_reference = max(errors.largest_reference, float((np.abs(theirs) * wrong).max()))
    return errors


def map_nonfinite(actual: Tensor, reference: Tensor) -> ErrorMap:
    errors = ErrorMap(actual.shape)
    for box, ours, theirs in paired_tiles(actual, reference):
        agreed = (np.isfinite(ours) & np.isfinite(theirs)) | (np.isnan(ours) & np.isnan(theirs))
        errors.add(box, np.atleast_1d(~agreed & (ours != theirs)))
    return errors
