"""Measuring a pair from its records' checksums, norms and sketches, without opening a file."""

from __future__ import annotations

import math

import numpy as np

from dbgext.numerics.metrics import Extreme, Metrics
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.sketch import HUGE
from dbgext.tensor.view import SKETCH_SIZE
from dbgext.verdict.side import dtype_of, size_of

SLACK = 1.5  # an estimate is seldom more times too large or too small
_MASK = -9e3  # a value below this that dwarfs all others stands for "masked"
_LOWEST_NUMBER = -1e30  # and so does any value below this
_LEAST_NORM = 1e-150  # the squares of smaller values vanish
_LONE_SUM = 6  # times the others; noise never makes one sum stand out so far
_MANY = 8 * SKETCH_SIZE * 4  # elements, from which each sum has some groups


class NeedsValues(DbgextError):
    """Sketches cannot tell whether two tensors agree."""


def are_sketched(ours: Record, theirs: Record) -> bool:
    """Return whether two records have sketches that are of as many real numbers."""
    is_alike = (dtype_of(ours).kind == "complex") == (dtype_of(theirs).kind == "complex")
    are_there = None not in (ours.sketch, theirs.sketch, ours.norm, theirs.norm)
    return are_there and is_alike and size_of(ours) == size_of(theirs)


def are_equal(ours: Record, theirs: Record) -> bool:
    is_stored_alike = dtype_of(ours).stored == dtype_of(theirs).stored
    is_summed_alike = (ours.min, ours.max, ours.checksum) == (theirs.min, theirs.max, theirs.checksum)
    return is_stored_alike and is_summed_alike and ours.checksum is not None


def is_blind_between(low: float, high: float) -> bool:
    """Return whether a sketch may miss the error of some values in this range, as beside a mask of -1e9."""
    if low <= _LOWEST_NUMBER:
        return high >= HUGE
    is_masked = low <= _MASK and high < -low / 64 and isinstance(low, float)
    return is_masked or max(-low, high) >= HUGE or 0 < max(-low, high) < _LEAST_NORM


def _sketch(run: Run, record: Record) -> Array:
    if is_blind_between(record.min or 0, record.max or 0):
        raise NeedsValues(f"'{record.name}' has values so far apart in size that its sketch says too little")
    return run.sketch(record)


def of_reference(record: Record) -> Metrics:
    """Return the metrics of a tensor against itself."""
    size, norm = size_of(record), record.norm or 0.0
    counted = size - (record.nan or 0) - (record.inf or 0)
    metrics = Metrics(size, actual_norm=norm, reference_norm=norm, counted=counted, mean=record.mean or 0.0)
    metrics.nonzero, metrics.shared_nans = max(counted - (record.zeros or 0), 0), record.nan or 0
    if record.min is not None and record.max is not None:
        metrics.lowest, metrics.highest = record.min, record.max
    if metrics.lowest <= -HUGE:  # the norm leaves such a mask out
        metrics.highest = metrics.highest if metrics.highest > -HUGE else 0.0
        metrics.lowest, metrics.mean = -abs(metrics.highest), 0.0
    return metrics


def _error_norm(difference: Array, reference: Array, metrics: Metrics) -> float:
    """Take one factor out first, since the norms give its effect exactly."""
    squares = float(reference @ reference)
    factor = float(difference @ reference) / squares if squares else 0.0
    rest = float(np.linalg.norm(difference - factor * reference))
    estimate = math.hypot(factor * metrics.reference_norm, rest)
    return max(estimate, abs(metrics.actual_norm - metrics.reference_norm))


def _largest_error(ours: Record, theirs: Record, difference: Array, metrics: Metrics) -> float:
    """Return about how far some element is off."""
    ends = [(ours.min, theirs.min), (ours.max, theirs.max)]
    found = [abs(one - other) for one, other in ends if one and other and min(one, other) > -HUGE]
    sums = np.sort(np.abs(difference))
    if metrics.size >= _MANY and sums[-1] > _LONE_SUM * math.sqrt(np.mean(np.square(sums[:-1]))):
        found.append(float(sums[-1]))  # of one element, or of a few that rounding would not single out
    return max([*found, metrics.rms_error / SLACK])


def estimate(runs: tuple[Run, Run], ours: Record, theirs: Record) -> Metrics:
    """Return the metrics of two tensors in the same order whose checksums differ."""
    metrics, own, reference = of_reference(theirs), _sketch(runs[0], ours), _sketch(runs[1], theirs)
    metrics.nan_mismatches = abs((ours.nan or 0) - (theirs.nan or 0))
    if ours.outliers != theirs.outliers and not metrics.nan_mismatches:
        metrics.inf_mismatches = max(abs((ours.inf or 0) - (theirs.inf or 0)), 1)
    with np.errstate(all="ignore"):
        difference = np.nan_to_num(own - reference, posinf=0, neginf=0)
        metrics.actual_norm, metrics.differing = ours.norm or 0.0, int(np.count_nonzero(difference))
        metrics.error_norm = _error_norm(difference, np.nan_to_num(reference, posinf=0, neginf=0), metrics)
        if dtype_of(ours).stored == dtype_of(theirs).stored:  # the checksums prove some difference
            least = min(dtype_of(ours).eps, 2.0**-23) / 16 * metrics.reference_norm
            metrics.error_norm = max(metrics.error_norm, least if dtype_of(ours).eps else 1.0)
        if metrics.error_norm:
            metrics.max_abs = Extreme(_largest_error(ours, theirs, difference, metrics), (), None, None)
    if metrics.error_norm and metrics.actual_norm and metrics.reference_norm:
        error, gap = metrics.error_norm, metrics.actual_norm - metrics.reference_norm
        angle = (error - gap) / metrics.actual_norm * (error + gap) / metrics.reference_norm
        metrics.cosine = max(1 - angle / 2, -1.0)
    elif metrics.error_norm:
        metrics.cosine = 0.0
    return metrics


def as_vector(run: Run, record: Record) -> Array:
    """Return a sketch to compute with in place of the values. It holds a NaN if they are not all finite."""
    numbers = _sketch(run, record)
    numbers[:1] += math.nan if record.nan or record.inf else 0
    return numbers


def comparable_vectors(*tensors: tuple[Run, Record]) -> list[Array]:
    """Return the values of some tensors in float64, or the sketches of all unless all have values."""
    if all(record.has_values for _, record in tensors):
        return [run.load(record).astype(np.float64) for run, record in tensors]
    return [as_vector(*each) for each in tensors]


def estimate_in_any_order(ours: Record, theirs: Record) -> Metrics:
    """Return metrics from the figures that ignore order. They may understate an error many times."""
    if any(is_blind_between(each.min or 0, each.max or 0) or each.outliers for each in (ours, theirs)):
        raise NeedsValues(f"'{ours.name}' is laid out otherwise, and has a mask")
    metrics = of_reference(theirs)
    gaps = (abs((getattr(ours, name) or 0) - (getattr(theirs, name) or 0)) for name in ("min", "max", "mean"))
    largest, metrics.actual_norm = max(gaps), ours.norm or 0.0
    share = largest / (max(metrics.highest, -metrics.lowest) or 1)
    metrics.error_norm = max(
        abs(metrics.actual_norm - metrics.reference_norm), share * metrics.reference_norm
    )
    metrics.max_abs = Extreme(largest, (), None, None) if metrics.error_norm else None
    return metrics
