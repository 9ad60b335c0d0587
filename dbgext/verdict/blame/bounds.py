"""The cheap bound: the error that a stretch's own rounding and its inputs' errors explain, with no replay."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from dbgext.numerics.metrics import coarser
from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.runs.precision import TFLOAT32, rounded_to, summing_error
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.noise import Noise, Term, Work, noise_of
from dbgext.verdict.blame.precision import Precision
from dbgext.verdict.blame.stretches import Stretch
from dbgext.verdict.blame.weights import Weights
from dbgext.verdict.measuring import FEW, FLOAT32, MARGIN, Measured, is_narrow, largest_value
from dbgext.verdict.result import Allowed
from dbgext.verdict.side import is_engine_against_graph

NARROW_GROWTH = 2.5  # narrow types round so coarsely that their error is an average, which varies little
_PEAK_PER_LEVEL = 4  # the largest error over the largest value, against the same of their means
_FADE = 0.97  # of the background, with each pair


class Rounding(NamedTuple):
    dtype: DType  # the narrowest type in a stretch
    fresh: Allowance  # what rounding to it adds
    weight_error: float  # of the weights that only one run has rounded
    summing: float  # what a GPU's way of adding terms up may add


def _inner_type(record: Record) -> DType | None:
    return DTYPES["bfloat16"] if record.rounds_to == "int8" else rounded_to(record)


class Bounds:
    """Takes the pairs in the actual run's order. An input with no edge may have the `background` noise."""

    def __init__(self, precision: Precision, weights: Weights) -> None:
        self._precision, self._weights = precision, weights
        self.background, self.narrowest = Noise(), DTYPES["float64"]

    def add(self, judged: Judged) -> None:
        self.narrowest = coarser(self.narrowest, judged.narrowest)
        if judged.same and judged.measured.dtype.eps and not judged.measured.is_exact:
            noise = noise_of(judged.measured, 0)
            if noise.size >= FEW and noise.level <= rounding_of(judged.narrowest).ceiling:
                level, peak, slope = map(max, noise[:3], (_FADE * each for each in self.background[:3]))
                self.background = Noise(level, peak, slope)

    def rounding(self, measured: Measured, stretch: Stretch, before: float) -> Rounding:
        """`before` is the error of the stretch's inputs."""
        ours, theirs, is_open = stretch
        dtype, records = self._precision.narrowest(measured, stretch), [*ours.records, *theirs.records]
        dtype = dtype if ours.side.has_graph else coarser(dtype, self.narrowest)
        narrow = functools.reduce(coarser, filter(None, map(_inner_type, records)), dtype)
        level, peak = rounding_of(narrow).fresh
        ways = {(each.op, each.implementation, each.rounds_to) for each in records}
        if narrow.eps > dtype.eps and len(ways) == 1 and narrow is not TFLOAT32:  # that is only a permission
            # Both round alike. Noise tips a share of the operands that grows with it, each by a whole step.
            tipped = min(rounding_of(narrow).growth * math.sqrt(before * narrow.eps), level)
            own = rounding_of(dtype).fresh
            level, peak = max(tipped, own.level), peak if tipped else own.peak
        elif is_narrow(narrow) and not is_open:  # a lone pair's bar also covers an unknown history
            level, peak = level / 2, peak / 2
        if ours.side.has_graph:
            level *= math.sqrt(max(len(ours.computed) / 2, len(theirs.computed) / 2, 1))
        summing = max(
            summing_error(half.side.operator(one), one) for half in stretch[:2] for one in half.records
        )
        level, peak = level + summing, peak + _PEAK_PER_LEVEL * summing
        if coarse := self._weights.rounding(stretch):
            level, peak = level + MARGIN * coarse.error, max(peak, _PEAK_PER_LEVEL * coarse.error)
            return Rounding(coarser(narrow, coarse.dtype), Allowance(level, peak), coarse.error, summing)
        return Rounding(narrow, Allowance(level, peak), 0.0, summing)

    def allowed(
        self, measured: Measured, stretch: Stretch, inputs: Sequence[Noise], rounding: Rounding
    ) -> tuple[Allowed, list[float]]:
        """Return the bound for some inputs' errors, and the error that each of them explains."""
        (dtype, fresh, *_), metrics = rounding, measured.metrics
        is_unseen = is_engine_against_graph(stretch.ours.side, stretch.theirs.side)
        work = Work(stretch.theirs) if is_unseen else Work(stretch.ours, stretch.theirs)
        adds_in = dtype.eps if len(stretch.ours.computed) > 1 else min(dtype.eps, FLOAT32.eps)
        terms = work.carried(inputs, noise_of(measured, 0), adds_in)
        levels, before = [each.level for each in terms], max((each.level for each in inputs), default=0.0)
        if not (measured.dtype.eps or measured.is_quantised):
            return Allowed(Allowance(0.0, 0.0), measured.dtype, "it is exact", before), levels
        unseen = self.background if stretch.is_open else Noise()
        worst = max([*terms, Term(unseen.level, "the tensors before it carry an error")])
        growth = NARROW_GROWTH if is_narrow(dtype) and not stretch.is_open else rounding_of(dtype).growth
        growth *= 2 if work.is_sensitive else 1
        level = min(growth * worst.level, max(rounding_of(dtype).ceiling, 2 * worst.level))
        why = worst.why if level > fresh.level else f"of {dtype}'s rounding"
        level += fresh.level
        peak = max(fresh.peak, _PEAK_PER_LEVEL * level, *(growth * each.peak for each in (*inputs, unseen)))
        if metrics and metrics.scale:
            peak *= largest_value(metrics) / metrics.loud_scale
        return Allowed(Allowance(level, peak), dtype, why, before), levels
