"""What a float tensor's values look like, before any scale is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dbgext.analyses.quant.sampling import MOST_SAMPLES, float_tiles, sample_of
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import Statistics

BULK_PERCENT = 90
OUTLIER_FACTOR = 8  # times the bulk's edge: 13 standard deviations of normal data
_HISTOGRAM_BINS = 96


@dataclass
class Distribution:
    """Of the finite values."""

    low: float
    high: float
    finite: int
    nan: int
    inf: int
    bulk: float  # most magnitudes other than 0 are at most this
    outliers: int
    histogram: Array  # from `low` to `high`
    axis: int | None
    channel_peaks: Array | None

    @property
    def peak(self) -> float:
        return max(-self.low, self.high)

    @property
    def sign(self) -> str:
        return "non-negative" if self.low >= 0 else "non-positive" if self.high <= 0 else "mixed"


def sampled_magnitudes(tensors: Sequence[Tensor]) -> Array:
    """Without zeros: every scale holds those exactly, and after a ReLU they would drown the rest."""
    share = max(MOST_SAMPLES // len(tensors), 1)
    values = np.abs(np.concatenate([sample_of(tensor, share) for tensor in tensors]))
    return np.asarray(values[np.isfinite(values) & (values > 0)])


def distribution_of(tensors: Sequence[Tensor], magnitudes: Array, axis: int | None) -> Distribution:
    """The tensors are one quantity at several steps, and have equally many channels."""
    statistics = Statistics()
    peaks = None if axis is None else np.zeros(tensors[0].shape[axis])
    for box, values in float_tiles(tensors):
        statistics.add(box, values)
        if axis is not None and peaks is not None:
            others = tuple(other for other in range(values.ndim) if other != axis)
            found = np.abs(values).max(others, where=np.isfinite(values), initial=0)
            peaks[box[axis]] = np.maximum(peaks[box[axis]], found)
    low, high = statistics.min or 0.0, statistics.max or 0.0
    peak = max(-low, high)
    bulk = float(np.percentile(magnitudes, BULK_PERCENT)) if magnitudes.size else peak
    histogram, outliers = np.zeros(_HISTOGRAM_BINS, np.int64), 0
    for _, values in float_tiles(tensors):
        values = values[np.isfinite(values)]
        outliers += int(np.count_nonzero(np.abs(values) > OUTLIER_FACTOR * bulk))
        # Halves, so that the width of a float64 tensor's range cannot overflow.
        bins = ((values / 2 - low / 2) / (high / 2 - low / 2 or 1) * _HISTOGRAM_BINS).astype(np.intp)
        histogram += np.bincount(np.minimum(bins, _HISTOGRAM_BINS - 1), minlength=_HISTOGRAM_BINS)
    return Distribution(
        low, high, statistics.finite, statistics.nan, statistics.inf, bulk, outliers, histogram, axis, peaks
    )
