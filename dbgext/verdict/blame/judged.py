"""Judged: a measured pair, held against what it was allowed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.pair import PairResult, judge
from dbgext.numerics.tolerance import Allowance, Tolerance, rounding_of
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import shape_text
from dbgext.verdict.measuring import Measured, largest_value
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.result import Allowed
from dbgext.verdict.side import dtype_of
from dbgext.verdict.sketches import SLACK
from dbgext.verdict.summaries import diagnose_statistics, is_reordered, statistics_agree


@dataclass(eq=False)
class Judged:
    measured: Measured
    allowed: Allowed
    result: PairResult
    narrowest: DType  # on the whole way to it, since no later operator removes that type's rounding
    sources: Sequence[tuple[Judged, float]] = ()  # the pairs that it reads, and the error that each explains
    is_origin: bool = False  # it has an error that its inputs do not explain
    own_error: float = 0.0  # how much, as a relative L2 error
    is_tainted: bool = False  # it is an origin, or is wrong and comes from one
    healthy_level: float = math.inf  # the error that it would have without those origins, if that is less
    undoes: bool = False  # it takes back a difference that its inputs have
    tie: Judged | None = None  # a choice that rounding tipped, on the way to it
    excuse: str | None = None  # why it passed although it is out of tolerance
    objection: str | None = None  # why it failed although it is within tolerance

    @property
    def ours(self) -> Record:
        return self.measured.link.ours

    @property
    def theirs(self) -> Record:
        return self.measured.link.theirs

    @property
    def same(self) -> bool:
        return self.result.same

    @property
    def is_close(self) -> bool:
        """Whether it passed, and with no more error than rounding commonly gives."""
        return self.same and self.measured.error <= rounding_of(self.narrowest).ceiling

    @property
    def is_shuffled(self) -> bool:
        """Whether its values agree only in another order, which its shape does not announce."""
        order = self.measured.link.arrangement
        return order is not None and (
            (order.is_sorted and not order.is_unknown)
            or (order.reorders and self.ours.shape == self.theirs.shape)
        )

    @property
    def main_source(self) -> Judged:
        return max(self.sources, key=lambda each: each[1])[0]

    def excuse_for(self, reason: str) -> None:
        self.result, self.excuse = replace(self.result, same=True), reason

    def refuse_for(self, reason: str) -> None:
        self.objection = reason if self.same else None
        self.result = replace(self.result, same=False)

    def diagnosis(self) -> Diagnosis:
        """Return how the error looks. This reads the tensors several times."""
        measured, result, metrics = self.measured, self.result, self.measured.metrics
        if not measured.has_values:
            shapes = map(shape_text, (result.actual_shape, result.reference_shape))
            text = "the shape is {}, and should be {}".format(*shapes)
            return diagnose_statistics(self.ours, self.theirs) if metrics else Diagnosis("shape", (text,))
        (level, peak), tolerance = self.allowed.allowance, result.tolerance
        if metrics and not (metrics.nonfinite_mismatches or measured.override):
            of_outliers = math.sqrt(result.outside) * metrics.abs_error
            explained = math.hypot(of_outliers, level * metrics.reference_norm)
            if self.objection:  # the tolerance saw nothing, so the error is told from less noise
                level, peak = measured.level / 3, min(peak, 2 * measured.level)
            elif metrics.error_norm > explained:  # the elements that passed hold error too
                peak = min(peak, level)
            tolerance = Tolerance.default(Allowance(level, peak), self.allowed.dtype, metrics)
        return diagnose(*measured.open(), metrics, Allowance(level, peak), tolerance, self.allowed.dtype)


def _estimate_passes(metrics: Metrics, tolerance: Tolerance) -> bool:
    """A sketch does not say which element is off, so that may be the largest."""
    is_outside = metrics.abs_error > tolerance.atol + tolerance.rtol * largest_value(metrics)
    bar = tolerance.relative_l2 and SLACK * tolerance.relative_l2
    return replace(tolerance, relative_l2=bar).accepts(metrics, is_outside)


def held_against(measured: Measured, allowed: Allowed) -> Judged:
    """Return the pair with the outcome of its tolerance, which the user's own bar replaces."""
    ours, theirs, metrics = measured.ours, measured.theirs, measured.metrics
    shapes = ours.shape or (), theirs.shape or ()
    result = PairResult(False, *shapes, dtype_of(ours), dtype_of(theirs), metrics)
    if metrics is not None:
        tolerance = Tolerance.default(allowed.allowance, allowed.dtype, metrics).overridden(measured.override)
        result.tolerance = tolerance
        if measured.basis == "sketch":
            result.same = _estimate_passes(metrics, tolerance)
            result.outside = 0 if result.same or measured.dtype.eps else metrics.differing
        elif measured.basis != "values":
            must_be_equal = measured.basis == "hash" or not (tolerance.atol or tolerance.rtol)
            is_comparable = ours.hash and theirs.hash and ours.dtype == theirs.dtype
            result.same = statistics_agree(metrics, tolerance)
            result.same &= not (must_be_equal and is_comparable and ours.hash != theirs.hash)
            result.same &= measured.link.arrangement != AS_IT_IS or not is_reordered(ours, theirs)
        elif metrics.abs_error <= tolerance.atol and not tolerance.rule:
            result.same = tolerance.accepts(metrics, 0)
        else:
            counted = judge(*measured.open(), metrics, tolerance)
            result.same, result.outside = counted.same, counted.outside
            result.lost_to_zero = counted.lost_to_zero
    return Judged(measured, allowed, result, allowed.dtype)
