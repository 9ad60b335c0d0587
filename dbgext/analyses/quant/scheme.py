"""Scheme: how real values map to integer codes."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.view import Box

CODE_RANGES = {
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "int32": (-(2**31), 2**31 - 1),
}


def is_wide(code_type: str) -> bool:
    """Types of this width hold sums of products, and nobody expects those to fill the range."""
    return CODE_RANGES[code_type][1] > 255


@dataclass(frozen=True, eq=False)
class Scheme:
    """value = (code - zero_point) * scale."""

    code_type: str
    scales: Array  # one, or one for each index of `axis`
    zero_point: int = 0
    axis: int | None = None

    @classmethod
    def per_tensor(cls, code_type: str, scale: float, zero_point: int = 0) -> Scheme:
        return cls(code_type, np.array([scale], float), zero_point)

    @property
    def limits(self) -> tuple[int, int]:
        return CODE_RANGES[self.code_type]

    @property
    def typical_scale(self) -> float:
        return float(np.median(self.scales))

    @property
    def span(self) -> tuple[float, float]:
        """The lowest and highest values that have a code, in the widest channel."""
        low, high = ((code - self.zero_point) * float(self.scales.max()) for code in self.limits)
        return low, high

    def scales_in(self, box: Box) -> Array:
        if self.axis is None:
            return np.asarray(self.scales[0])
        shape = [-1 if axis == self.axis else 1 for axis in range(len(box))]
        return self.scales[box[self.axis]].reshape(shape)

    def unclipped_codes(self, values: Array, box: Box) -> Array:
        return np.asarray(np.rint(values / self.scales_in(box)) + self.zero_point)

    def dequantised(self, codes: Array, box: Box) -> Array:
        return np.asarray((codes - self.zero_point) * self.scales_in(box))

    def round_trip(self, values: Array, box: Box) -> Array:
        return self.dequantised(np.clip(self.unclipped_codes(values, box), *self.limits), box)
