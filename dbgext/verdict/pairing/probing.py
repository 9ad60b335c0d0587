"""Telling from a few elements whether two tensors are alike, and in which arrangement."""

from __future__ import annotations

import collections
import functools
import math
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import SKETCH_SIZE
from dbgext.verdict.pairing.arrangement import (
    AS_IT_IS,
    UNKNOWN_ORDER,
    Arrangement,
    Shape,
    announced,
    interleavings,
    size_compared,
    transpositions,
)
from dbgext.verdict.pairing.windows import Offsets, windows
from dbgext.verdict.side import size_of
from dbgext.verdict.sketches import are_equal, are_sketched, estimate, of_reference

TWIN = 0.05  # a distance that rounding in any type stays under, and that different quantities seldom reach
RELATED = 0.7  # unrelated values lie about 1.4 apart

SAMPLES = 128
_FRACTIONS = (np.arange(SAMPLES) * (math.sqrt(5) - 1) / 2 + 0.3) % 1  # never in step with an axis
_READ_WHOLE = 1 << 22  # elements
_CACHED_BYTES = 48 << 20
_MOST_SCATTERED_READS = 32 * SAMPLES
MASKED = -9e3  # values below this stand for "masked", whichever number a runtime chose
_FEWEST_DISTINCT = 8
_UNLIKE_STATISTICS = 0.5
_ROUNDED_COPY = 0.001  # float16 moves the statistics by less
_SORTED_TWIN = 1e-4  # unrelated tensors of one distribution lie about 1e-2 apart once sorted


class Likeness(NamedTuple):
    distance: float  # the samples' error over their variation
    arrangement: Arrangement = AS_IT_IS
    is_telling: bool = False  # the samples vary enough that chance would not make them agree
    is_mostly_equal: bool = False  # nine in ten agree, so it is one quantity even if the rest are wrong


UNLIKE = Likeness(math.inf)


def statistics_gap(ours: Record, theirs: Record) -> float:
    """How far min, max and mean lie apart, which no layout changes."""
    one, other = (ours.min, ours.max, ours.mean), (theirs.min, theirs.max, theirs.mean)
    if None in one or None in other:
        return math.inf
    low, high, mean = (abs((a or 0) - (b or 0)) for a, b in zip(one, other))
    extent = (theirs.max or 0) - (theirs.min or 0) or abs(theirs.max or 0) or 1e-300
    return (low + high + 4 * mean) / extent


def are_copies(one: Record, other: Record) -> bool:
    """Of two tensors of one run, such as K and its place in a float16 cache."""
    return size_of(one) == size_of(other) and statistics_gap(one, other) <= _ROUNDED_COPY


def sample_positions(size: int) -> Array:
    return np.arange(size) if size <= SAMPLES else (_FRACTIONS * size).astype(np.int64)


def read_at(tensor: Tensor, indices: Array) -> Array:
    """Return the elements at some flat indices. A large tensor is not read whole."""
    if tensor.size <= _READ_WHOLE:
        return np.asarray(tensor.read().reshape(-1)[indices])
    wanted, places = np.unique(indices, return_inverse=True)
    spots = zip(*(index.tolist() for index in np.unravel_index(wanted, tensor.shape)))
    values = np.array([tensor.read(tuple(slice(n, n + 1) for n in spot)).item() for spot in spots])
    return np.asarray(values[places].reshape(indices.shape))


@functools.lru_cache(maxsize=1024)
def _indices(options: tuple[Arrangement, ...], ours: Shape, theirs: Shape) -> tuple[Array, Array]:
    positions = sample_positions(size_compared(options[0], ours))
    first, second = zip(*(each.indices(positions, ours, theirs) for each in options))
    return np.array(first), np.array(second)


_interleavings = functools.lru_cache(maxsize=1024)(interleavings)


def _plain(values: Array) -> Array:
    values = (values.real + values.imag if values.dtype.kind == "c" else values).astype(np.float64)
    low = values.min(initial=0)
    if not math.isfinite(low + values.max(initial=0)) or low < MASKED * 1e3:
        values[~np.isfinite(values) | (values < MASKED * 1e3)] = 0
    return values


class _Values:
    """The flat values of a run's tensors, of which the latest stay in memory."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._cache: collections.OrderedDict[int, Array] = collections.OrderedDict()
        self._bytes = 0

    def flat(self, record: Record) -> Array:
        if record.seq in self._cache:
            self._cache.move_to_end(record.seq)
            return self._cache[record.seq]
        values = self._cache[record.seq] = self._run.tensor(record).read().reshape(-1)
        self._bytes += values.nbytes + 256
        while self._bytes > _CACHED_BYTES:
            self._bytes -= self._cache.popitem(last=False)[1].nbytes + 256
        return values

    def take(self, record: Record, indices: Array) -> Array:
        if size_of(record) <= _READ_WHOLE:
            return _plain(self.flat(record)[indices])
        return _plain(read_at(self._run.tensor(record), indices))


class Prober:
    def __init__(self, actual: Run, reference: Run) -> None:
        self._runs = actual, reference
        self._ours, self._theirs = _Values(actual), _Values(reference)

    def _by_sketches(self, ours: Record, theirs: Record) -> Likeness | None:
        """Of two tensors in the order in which they lie."""
        if not are_sketched(ours, theirs) or size_of(ours) <= SKETCH_SIZE:
            return None
        try:
            metrics = of_reference(theirs) if are_equal(ours, theirs) else estimate(self._runs, ours, theirs)
        except DbgextError:
            return None
        distance = metrics.rms_error / (metrics.spread or metrics.scale or 1e-300)
        # Only a tensor of two values varies as much as its range allows.
        room = (metrics.highest - metrics.mean) * (metrics.mean - metrics.lowest)
        is_telling = metrics.spread**2 < 0.9 * room and metrics.nonzero >= _FEWEST_DISTINCT
        return Likeness(distance, AS_IT_IS, is_telling, is_telling and distance < TWIN / 2)

    def as_they_lie(self, ours: Record, theirs: Record) -> float:
        """Return the distance of two tensors of one shape."""
        found = self._by_sketches(ours, theirs)
        has_values = ours.has_values and theirs.has_values and size_of(ours) > 0
        if has_values and not (found and found.distance <= _SORTED_TWIN):
            found = self.among(ours, theirs, (AS_IT_IS,))
        return (found or UNLIKE).distance

    def _without_values(self, ours: Record, theirs: Record, sketched: Likeness | None) -> Likeness:
        """Another layout shows as sketches that differ, beside figures that ignore order and agree."""
        gap = statistics_gap(ours, theirs)
        is_telling = ours.min != ours.max and size_of(ours) >= _FEWEST_DISTINCT
        if sketched is None:
            return Likeness(4 * gap, is_telling=is_telling)
        gap += abs((ours.norm or 0) - (theirs.norm or 0)) / (theirs.norm or 1e-300)
        shapes = ours.shape or (), theirs.shape or ()
        bar = TWIN / 4 if squeezed(shapes[0]) != squeezed(shapes[1]) else 4 * _SORTED_TWIN
        if sketched.distance > RELATED and gap <= bar:
            return Likeness(4 * gap, UNKNOWN_ORDER, sketched.is_telling)
        is_transposed = sketched.distance > RELATED and announced(*shapes).reorders
        return sketched._replace(arrangement=UNKNOWN_ORDER) if is_transposed else sketched

    def whole(self, ours: Record, theirs: Record) -> Likeness:
        """Of two tensors with as many elements."""
        sketched = self._by_sketches(ours, theirs)
        if not (ours.has_values and theirs.has_values) or size_of(ours) <= 0:
            return self._without_values(ours, theirs, sketched)
        if sketched and sketched.is_telling and sketched.distance <= _SORTED_TWIN:
            return sketched
        best = self.among(ours, theirs, (AS_IT_IS,))
        if best.distance > TWIN / 5 or not best.is_telling:
            options = transpositions(ours.shape or (), theirs.shape or ())
            best = self._with_interleavings(ours, theirs, options)
        if best.distance > RELATED and self.are_shuffled(ours, theirs):
            return Likeness(_SORTED_TWIN, Arrangement(is_sorted=True), is_telling=True)
        if best.distance > RELATED:
            return best._replace(arrangement=announced(ours.shape or (), theirs.shape or ()))
        return best

    def part(self, ours: Record, theirs: Record, known: Offsets, keeps_order: bool) -> Likeness:
        """Of a smaller tensor and its best place in a larger one."""
        if not (ours.has_values and theirs.has_values) or min(size_of(ours), size_of(theirs)) <= 0:
            return UNLIKE
        options = windows(ours.shape or (), theirs.shape or (), known, keeps_order)
        if keeps_order or len(options) > _FEWEST_DISTINCT:
            return self.among(ours, theirs, options)
        return self._with_interleavings(ours, theirs, options)

    def _with_interleavings(self, ours: Record, theirs: Record, options: tuple[Arrangement, ...]) -> Likeness:
        best = self.among(ours, theirs, options)
        if best.distance > TWIN and best.is_telling and self._may_hold_the_same(ours, theirs):
            other = self.among(ours, theirs, _interleavings(options[:6], ours.shape or ()))
            return other if other.distance < min(RELATED, best.distance / 1.5) else best
        return best

    def _may_hold_the_same(self, ours: Record, theirs: Record) -> bool:
        return size_of(ours) != size_of(theirs) or statistics_gap(ours, theirs) < _UNLIKE_STATISTICS

    def among(self, ours: Record, theirs: Record, options: tuple[Arrangement, ...]) -> Likeness:
        """The best of some arrangements. Where none relates the two, it is the first."""
        if max(size_of(ours), size_of(theirs)) > _READ_WHOLE:
            options = options[: _MOST_SCATTERED_READS // SAMPLES]
        if not (options and size_of(ours) and size_of(theirs)):
            return UNLIKE
        our_indices, their_indices = _indices(options, ours.shape or (), theirs.shape or ())
        try:
            with np.errstate(all="ignore"):
                first, second = self._ours.take(ours, our_indices), self._theirs.take(theirs, their_indices)
                peak = max(np.abs(second).max(), 1e-300)
                first, second = first / peak, second / peak
                errors = np.abs(first - second)
                variation = second.std(axis=1) if second.shape[1] >= _FEWEST_DISTINCT else 0
                # A constant, or a handful of values, has no variation to measure by.
                variation = np.where(variation > 1e-7, variation, np.abs(second).max(axis=1) + 1e-300)
                distances = np.sqrt(np.square(errors).mean(axis=1)) / variation
        except DbgextError:  # it is reported when the pair is measured
            return UNLIKE
        least = distances.min()
        at = int((distances <= 1.2 * least).argmax()) if least < RELATED else 0
        is_telling = len(set(second[at].tolist())) >= _FEWEST_DISTINCT
        is_near = errors[at] <= TWIN * np.abs(second[at])
        is_mostly_equal = is_telling and bool(is_near[second[at] != 0].mean() >= 0.9)
        return Likeness(float(distances[at]), options[at], is_telling, is_mostly_equal)

    def are_shuffled(self, ours: Record, theirs: Record) -> bool:
        """Whether the two hold the same values in some order. Under a narrow type's noise nobody can tell."""
        if size_of(ours) != size_of(theirs) or not _FEWEST_DISTINCT <= size_of(ours) <= _READ_WHOLE:
            return False
        if not (ours.has_values and theirs.has_values) or statistics_gap(ours, theirs) > 4 * _SORTED_TWIN:
            return False
        try:
            first, second = np.sort(_plain(self._ours.flat(ours))), np.sort(_plain(self._theirs.flat(theirs)))
        except DbgextError:
            return False
        if np.count_nonzero(np.diff(second)) < _FEWEST_DISTINCT:
            return False
        with np.errstate(all="ignore"):
            # Not the deviation, which one massive value would set.
            typical = np.median(np.abs(second[second != second[len(second) // 2]] - np.median(second)))
            errors = (first - second) / (np.abs(second - np.median(second)) + typical)
            return bool(np.sqrt(np.square(errors).mean()) <= _SORTED_TWIN)
