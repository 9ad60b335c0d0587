"""Comparing records that kept statistics or a hash but no values."""

from __future__ import annotations

import math
from dataclasses import replace

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.metrics import Extreme, Metrics
from dbgext.numerics.tolerance import Tolerance
from dbgext.runs.record import Record
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import statistics_of


def has_statistics(record: Record) -> bool:
    return record.nan is not None or record.max is not None


def with_statistics(record: Record, tensor: Tensor) -> Record:
    if has_statistics(record):
        return record
    found = statistics_of(tensor)
    described = replace(record)
    described.describe(tensor, found)
    return described


def _statistics(ours: Record, theirs: Record) -> dict[str, tuple[float, float]]:
    both = {name: (getattr(ours, name), getattr(theirs, name)) for name in ("min", "max", "mean")}
    known = {name: values for name, values in both.items() if None not in values}
    if "min" in known and "max" in known:
        lowest, highest = max(known["min"]), max(map(abs, known["max"]))
        if lowest <= -1e9 and highest < 1e-4 * -lowest:  # an attention mask, which swamps the other two
            return {"max": known["max"]}
    return known


def measure_statistics(ours: Record, theirs: Record) -> Metrics:
    """The largest gap between two statistics is a lower bound on the largest error."""
    metrics = Metrics(math.prod(theirs.shape or ()), counted=1, nonzero=1)
    if ours.nan is not None and theirs.nan is not None:
        metrics.nan_mismatches = abs(ours.nan - theirs.nan)
        metrics.inf_mismatches = abs((ours.inf or 0) - (theirs.inf or 0))
        if ours.call is not None and theirs.call is not None:  # other tools' logs do not count the signs
            negative = abs((ours.negative_inf or 0) - (theirs.negative_inf or 0))
            metrics.inf_mismatches = max(metrics.inf_mismatches, negative)
        metrics.shared_nans = min(ours.nan, theirs.nan)
    if statistics := _statistics(ours, theirs):
        metrics.lowest = min(reference for _, reference in statistics.values())
        metrics.highest = max(reference for _, reference in statistics.values())
        metrics.reference_norm = max(-metrics.lowest, metrics.highest)
        if "mean" in statistics and math.isclose(
            *statistics["mean"], abs_tol=1e-13 * metrics.scale, rel_tol=0
        ):
            statistics["mean"] = (0, 0)  # the order of summing the same values can do that much
        actual, reference = max(statistics.values(), key=lambda values: abs(values[0] - values[1]))
        if actual != reference:
            metrics.error_norm = abs(actual - reference)
            metrics.max_abs = Extreme(metrics.error_norm, (), actual, reference)
    return metrics


def statistics_agree(metrics: Metrics, tolerance: Tolerance) -> bool:
    """False only if some element must be out of tolerance."""
    return (
        not metrics.nonfinite_mismatches
        and metrics.abs_error <= tolerance.atol + tolerance.rtol * metrics.scale
    )


def diagnose_statistics(ours: Record, theirs: Record) -> Diagnosis:
    if (ours.nan or 0, ours.inf or 0) != (theirs.nan or 0, theirs.inf or 0):
        counts = (f"{record.nan or 0:,} NaN and {record.inf or 0:,} Inf" for record in (ours, theirs))
        return Diagnosis("nonfinite", (" against ".join(counts),))
    if ours.inf and (ours.negative_inf or 0) != (theirs.negative_inf or 0):
        signs = (
            f"{ours.negative_inf or 0:,} of the infinities are negative, against {theirs.negative_inf or 0:,}"
        )
        return Diagnosis("nonfinite", (signs,))
    statistics = _statistics(ours, theirs)
    if all(actual == reference for actual, reference in statistics.values()):
        return Diagnosis("unknown", ("the hashes differ; record the values to learn how",))
    evidence = ", ".join(
        f"{name} {actual:.7g} against {other:.7g}" for name, (actual, other) in statistics.items()
    )
    if ours.min == ours.max == 0:
        return Diagnosis("zeroed", ("every value is 0", evidence))
    ratios = [actual / reference for actual, reference in statistics.values() if reference]
    is_factor = len(ratios) >= 2 and max(ratios) - min(ratios) < 1e-3 * abs(ratios[0] - 1)
    if is_factor and theirs.min != theirs.max:
        return Diagnosis("scale", (f"every statistic is {ratios[0]:.5g} times the reference's", evidence))
    return Diagnosis("unknown", (evidence, "record the values to learn the cause"))
