"""Noise: the error that a tensor carries, and a cheap bound on what the operators that read it make of it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dbgext.numerics.metrics import Metrics
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.blame.stretches import Half
from dbgext.verdict.families import family_of
from dbgext.verdict.measuring import FEW, Measured, largest_value
from dbgext.verdict.pairing.probing import MASKED
from dbgext.verdict.side import MOVING, Side, size_of

_UNKNOWN = frozenset({Kind.OTHER, Kind.COMPILED, Kind.MODULE, Kind.RECURRENT})  # may hold any of the others
PRODUCTS = frozenset({Kind.MATMUL, Kind.CONVOLUTION})
_RESCALING = PRODUCTS | {Kind.NORMALIZATION, Kind.ATTENTION, Kind.SOFTMAX}
_SUMS = ("add", "sub")
_EXPONENTIALS = ("exp", "expm1", "sin", "cos", "tanh", "sigmoid", "squash")
_VARIED = 0.3  # of the values' size; rounding errors of nearly equal values are nearly equal too
_PURE = 0.9  # the share of an error that one factor has to explain
_MOST_LUCK = 64  # how far a lone sum may come out below its usual size


class Noise(NamedTuple):
    level: float = 0.0  # relative L2 error
    peak: float = 0.0  # the largest error, over the largest value
    slope: float = 0.0  # the part of `level` that may act as one factor on what follows
    scale: float = 0.0  # a typical value
    offset: float = 1.0  # how many times larger the values are than their variation
    size: int = 0

    def at_level(self, level: float) -> Noise:
        return self._replace(level=level, peak=level, slope=0.0)


class Term(NamedTuple):
    """A relative error that an operator's mathematics explains, before any margin."""

    level: float
    why: str


def _offset(metrics: Metrics) -> float:
    return max(metrics.scale / metrics.spread, 1.0) if metrics.spread and metrics.size >= FEW else 1.0


def _slope(metrics: Metrics) -> float | None:
    """Return how far the best factor is from 1, if enough different values let rounding average out."""
    if metrics.reference_norm > math.sqrt(FEW) * largest_value(metrics) and _offset(metrics) < 1 / _VARIED:
        return abs(metrics.cosine * metrics.actual_norm / metrics.reference_norm - 1)
    return None


def systematic_error(metrics: Metrics) -> float:
    """Return the error's size if it is one factor on every element, which rounding does not make, or 0."""
    slope = _slope(metrics) or 0.0
    return slope if slope > _PURE * metrics.relative_l2 else 0.0


def noise_of(measured: Measured, flips: int) -> Noise:
    """`flips` is how many elements were out of tolerance."""
    metrics = measured.metrics
    if metrics is None or metrics.nonfinite_mismatches:
        return Noise(math.inf, math.inf, math.inf)
    values = metrics.scale, _offset(metrics), metrics.size
    if not metrics.error_norm:
        return Noise() if metrics.scale > -MASKED else Noise(0.0, 0.0, 0.0, *values)
    if not measured.dtype.eps and not measured.is_quantised:  # another index picks an unrelated value
        share = math.sqrt(2 * max(flips, 1) / metrics.size)
        return Noise(share, 1.0, share, *values)
    level = measured.level * (1 if measured.dtype.eps else _offset(metrics))
    slope = _slope(metrics)
    peak = metrics.abs_error / largest_value(metrics) if largest_value(metrics) else math.inf
    return Noise(level, peak, level if slope is None else min(slope, level), *values)


def _product_gain(side: Side, record: Record) -> float:
    """Return by how much a product with a weight multiplies values that are unrelated to that weight."""
    given = {each.role: each for each in side.given(record)}
    weight, other = given.get("weight"), given.get("input")
    # On a GPU a trained weight is described only by the record that wrote it.
    described = weight and ((weight.is_weight and not weight.norm and side.run.holder(weight)) or weight)
    if not (weight and described and described.norm and weight.shape and other and other.shape):
        return 0.0
    terms = other.shape[-1] if side.kind(record) is Kind.MATMUL else size_of(weight) / weight.shape[0]
    # A trained weight has a few strong directions, and a row's error along them is one draw, not a mean.
    luck = 1 + math.sqrt(other.shape[-1] / max(size_of(other), 1))
    return luck / 2 * described.norm * math.sqrt(terms / max(size_of(weight), 1))


class Work:
    """What some operators do, as far as it bears on the error that they pass on."""

    def __init__(self, *halves: Half) -> None:
        records = [(half.side, one) for half in halves for one in half.records[: None if half.anchors else 1]]
        self.kinds = {side.kind(each) for side, each in records} - MOVING - {Kind.CONSTANT}
        computed = [(side, each) for side, each in records if side.computes(each)]
        self._functions = {side.function(each) or family_of(each.op) for side, each in computed}
        gains = (_product_gain(side, each) for side, each in computed if side.kind(each) in PRODUCTS)
        self._gain = max(gains, default=0)
        self._has_edges = halves[0].side.has_graph
        self._is_backward = any(each.phase == "backward" for _, each in records)

    @property
    def is_sensitive(self) -> bool:
        """Whether it exponentiates, or divides by a deviation that is small in some channels."""
        return not self.kinds.isdisjoint(_UNKNOWN | {Kind.NORMALIZATION, Kind.SOFTMAX, Kind.ATTENTION})

    def terms(self, given: Noise, others: Sequence[Noise], result: Noise, eps: float) -> Iterator[Term]:
        """Yield what may become of one input's error. `eps` is that of the type that the operators add in."""
        kinds, functions = self.kinds, self._functions
        is_unknown = not kinds.isdisjoint(_UNKNOWN)
        level = max(given.level, eps / 4)
        kept = level * given.scale / result.scale
        if not (functions and functions.issubset(_SUMS) and given.scale):
            yield Term(given.level, "its input carries an error")
        may_add = kinds != {Kind.ELEMENTWISE} or functions & {*_SUMS}
        if is_unknown or (kinds.isdisjoint(_RESCALING) and may_add):
            yield Term(kept, "its result is smaller than its input, whose absolute error stays")
        sums = (self._is_backward or Kind.REDUCTION in kinds) and functions != {"mean"}
        if sums and given.size > result.size:
            yield Term(kept * math.sqrt(given.size / result.size), "it is a sum whose terms cancel")
        if result.size < FEW <= given.size:
            yield Term(min(kept, _MOST_LUCK * level), "it has few elements")
        if is_unknown or kinds & {Kind.NORMALIZATION, Kind.ELEMENTWISE, Kind.REDUCTION, Kind.DEQUANTIZE}:
            yield Term(level * given.offset / result.offset, "it removes a large mean, whose rounding stays")
        exponentiates = kinds & {Kind.SOFTMAX, Kind.LOSS} or functions & {*_EXPONENTIALS}
        if exponentiates or (is_unknown and result.scale <= 1):
            yield Term(level * given.scale / 2, "it turns absolute error into relative error")
        # Without edges the others are only neighbours, and their size says nothing of a product's factor.
        partner = max((each.scale for each in others if self._has_edges), default=0.0)
        if kinds & PRODUCTS:
            yield Term(kept * (self._gain or partner), "its products cancel, and their errors do not")
        if Kind.ATTENTION in kinds:
            scores = min(given.scale * partner / 2, _MOST_LUCK)
            yield Term(level * scores, "its softmax turns the scores' absolute error into relative error")

    def carried(self, inputs: Sequence[Noise], result: Noise, eps: float) -> list[Term]:
        """Return, for each input, the largest error that it explains."""
        return [
            max(self.terms(given, [*inputs[:place], *inputs[place + 1 :]], result, eps))
            if result.scale and given.level < math.inf
            else Term(given.level, "its input carries an error")
            for place, given in enumerate(inputs)
        ]
