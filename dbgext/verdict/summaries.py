"""Comparing records that kept statistics or a hash but no values."""

from __future__ import annotations

import contextlib
import math
import operator
from dataclasses import replace

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.metrics import Extreme, Metrics
from dbgext.numerics.tolerance import Tolerance
from dbgext.runs.record import UNCOUNTED, Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import statistics_of

_MASK = 1e9  # an attention mask is at least this far below 0
_SWAMPED = 1e-4  # of the mask; values below that are lost in min and mean
_SUMMING = 1e-13  # how far the order of summing the same values can move their mean
_SQUARING = 2.0**-28  # for each element, how far PyTorch's float32 sum of squares can move a norm
_SAME_FACTOR = 1e-3


def has_statistics(record: Record) -> bool:
    return record.nan is not None or record.max is not None


def with_statistics(record: Record, tensor: Tensor) -> Record:
    """Return a record, or a copy with the statistics that it lacks."""
    if has_statistics(record):
        return record
    copy = replace(record)
    copy.describe(tensor, statistics_of(tensor))
    return copy


def described(run: Run, record: Record) -> Record:
    """Return the same for a record of a run. One that cannot be read stays as it is."""
    with contextlib.suppress(DbgextError):  # it is reported when its pair is measured
        return record if has_statistics(record) else with_statistics(record, run.tensor(record))
    return record


def _statistics(ours: Record, theirs: Record) -> dict[str, tuple[float, float]]:
    both = {name: (getattr(ours, name), getattr(theirs, name)) for name in ("min", "max", "mean")}
    known = {name: values for name, values in both.items() if None not in values}
    if UNCOUNTED in ours.extra and UNCOUNTED in theirs.extra and ours.norm and theirs.norm:
        size = math.prod(theirs.shape or ())
        if abs(ours.norm / theirs.norm - 1) > size * _SQUARING:
            known["root mean square"] = ours.norm / math.sqrt(size), theirs.norm / math.sqrt(size)
    if "min" in known and "max" in known:
        lowest, highest = max(known["min"]), max(map(abs, known["max"]))
        if lowest <= -_MASK and highest < _SWAMPED * -lowest:
            return {"max": known["max"]}
    return known


def measure_statistics(ours: Record, theirs: Record) -> Metrics:
    """Return metrics from the largest gap between two statistics, which is a lower bound on the error."""
    metrics = Metrics(math.prod(theirs.shape or ()), counted=1, nonzero=1)
    if any(UNCOUNTED in each.extra for each in (ours, theirs)):
        has_nan, has_inf = zip(*((bool(e.nan), bool(e.inf and not e.nan)) for e in (ours, theirs)))
        metrics.nan_mismatches, metrics.inf_mismatches = len(set(has_nan)) - 1, len(set(has_inf)) - 1
    elif ours.nan is not None and theirs.nan is not None:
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
        if "mean" in statistics and abs(operator.sub(*statistics["mean"])) <= _SUMMING * metrics.scale:
            statistics["mean"] = (0, 0)
        actual, reference = max(statistics.values(), key=lambda values: abs(values[0] - values[1]))
        if actual != reference:
            metrics.error_norm = abs(actual - reference)
            metrics.max_abs = Extreme(metrics.error_norm, (), actual, reference)
    return metrics


def is_reordered(ours: Record, theirs: Record) -> bool:
    """Return whether two tensors have other checksums, although no statistic shows a difference."""
    is_comparable = ours.checksum and theirs.checksum and ours.dtype == theirs.dtype and ours.min != ours.max
    is_level = ours.min == theirs.min and not measure_statistics(ours, theirs).error_norm
    return bool(is_comparable and is_level and ours.checksum != theirs.checksum and not ours.nan)


def statistics_agree(metrics: Metrics, tolerance: Tolerance) -> bool:
    """Return False only if some element must be out of tolerance."""
    allowed = tolerance.atol + tolerance.rtol * metrics.scale
    return not metrics.nonfinite_mismatches and metrics.abs_error <= allowed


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
    if is_reordered(ours, theirs) and "complex" not in (ours.dtype or ""):  # those are of magnitudes
        return Diagnosis(
            "layout", ("it has the reference's statistics, as its values in another order would",)
        )
    if all(actual == reference for actual, reference in statistics.values()):
        return Diagnosis("unknown", ("no statistic shows it" if statistics else "the hashes differ",))
    evidence = ", ".join(
        f"{name} {actual:.7g} against {other:.7g}" for name, (actual, other) in statistics.items()
    )
    if ours.min == ours.max == 0:
        return Diagnosis("zeroed", ("every value is 0", evidence))
    ratios = [actual / reference for actual, reference in statistics.values() if reference]
    is_factor = len(ratios) >= 2 and max(ratios) - min(ratios) < _SAME_FACTOR * abs(ratios[0] - 1)
    if is_factor and theirs.min != theirs.max:
        return Diagnosis("scale", (f"every statistic is {ratios[0]:.5g} times the reference's", evidence))
    return Diagnosis("unknown", (evidence,))
