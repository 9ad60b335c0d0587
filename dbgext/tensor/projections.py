"""A few numbers that tell whether two weights are alike, or one is the other transposed.

A tensor counts as a matrix W with its first axis as rows. For fixed pseudo-random signs f and g, the first
half of the numbers are f'Wg and the second half g'Wf. A difference D moves each by about the norm of D, and
transposing W swaps the halves. The signs are part of the run format, so they must never change.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.view import Box

COUNT = 8  # in each half


def _signs(start: int, stop: int) -> Array:
    """One row for each index: f, then g. The bits come from SplitMix64's finaliser."""
    mixed = (np.arange(start, stop, dtype=np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    bits = np.unpackbits((mixed >> np.uint64(48)).astype(">u2").view(np.uint8)).reshape(-1, 2 * COUNT)
    return np.asarray(bits.astype(np.float32) * 2 - 1)


_cached_signs = functools.lru_cache(maxsize=16)(_signs)


class Projections:
    """Takes a tensor's tiles in row-major order."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape or (1,)
        self._sums = np.zeros(2 * COUNT)
        self._squares = 0.0

    def add(self, box: Box, values: Array) -> None:
        box = box or (slice(0, 1),)
        with np.errstate(all="ignore"):
            rows = values.real.reshape(box[0].stop - box[0].start, -1).astype(np.float64)
            if not math.isfinite(squares := float(np.vdot(rows, rows))):
                rows = np.where(np.abs(rows) < 1e150, rows, 0)
                squares = float(np.vdot(rows, rows))
            first = sum(
                part.start * math.prod(self._shape[axis + 1 :]) for axis, part in enumerate(box) if axis
            )
            by_row = np.roll(rows @ _cached_signs(first, first + rows.shape[1]), COUNT, axis=1)
            self._sums += (by_row * _cached_signs(box[0].start, box[0].stop)).sum(axis=0)
        self._squares += squares

    @property
    def norm(self) -> float:
        return math.sqrt(self._squares)

    @property
    def values(self) -> tuple[float, ...]:
        return tuple(float(f"{each:.8g}") for each in self._sums)
