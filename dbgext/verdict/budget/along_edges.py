"""The error that an operator's own inputs and its own rounding explain."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.budget.judged import Allowed, Judged, held_against
from dbgext.verdict.budget.noise import CODES, FEW, Noise, exact, noise_of, systematic_error
from dbgext.verdict.budget.precision import AS_COARSE_AS, Precision
from dbgext.verdict.budget.propagation import TOUCHY, Term, terms
from dbgext.verdict.budget.unstable import tipped_ties, unstable_elements
from dbgext.verdict.measuring import Measured, largest_value
from dbgext.verdict.pairing.regions import Region, Regions
from dbgext.verdict.side import MOVING

_FLOAT32 = DTYPES["float32"]
_NARROW_GROWTH = 2.5  # narrow types round so coarsely that their error is an average, which varies little
_NARROW_FRESH = 0.5  # of the bar for a lone pair, which has to cover an unknown history
_PEAK_PER_LEVEL = 4  # the largest error over the largest value, against the same of their means
_SLOPE_GROWTH = 2.5  # a square doubles a factor's error
_CANCELLED_GROWTH = 4
_JUMP = 3  # after a fault, an error this many times what the inputs explain is a second fault
_SPARE_FLIPS = 2
_PLAIN = 32  # an operator that may magnify its inputs' error more than this can magnify their bias too
_ELEMENT_BY_ELEMENT = MOVING | {Kind.ELEMENTWISE, Kind.ACTIVATION, Kind.DECISION, Kind.GATHER, Kind.COMPILED}


class _Carried(NamedTuple):
    measured: Measured
    healthy: Noise  # what it would carry if no operator were at fault
    actual: Noise
    is_tainted: bool  # it is wrong, or comes from something that is
    is_cancelled: bool  # it is healthy, and holds little but rounding
    ceiling: float = 0.0  # of the narrowest type on its way, whose rounding no later operator removes


def _with_level(noise: Noise, level: float) -> Noise:
    return noise._replace(level=level, absolute=level * noise.scale, peak=level, slope=0.0)


class EdgeBudget:
    """Takes the pairs in the actual run's order."""

    def __init__(self, regions: Regions, precision: Precision, outputs: Collection[int]) -> None:
        """`outputs` has the seq of each of the model's results."""
        self._outputs = outputs
        self._regions = regions
        self._precision = precision
        self._region: Region
        self._quiet: dict[int, Measured] = {}
        self._carried: dict[
            int, list[_Carried]
        ] = {}  # by the actual seq; several if it was compared in parts

    def _sources(self, region: Region, measured: Measured) -> list[_Carried]:
        for seq in (each.seq for each in region.anchors if each.seq in self._quiet):
            noise = noise_of(quiet := self._quiet.pop(seq), 0)
            self._carried.setdefault(seq, []).append(_Carried(quiet, noise, noise, False, False))
        step = measured.theirs.step
        found = [self._carried.get(each.seq, []) for each in region.anchors]
        return [
            each for parts in found for each in parts if len(parts) == 1 or each.measured.theirs.step <= step
        ]

    def _rounding(self, region: Region, measured: Measured, level: float) -> tuple[DType, Allowance]:
        """The narrowest type on the way here, and what rounding to it adds."""
        precision = self._precision
        dtype = precision.judged_type(measured)
        records: list[Record] = [*region.ours, *region.theirs]
        types = [precision.deliberate(each.dtype) for each in records]
        types += [precision.deliberate(each.dtype) for each in region.weights]
        types += [precision.of_weights] if region.weights else []
        ways = {(each.op, each.implementation, each.rounds_to) for each in (measured.ours, measured.theirs)}
        inner = [AS_COARSE_AS[each.rounds_to] for each in records if each.rounds_to in AS_COARSE_AS]
        dtype = functools.reduce(coarser, filter(None, types), dtype if dtype.eps else _FLOAT32)
        narrow = functools.reduce(coarser, inner, dtype)
        fresh = rounding_of(narrow).fresh
        if narrow.eps > dtype.eps and len(ways) == 1 and len(records) == 2:
            # Both round alike. Noise tips a share of the operands that grows with it, each by a whole step.
            tipped = min(rounding_of(narrow).growth * math.sqrt(level * narrow.eps), fresh.level)
            own = rounding_of(dtype).fresh
            return narrow, Allowance(max(tipped, own.level), fresh.peak if tipped else own.peak)
        share = _NARROW_FRESH if narrow.eps > _FLOAT32.eps else 1
        return narrow, Allowance(fresh.level * share, fresh.peak * share)

    def _allowed(
        self, region: Region, measured: Measured, inputs: Sequence[Noise], ceiling: float, narrow: float = 0
    ) -> Allowed:
        """`ceiling` raises the type's own. `narrow` is that of the narrowest type on the way here."""
        metrics, before = measured.metrics, max((each.level for each in inputs), default=0.0)
        dtype, fresh = self._rounding(region, measured, before)
        if metrics is None or not metrics.scale:
            return Allowed(fresh, dtype, f"of {dtype}'s rounding", before)
        _, growth, usual_ceiling = rounding_of(dtype)
        is_narrow = dtype.eps > _FLOAT32.eps
        growth = (_NARROW_GROWTH if is_narrow else growth) * (1 if TOUCHY.isdisjoint(region.kinds) else 2)
        length = math.sqrt(max(region.computed / 2, 1))  # errors of separate operators add as squares
        is_gradient = measured.ours.phase == "backward" and len(squeezed(measured.ours.shape or ())) <= 1
        is_bounded = metrics.lowest >= 0 or largest_value(metrics) <= 1
        result = noise_of(measured, 0)._replace(level=0.0)
        operands = [*inputs, *map(exact, region.weights)]
        eps = min(dtype.eps, _FLOAT32.eps) if region.computed <= 1 else dtype.eps
        found = terms(region.kinds, operands, result, eps, is_bounded, is_gradient) if result.scale else ()
        worst = max(found, default=Term(0.0, ""))
        # An error that was measured on an input has no ceiling; only its growth has.
        level = min(
            growth * worst.level, max(usual_ceiling, ceiling, 2 * worst.level * (worst.level > before))
        )
        if measured.ours.seq in self._outputs and metrics.size >= FEW and ceiling < math.inf:
            level = min(level, max(usual_ceiling, narrow))  # nothing further on could show a fault
        why = worst.why if level > fresh.level * length else f"of {dtype}'s rounding"
        level = level + fresh.level * length
        peak = max(fresh.peak, _PEAK_PER_LEVEL * level, *(growth * each.peak for each in inputs))
        return Allowed(
            Allowance(level, peak * largest_value(metrics) / metrics.loud_scale), dtype, why, before
        )

    def _in_codes(self, measured: Measured, metrics: Metrics, allowed: Allowed) -> Judged:
        """An error of less than a step tips that share of the codes by one."""
        judged = held_against(measured, allowed._replace(allowance=Allowance(0.0, 0.0), dtype=measured.dtype))
        steps = allowed.allowance.level * metrics.spread
        if judged.same or measured.basis != "values" or measured.override:
            return judged
        squares = (steps + steps**2) * metrics.size + _SPARE_FLIPS
        if metrics.error_norm**2 <= squares and metrics.abs_error <= 1 + _PEAK_PER_LEVEL * steps:
            return judged.excused("rounding tipped some codes by one")
        return judged

    def _judged(
        self, region: Region, measured: Measured, allowed: Allowed, sources: list[_Carried]
    ) -> Judged:
        metrics, noise = (
            measured.metrics,
            max(allowed.error_before, allowed.dtype.eps * bool(region.computed > 1)),
        )
        if metrics and measured.ours.dtype in CODES and Kind.CONSTANT not in region.kinds:
            return self._in_codes(measured, metrics, allowed)
        if not measured.dtype.eps:
            allowed = allowed._replace(allowance=Allowance(0.0, 0.0), dtype=measured.dtype, why="it is exact")
        judged = held_against(measured, allowed)
        if not metrics or not metrics.max_abs or metrics.nonfinite_mismatches or measured.override:
            return judged
        if judged.same:
            return self._objected_to(judged, sources)
        if not measured.dtype.eps or Kind.DECISION in region.kinds:
            flipped = any(each.healthy.peak == 1 for each in sources)
            excuse = tipped_ties(judged, noise if not flipped else 1)
            if excuse:
                return judged.excused(excuse)
        if not (region.kinds <= _ELEMENT_BY_ELEMENT or measured.ours.phase == "backward"):
            return judged
        excuse = unstable_elements(judged, [each.measured for each in sources if each.actual is each.healthy])
        return judged.excused(excuse) if excuse else judged

    def _objected_to(self, judged: Judged, sources: list[_Carried]) -> Judged:
        measured, allowed = judged.measured, judged.allowed
        if (
            (
                measured.basis == "values"
                and measured.level > 2 * allowed.allowance.level > 0
                and measured.level < math.inf
            )
            and measured.metrics
            and measured.level > measured.metrics.relative_l2
        ):
            return judged.refused("a few loud rows hide the error of the others")
        inherited = _SLOPE_GROWTH * sum(each.healthy.slope for each in sources)
        own = min(
            rounding_of(allowed.dtype).fresh.level, max(allowed.dtype.eps, rounding_of(_FLOAT32).fresh.level)
        )
        if (
            allowed.allowance.level < _PLAIN * (own + allowed.error_before)
            and systematic_error(measured) > own + inherited
        ):
            return judged.refused("its error is one factor on every element, which rounding does not make")
        return judged

    def judge(self, measured: Measured, fallback: Callable[[], Allowed]) -> Judged:
        """`fallback` gives the bar that holds if some input's error cannot be known."""
        region = self._region = self._regions.of(measured.link)
        sources = self._sources(region, measured)
        ceiling = max(
            (_CANCELLED_GROWTH * each.healthy.level for each in sources if each.is_cancelled), default=0
        )
        narrow = max((each.ceiling for each in sources), default=0)
        allowed = self._allowed(
            region, measured, [each.healthy for each in sources], max(ceiling, narrow), narrow
        )
        if region.is_open or any(
            each.basis != "values" for each in (measured, *(s.measured for s in sources))
        ):
            allowed = max(allowed, fallback(), key=lambda each: each.allowance.level)
        return self._judged(region, measured, allowed, sources)

    def take_quiet(self, judged: Judged) -> Judged:
        """Take a pair that passes whatever its inputs carry. Its noise is worked out if it is needed."""
        self._quiet[judged.ours.seq] = judged.measured
        return judged

    def carry(self, judged: Judged) -> Judged:
        """Take the latest pair's final verdict, and add whether an earlier fault explains it."""
        measured, region = judged.measured, self._region
        sources = self._sources(region, measured)
        is_tainted = any(each.is_tainted for each in sources)
        healthy = actual = noise_of(measured, judged.result.outside)
        if not judged.same:
            explained = self._allowed(region, measured, [each.actual for each in sources], math.inf)
            is_jump = measured.dtype.eps > 0 and _JUMP * explained.allowance.level < measured.error
            is_new = is_jump if is_tainted else None if region.is_open else True
            allowed = judged.allowed._replace(error_before=explained.error_before)
            judged = replace(judged, allowed=allowed, is_new=is_new)
            level = max((each.healthy.level for each in sources if not each.is_cancelled), default=0.0)
            healthy = _with_level(actual, max(level, allowed.dtype.eps / 4))
        if measured.ours.replaced:  # the program went on with the reference's values
            healthy = actual = _with_level(actual, 0.0)
        ceiling = max([rounding_of(judged.allowed.dtype).ceiling, *(each.ceiling for each in sources)])
        is_cancelled = judged.same and healthy.level > ceiling / 2
        is_tainted = (is_tainted or not judged.same) and bool(actual.level)
        self._carried.setdefault(measured.ours.seq, []).append(
            _Carried(measured, healthy, actual, is_tainted, is_cancelled, ceiling)
        )
        return judged
