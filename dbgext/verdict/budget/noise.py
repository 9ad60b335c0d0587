"""Noise: the error that a tensor carries into the operators that read it."""

from __future__ import annotations

import math
from typing import NamedTuple

from dbgext.numerics.metrics import Metrics
from dbgext.runs.operators import Input
from dbgext.verdict.measuring import Measured, largest_value
from dbgext.verdict.side import size_of

FEW = 16  # elements; the relative error of fewer is a matter of luck
CODES = ("int8", "uint8", "int4", "uint4")
_VARIED = 0.3  # of the values' size; rounding errors of nearly equal values are nearly equal too
_PURE = 0.9  # the share of an error that one factor has to explain


class Noise(NamedTuple):
    level: float = 0.0  # relative L2 error
    absolute: float = 0.0  # root mean square error
    peak: float = 0.0  # the largest error, over the largest value
    slope: float = 0.0  # the part of `level` that may act as one factor on what follows
    scale: float = 0.0  # this and the rest describe the values
    offset: float = 1.0  # how many times larger they are than their variation
    mean: float = 0.0
    largest: float = 0.0
    size: int = 0
    is_float: bool = False


def offset_of(metrics: Metrics) -> float:
    return max(metrics.scale / metrics.spread, 1.0) if metrics.spread and metrics.size >= FEW else 1.0


def _is_even(metrics: Metrics) -> bool:
    """Whether enough different values share the tensor's norm for their rounding errors to average out."""
    return metrics.reference_norm**2 >= FEW * largest_value(metrics) ** 2 and offset_of(metrics) < 1 / _VARIED


def _slope(metrics: Metrics) -> float:
    return (
        abs(metrics.cosine * metrics.actual_norm / metrics.reference_norm - 1)
        if metrics.reference_norm
        else 0
    )


def systematic_error(measured: Measured) -> float:
    """The error's size if it is one factor on every element, which rounding does not make, and else 0."""
    metrics = measured.metrics
    if measured.basis != "values" or not metrics or not metrics.error_norm or not _is_even(metrics):
        return 0.0
    return slope if (slope := _slope(metrics)) > _PURE * metrics.relative_l2 else 0.0


def noise_of(measured: Measured, flips: int) -> Noise:
    """`flips` is how many elements were out of tolerance."""
    metrics = measured.metrics
    if metrics is None or metrics.nonfinite_mismatches:
        return Noise(math.inf, math.inf, math.inf, math.inf)
    largest, offset = largest_value(metrics), offset_of(metrics)
    values = metrics.scale, offset, metrics.mean, largest, metrics.size, measured.dtype.eps > 0
    if not metrics.error_norm:
        return Noise(0.0, 0.0, 0.0, 0.0, *values)
    if not measured.dtype.eps and measured.ours.dtype not in CODES:  # another index picks an unrelated value
        share = math.sqrt(2 * max(flips, 1) / metrics.size)
        return Noise(share, 0.0, 1.0, share, *values)
    level = min(measured.level * (1 if measured.dtype.eps else offset), 1e30)
    slope = min(_slope(metrics), level) if _is_even(metrics) else level
    return Noise(level, metrics.rms_error, min(metrics.abs_error / (largest or 1e-300), 1e30), slope, *values)


def exact(weight: Input) -> Noise:
    """A tensor from outside, which matters only by its size."""
    size = max(size_of(weight), 1)
    largest = max(abs(weight.min or 0), abs(weight.max or 0))
    return Noise(
        scale=(weight.norm or 0) / math.sqrt(size), mean=weight.mean or 0, largest=largest, size=size
    )
