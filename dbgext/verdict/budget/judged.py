"""Judged: a measured pair, held against what it was allowed."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.pair import PairResult, judge
from dbgext.numerics.tolerance import Allowance, Tolerance
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import shape_text
from dbgext.verdict.measuring import Measured
from dbgext.verdict.side import dtype_of
from dbgext.verdict.summaries import diagnose_statistics, statistics_agree


class Allowed(NamedTuple):
    allowance: Allowance
    dtype: DType  # whose rounding it is judged by
    why: str  # completes "it may have this error, because ..."
    error_before: float = 0.0  # the largest relative L2 error among its inputs
    is_measured: bool = False  # it comes from a healthy run


@dataclass(frozen=True, eq=False)
class Judged:
    measured: Measured
    allowed: Allowed
    result: PairResult
    excuse: str | None = None  # why it passed although it is out of tolerance
    objection: str | None = None  # why it failed although it is within tolerance
    is_new: bool | None = None  # whether no earlier fault explains its error; None without edges to tell by

    @property
    def ours(self) -> Record:
        return self.measured.link.ours

    @property
    def theirs(self) -> Record:
        return self.measured.link.theirs

    @property
    def metrics(self) -> Metrics | None:
        return self.measured.metrics

    @property
    def same(self) -> bool:
        return self.result.same

    def excused(self, reason: str) -> Judged:
        return replace(self, result=replace(self.result, same=True), excuse=reason)

    def refused(self, reason: str) -> Judged:
        return replace(self, result=replace(self.result, same=False), objection=reason)

    @property
    def _has_error_within_tolerance(self) -> bool:
        """Whether the elements that are out of tolerance hold too little of the error to explain it."""
        metrics = self.metrics
        if not metrics or metrics.nonfinite_mismatches or self.measured.override:
            return False
        rest = metrics.error_norm**2 - self.result.outside * metrics.abs_error**2
        return rest > (self.allowed.allowance.level * metrics.reference_norm) ** 2 > 0

    def diagnosis(self) -> Diagnosis:
        """Worked out once, since it reads the tensors several times."""
        measured, result = self.measured, self.result
        if result.diagnosis is None:
            if measured.basis == "values":
                allowance, dtype = self.allowed.allowance, self.allowed.dtype
                tolerance = result.tolerance
                if self.objection:  # the tolerance saw nothing, so the error is told from less noise
                    allowance = Allowance(measured.level / 3, min(allowance.peak, 2 * measured.level))
                elif self._has_error_within_tolerance:
                    allowance = Allowance(allowance.level, min(allowance.peak, allowance.level))
                if self.metrics and allowance != self.allowed.allowance:
                    tolerance = Tolerance.default(allowance, dtype, self.metrics)
                result.diagnosis = diagnose(*measured.open(), self.metrics, allowance, tolerance, dtype)
            elif self.metrics is None:
                shapes = map(shape_text, (result.actual_shape, result.reference_shape))
                result.diagnosis = Diagnosis("shape", ("the shape is {}, and should be {}".format(*shapes),))
            else:
                result.diagnosis = diagnose_statistics(self.ours, self.theirs)
        return result.diagnosis


def held_against(measured: Measured, allowed: Allowed) -> Judged:
    ours, theirs, metrics = measured.ours, measured.theirs, measured.metrics
    result = PairResult(
        False, ours.shape or (), theirs.shape or (), dtype_of(ours), dtype_of(theirs), metrics
    )
    if metrics is not None:
        tolerance = Tolerance.default(allowed.allowance, allowed.dtype, metrics).overridden(measured.override)
        result.tolerance = tolerance
        if measured.basis != "values":
            must_be_equal = measured.basis == "hash" or not (tolerance.atol or tolerance.rtol)
            is_comparable = ours.hash and theirs.hash and ours.dtype == theirs.dtype
            result.same = statistics_agree(metrics, tolerance)
            result.same &= not (must_be_equal and is_comparable and ours.hash != theirs.hash)
        elif metrics.abs_error <= tolerance.atol and not tolerance.rule:
            result.same = tolerance.accepts(metrics, 0)
        else:
            counted = judge(*measured.open(), metrics, tolerance)
            result.same, result.outside, result.lost_to_zero = (
                counted.same,
                counted.outside,
                counted.lost_to_zero,
            )
    return Judged(measured, allowed, result)
