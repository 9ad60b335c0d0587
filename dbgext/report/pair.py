"""The comparison of two tensors, as text."""

from __future__ import annotations

import decimal
import math
from typing import Any

from dbgext.numerics.metrics import Extreme, Metrics
from dbgext.numerics.pair import PairResult
from dbgext.numerics.tolerance import Tolerance
from dbgext.support.errors import printable
from dbgext.tensor.view import shape_text

_ROUND_UP = decimal.Context(prec=2, rounding=decimal.ROUND_CEILING)


def rounded_up(value: float) -> float:
    """Two digits that, typed back as a tolerance, still pass."""
    return float(_ROUND_UP.create_decimal(value * (1 + 1e-6))) if math.isfinite(value) else value


def passing_flags(abs_error: float, rel_error: float | None) -> str:
    flags = f"--atol {rounded_up(abs_error):g}"
    return f"{flags}, or --rtol {rounded_up(rel_error):g}" if rel_error else flags


def values_text(actual: Any, reference: Any) -> str:
    if isinstance(actual, int) and isinstance(reference, int):
        return f"{actual} against {reference}"
    digits = next((n for n in range(6, 17) if f"{actual:.{n}g}" != f"{reference:.{n}g}"), 17)
    return f"{actual:.{digits}g} against {reference:.{digits}g}"


def _place(extreme: Extreme) -> str:
    return f"at {shape_text(extreme.at)}: {values_text(extreme.actual, extreme.reference)}"


def _tolerance_text(tolerance: Tolerance) -> str:
    parts = [f"the rule {tolerance.rule}"] if tolerance.rule else []
    if tolerance.is_elementwise:
        exact = not (tolerance.atol or tolerance.rtol)
        parts.append("exact" if exact else f"atol {tolerance.atol:.3g}, rtol {tolerance.rtol:.3g}")
    if tolerance.relative_l2:
        parts.append(f"relative L2 {tolerance.relative_l2:.3g} (the default for this type and scale)")
    if tolerance.cosine is not None:
        parts.append(f"cosine {tolerance.cosine:g}")
    return ", ".join(parts)


def _error_rows(metrics: Metrics) -> list[tuple[str, str]]:
    extremes = (("max abs error", metrics.max_abs), ("max rel error", metrics.max_rel))
    return [
        *((label, f"{extreme.error:.3g} {_place(extreme)}") for label, extreme in extremes if extreme),
        ("relative L2", f"{metrics.relative_l2:.3g}"),
        ("cosine", f"{metrics.cosine:.8f}"),
        ("max ULPs", f"{metrics.max_ulps:,}"),
    ]


def metric_rows(result: PairResult) -> list[tuple[str, str]]:
    """Each measure as a label and its text."""
    metrics, tolerance = result.metrics, result.tolerance
    if metrics is None or tolerance is None:
        return []
    rows = _error_rows(metrics) if metrics.max_abs else []
    if metrics.first_nonfinite:
        counts = f"{metrics.nan_mismatches:,} NaN and {metrics.inf_mismatches:,} Inf mismatches"
        rows.append(("NaN/Inf", f"{counts}, first {_place(metrics.first_nonfinite)}"))
    if metrics.shared_nans:
        rows.append(("warning", f"both sides hold NaN in the same {metrics.shared_nans:,} places"))
    if metrics.mask is not None and metrics.counted < metrics.size:
        rows.append(("left out", f"the mask value {metrics.mask:.3g}, where both sides hold it"))
    if not metrics.identical:
        rows.append(
            ("out of tolerance", f"{result.outside + metrics.nonfinite_mismatches:,} of {metrics.size:,}")
        )
        if result.lost_to_zero:
            rows.append(("lost to zero", f"{result.lost_to_zero:,}"))
        rows.append(("tolerance", _tolerance_text(tolerance)))
    if metrics.max_abs and not metrics.nonfinite_mismatches and metrics.mask is None:
        relative = None if metrics.differs_at_zero else metrics.rel_error
        rows.append(("would pass with", passing_flags(metrics.abs_error, relative)))
    return rows


def types_text(result: PairResult) -> str:
    actual = f"{result.actual_dtype} {shape_text(result.actual_shape)}"
    reference = f"{result.reference_dtype} {shape_text(result.reference_shape)}"
    return actual if actual == reference else f"{actual} against {reference}"


def rows_text(rows: list[tuple[str, str]]) -> list[str]:
    return [printable(f"  {label:17} {text}") for label, text in rows]


def diagnosis_rows(result: PairResult) -> list[tuple[str, str]]:
    if result.diagnosis is None:
        return []
    return [("cause", result.diagnosis.cause), *(("", line) for line in result.diagnosis.evidence)]


def pair_text(result: PairResult, actual_name: str, reference_name: str) -> str:
    """The verdict on the first line, then the cause and the measures."""
    if result.metrics is None:
        verdict = f"different: {actual_name} and {reference_name} have different shapes"
    elif not result.same:
        verdict = f"different: {actual_name} does not match {reference_name}"
    elif result.metrics.identical:
        verdict = f"same: {actual_name} equals {reference_name}"
    else:
        verdict = f"same: {actual_name} matches {reference_name} within tolerance"
    rows = [("tensor", types_text(result)), *diagnosis_rows(result), *metric_rows(result)]
    return "\n".join([printable(verdict), *rows_text(rows)])
