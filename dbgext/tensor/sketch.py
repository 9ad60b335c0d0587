"""A sketch: 32 signed sums of a tensor's values. It is part of the run format, so it must never change.

It is linear, and two tensors' sketches lie about as far apart as the tensors do. In row-major order, each
group of eight values is added to one sum, each value with a weight near 1 or -1. A tensor of at most 32
values is its own sketch. The shims' sketch.h computes the same.
"""

from __future__ import annotations

import base64
import functools
import math

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.view import SKETCH_SIZE

HUGE = 2.0**60  # a value this large is an outlier, as NaN is: it would hide all others
_GROUP = 8


def _scrambled(numbers: Array) -> Array:
    """Return MurmurHash3's finaliser of each number's successor times the golden ratio."""
    bits = (numbers + 1).astype(np.uint32) * np.uint32(0x9E3779B1)
    bits = (bits ^ bits >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ bits >> np.uint32(16))


def _weight_table() -> Array:
    """Return 256 rows of eight weights. With bare signs, half of all swaps of neighbours would not show."""
    rows, lanes = np.arange(256)[:, None], np.arange(_GROUP)
    sizes = 192 + (_scrambled(_GROUP * np.minimum(rows, 255 - rows) + lanes) & 127)
    return np.asarray((1 - 2 * (rows >> lanes & 1)) * sizes / 256)


_WEIGHTS = _weight_table()


def _groups(first: int, count: int) -> tuple[Array, Array]:
    """Return the weights of some groups, and the sum that each goes to."""
    bits = _scrambled(np.arange(first, first + count))
    return _WEIGHTS.take(bits & 255, axis=0), (bits >> 8 & SKETCH_SIZE - 1).astype(np.intp)


_first_groups = functools.lru_cache(maxsize=16)(functools.partial(_groups, 0))


def stored_type(dtype: DType) -> str:
    """Return the NumPy type in which a run holds the sketch of a tensor of this type."""
    return "<f4" if dtype.stored in ("<f2", "<f4", "<c8") else "<f8"


def decoded(text: str, shape: tuple[int, ...], dtype: DType) -> Array:
    """Return the numbers in a record's `sketch`, in float64. Raises ValueError if it is malformed."""
    numbers = np.frombuffer(base64.b64decode(text), stored_type(dtype))
    count = math.prod(shape) * (2 if dtype.kind == "complex" else 1)
    if len(numbers) != min(count, SKETCH_SIZE):
        raise ValueError("a sketch has the wrong length")
    with np.errstate(all="ignore"):
        return numbers.astype(np.float64)


class Sketch:
    """Takes a tensor's tiles in row-major order. A complex value counts as two."""

    def __init__(self) -> None:
        self._sums = np.zeros(SKETCH_SIZE)
        self._first_values = np.zeros(0)
        self._count = 0
        self._squares = 0.0
        self._places = 0
        self.zeros = 0

    def add(self, values: Array) -> None:
        flat = values.reshape(-1)
        flat = flat.view(flat.real.dtype) if flat.dtype.kind == "c" else flat
        first, before = divmod(self._count, _GROUP)
        padded = np.zeros(before + flat.size + -(before + flat.size) % _GROUP)
        wide = padded[before : before + flat.size]
        with np.errstate(all="ignore"):
            wide[:] = flat
            if self._count + flat.size <= SKETCH_SIZE:
                self._first_values = np.concatenate([self._first_values, wide])
            self.zeros += flat.size - int(np.count_nonzero(wide != 0))
            if not (squares := float(wide @ wide)) < HUGE**2:
                self._leave_out_outliers(wide)
                squares = float(wide @ wide)
        groups = padded.reshape(-1, _GROUP)
        weights, sums = _groups(first, len(groups)) if first else _first_groups(len(groups))
        self._sums += np.bincount(sums, np.einsum("ij,ij->i", groups, weights), SKETCH_SIZE)
        self._squares += squares
        self._count += flat.size

    def _leave_out_outliers(self, values: Array) -> None:
        if len(at := np.flatnonzero(~(np.abs(values) < HUGE))):
            codes = 3 * (at + self._count) + (values[at] > 0) + 2 * (values[at] < 0)
            self._places += int(_scrambled(codes).sum(dtype=np.uint64))
            values[at] = 0

    @property
    def norm(self) -> float:
        return math.sqrt(self._squares)

    @property
    def outliers(self) -> str | None:
        """A hash of the places and signs of the values that were left out, if there are any."""
        return f"{self._places % (1 << 64):x}" if self._places else None

    @property
    def numbers(self) -> Array:
        return self._first_values if self._count <= SKETCH_SIZE else self._sums

    def encoded(self, dtype: DType) -> str:
        return base64.b64encode(self.numbers.astype(stored_type(dtype)).tobytes()).decode()
