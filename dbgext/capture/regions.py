"""Ranges of memory: which elements a view takes in one, and whether its contents have changed."""

from __future__ import annotations

import bisect
import math
import zlib
from typing import TYPE_CHECKING

from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

CHECKED_WHOLE_UP_TO = 256 << 10  # bytes
_SAMPLES, _SAMPLE_BYTES = 128, 256


def fingerprint(memory: Memory, low: int, high: int) -> int | None:
    """A checksum of a range, or of samples from all over a large one. None if it cannot be read."""
    if memory.watched_version:
        return memory.watched_version(low, high)
    try:
        if high - low <= CHECKED_WHOLE_UP_TO:
            return zlib.crc32(memory.read(low, high - low))
        import numpy as np

        starts = np.linspace(0, high - low - _SAMPLE_BYTES, _SAMPLES).astype(np.uint64) + np.uint64(low)
        samples = memoryview(bytearray(_SAMPLES * _SAMPLE_BYTES))
        memory.gather(starts, _SAMPLE_BYTES, samples)
        return zlib.crc32(samples)
    except DbgextError:
        return None


def is_solid(view: TensorView) -> bool:
    """Whether it takes every byte of its range. A blocked or packed tensor counts as doing so."""
    if view.is_dense or any(view.blocking) or view.dtype.group > 1:
        return True
    expected = 1
    for stride, size in sorted(zip(map(abs, view.strides), view.shape)):
        if size > 1 and stride:
            if stride != expected:
                return False
            expected *= size
    return True


def showing_ranges(low: int, high: int, ranges: list[tuple[int, int]]) -> list[int]:
    """The places of those ranges that take some byte from `low` to `high` which none before them takes."""
    bounds, found = [low, high], []  # where each stretch that is still free starts and ends
    for place, (start, end) in enumerate(ranges):
        first, last = bisect.bisect_right(bounds, start), bisect.bisect_left(bounds, end)
        if first % 2 or first < last:
            found.append(place)
            first, last = bisect.bisect_left(bounds, start), bisect.bisect_right(bounds, end)
            bounds[first:last] = [start] * (first % 2) + [end] * (last % 2)
    return found


class Marks:
    """One flag for each `unit` bytes of a range, all false at first."""

    def __init__(self, low: int, high: int, unit: int) -> None:
        import numpy as np

        self._low, self._high, self.unit = low, high, unit
        self.flags = np.zeros(-((low - high) // unit), bool)  # pages that are never touched cost nothing

    def finer(self, view: TensorView) -> Marks:
        """The same, with a unit that divides the size of the view's elements."""
        if view.dtype.size % self.unit == 0:
            return self
        marks = Marks(self._low, self._high, math.gcd(self.unit, view.dtype.size))
        marks.flags = self.flags.repeat(self.unit // marks.unit)
        return marks

    def of(self, view: TensorView) -> Array:
        """The flags of a view within the range: its shape, and a last axis for the parts of an element."""
        import numpy as np

        view = view.affordable() or view
        if any(view.blocking) or view.dtype.group > 1 or view.is_vast:
            low, high = view.byte_range()
            return self.flags[(low - self._low) // self.unit : -((self._low - high) // self.unit), None]
        parts = view.dtype.size // self.unit
        start = (view.address - self._low) // self.unit + view.offset * parts
        strides = (*(stride * parts for stride in view.strides), 1)
        return np.ndarray((*view.shape, parts), bool, self.flags, start, strides)
