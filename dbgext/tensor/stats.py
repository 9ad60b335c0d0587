"""Statistics gathered a tile at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box


def first_index(mask: Array, box: Box) -> tuple[int, ...]:
    """The tensor index of a tile's first true element."""
    within = np.unravel_index(int(mask.argmax()), mask.shape)
    return tuple(int(index) + part.start for index, part in zip(within, box))


@dataclass
class Statistics:
    """`min`, `max` and `mean` cover the finite values; of complex values, their magnitudes."""

    min: float | None = None
    max: float | None = None
    finite: int = 0
    nan: int = 0
    inf: int = 0
    negative_inf: int = 0
    first_nan: tuple[int, ...] | None = None
    first_inf: tuple[int, ...] | None = None
    _mean: float = 0.0

    @property
    def mean(self) -> float | None:
        return self._mean if self.finite else None

    def repeated(self, times: int) -> Statistics:
        """Those of the same tensor, broadcast to so many times its size."""
        counts = {name: getattr(self, name) * times for name in ("finite", "nan", "inf", "negative_inf")}
        return replace(self, **counts)

    def add(self, box: Box, values: Array) -> None:
        with np.errstate(all="ignore"):
            if values.dtype.kind == "c":
                values = np.where(np.isnan(values), np.nan, np.abs(values.astype(np.complex128)))
            elif values.dtype.kind == "b":
                values = values.view(np.uint8)
            elif values.dtype.char == "e":
                values = values.astype(np.float32)  # NumPy's float16 arithmetic is many times slower
            low, high = np.minimum.reduce(values, None).item(), np.maximum.reduce(values, None).item()
            if not (math.isfinite(low) and math.isfinite(high)):
                values = self._count_nonfinite(box, values)
                if values.size == 0:
                    return
                low, high = values.min().item(), values.max().item()
            mean = float(np.add.reduce(values, None, np.float64)) / values.size
            if not math.isfinite(mean):  # the sum of huge float64 values overflowed
                mean = float(np.add.reduce(values / values.size, None))
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)
        self.finite += values.size
        share = values.size / self.finite
        self._mean = self._mean * (1 - share) + mean * share

    def _count_nonfinite(self, box: Box, values: Array) -> Array:
        nans, infs = np.isnan(values), np.isinf(values)
        if count := int(np.count_nonzero(nans)):
            self.nan += count
            index = first_index(nans, box)
            self.first_nan = min(index, self.first_nan or index)
        if count := int(np.count_nonzero(infs)):
            self.inf += count
            self.negative_inf += int(np.count_nonzero(values == -np.inf))
            index = first_index(infs, box)
            self.first_inf = min(index, self.first_inf or index)
        return np.asarray(values[~(nans | infs)])


def statistics_of(tensor: Tensor) -> Statistics:
    statistics = Statistics()
    for box in tensor.tiles():
        statistics.add(box, tensor.read(box))
    return statistics
