"""Comparing one tensor with its reference."""

from __future__ import annotations

from dataclasses import dataclass

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.named_rules import RULES
from dbgext.numerics.tolerance import Override, Tolerance, rounding_of
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor


@dataclass
class PairResult:
    same: bool
    actual_shape: tuple[int, ...]
    reference_shape: tuple[int, ...]
    actual_dtype: DType
    reference_dtype: DType
    metrics: Metrics | None = None  # this and the tolerance are None when the shapes differ
    tolerance: Tolerance | None = None
    outside: int = 0  # finite elements that are out of tolerance
    diagnosis: Diagnosis | None = None
    lost_to_zero: int | None = None  # counted only under a named rule


def judge(
    actual: Tensor, reference: Tensor, metrics: Metrics | None, tolerance: Tolerance | None
) -> PairResult:
    result = PairResult(
        False, actual.shape, reference.shape, actual.dtype, reference.dtype, metrics, tolerance
    )
    if metrics and tolerance and tolerance.rule:
        counts = RULES[tolerance.rule].apply(actual, reference, tolerance.atol, tolerance.rtol)
        result.outside, result.lost_to_zero = counts.wrong, counts.lost
        result.same = counts.passes and tolerance.accepts(metrics, 0)
    elif metrics and tolerance:
        result.outside = tolerance.count_outside(actual, reference, metrics)
        result.same = tolerance.accepts(metrics, result.outside)
    return result


def compare_tensors(
    actual: Tensor,
    reference: Tensor,
    *,
    atol: float | None = None,
    rtol: float | None = None,
    cosine: float | None = None,
) -> PairResult:
    """Compare two tensors a tile at a time. With no tolerance given, it follows their type and scale."""
    return compare_under(actual, reference, Override(atol, rtol, cosine))


def compare_under(actual: Tensor, reference: Tensor, override: Override) -> PairResult:
    dtype = coarser(actual.dtype, reference.dtype)
    allowance, metrics, tolerance = rounding_of(dtype).fresh, None, None
    if actual.shape == reference.shape:
        metrics = measure(actual, reference, see_past_masks=not override)
        tolerance = Tolerance.default(allowance, dtype, metrics).overridden(override)
    result = judge(actual, reference, metrics, tolerance)
    if not result.same:
        result.diagnosis = diagnose(actual, reference, metrics, allowance, tolerance, dtype)
    return result
