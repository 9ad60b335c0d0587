"""The measures of the difference between two tensors, and the elements that they cover."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import Box

TILE_ELEMENTS = 1 << 17  # two tiles and their difference stay in the CPU's cache
FLOAT16_MAX = 65504.0


class Extreme(NamedTuple):
    """The largest error of one kind, where it is, and the two values there."""

    error: float
    at: tuple[int, ...]
    actual: Any
    reference: Any


@dataclass
class Metrics:
    """Errors and norms cover the elements that are finite on both sides and are not an attention mask."""

    size: int
    max_abs: Extreme | None = None  # None when nothing differs
    max_rel: Extreme | None = None  # over nonzero reference values
    max_ulps: int = 0  # in the coarser of the two types
    cosine: float = 1.0
    nan_mismatches: int = 0
    inf_mismatches: int = 0
    first_nonfinite: Extreme | None = None  # the first of those mismatches
    shared_nans: int = 0
    differs_at_zero: bool = False  # so no relative tolerance alone would pass
    error_norm: float = 0.0
    actual_norm: float = 0.0
    reference_norm: float = 0.0
    counted: int = 0
    nonzero: int = 0  # this and the next three describe the reference
    mean: float = 0.0
    lowest: float = math.inf
    highest: float = -math.inf
    differing: int = 0  # in an estimate from sketches, how many of their sums differ
    mask: float | None = None  # the huge negative value that was left out

    @property
    def abs_error(self) -> float:
        return self.max_abs.error if self.max_abs else 0.0

    @property
    def rel_error(self) -> float:
        return self.max_rel.error if self.max_rel else 0.0

    @property
    def nonfinite_mismatches(self) -> int:
        return self.nan_mismatches + self.inf_mismatches

    @property
    def identical(self) -> bool:
        return not (self.max_abs or self.nonfinite_mismatches)

    @property
    def relative_l2(self) -> float:
        if not self.error_norm:
            return 0.0
        return self.error_norm / self.reference_norm if self.reference_norm else math.inf

    @property
    def rms_error(self) -> float:
        return self.error_norm / math.sqrt(self.counted or 1)

    @property
    def scale(self) -> float:
        """The size of a typical reference value. Zeros are left out, or sparse data would look tiny."""
        return self.reference_norm / math.sqrt(self.nonzero or 1)

    @property
    def loud_scale(self) -> float:
        """Trained models have a few loud channels and tokens, and all elements in them are noisier."""
        return min(max(self.scale, self.highest / 4, -self.lowest / 4), 8 * self.scale)

    @property
    def spread(self) -> float:
        """The reference's standard deviation, or a floor where float32 sums cannot resolve it."""
        rms = self.reference_norm / math.sqrt(self.counted or 1)
        share = 1 - (self.mean / rms) ** 2 if rms else 0.0
        return rms * math.sqrt(share) if share > 1e-3 else max(self.highest - self.lowest, 0.0) / 6


def coarser(first: DType, second: DType) -> DType:
    return first if first.eps >= second.eps else second


def working_type(first: DType, second: DType) -> np.dtype[Any]:
    """A type that holds the values of both exactly."""
    if any(dtype.name in ("int64", "uint64") for dtype in (first, second)):
        return np.result_type(first.stored, second.stored, np.longdouble)
    return np.result_type(first.stored, second.stored, np.float32)


def shared_tiles(actual: Tensor, reference: Tensor) -> Iterator[Box]:
    """Boxes cut the way that suits the side that is harder to read."""
    if actual.size > TILE_ELEMENTS:
        # Once glibc has freed a block this large, it keeps smaller ones. Otherwise each tile's
        # temporaries go back to the kernel and fault in again, which doubles the time.
        np.empty(16 << 20, np.uint8)
    strided = isinstance(reference, ViewTensor) and not reference.view.is_dense
    leader = reference if strided else actual
    return leader.tiles(TILE_ELEMENTS * leader.dtype.stored_size)


def paired_tiles(actual: Tensor, reference: Tensor) -> Iterator[tuple[Box, Array, Array]]:
    for box in shared_tiles(actual, reference):
        yield box, actual.read(box), reference.read(box)


def masked(ours: Array, theirs: Array, mask: float, eps: float) -> Array:
    """Where both sides hold the mask. Each type has its own "most negative number", and all mean the same."""
    agreed = (theirs <= 0.98 * mask) & (np.abs(ours - theirs) <= max(4 * eps, 1e-3) * -mask)
    if mask <= -1e9 or -FLOAT16_MAX <= mask <= -0.98 * FLOAT16_MAX:
        agreed |= (theirs <= 0.98 * mask) & (ours <= -0.98 * FLOAT16_MAX)
    return np.asarray(agreed)


def comparable_tiles(
    actual: Tensor, reference: Tensor, metrics: Metrics
) -> Iterator[tuple[Box, Array, Array]]:
    """Tiles in one type, with zeros in place of whatever `metrics` left out."""
    working = working_type(actual.dtype, reference.dtype)
    for box, ours, theirs in paired_tiles(actual, reference):
        ours, theirs = np.atleast_1d(ours.astype(working, copy=False), theirs.astype(working, copy=False))
        if metrics.counted < metrics.size:
            kept = np.isfinite(ours) & np.isfinite(theirs)
            if metrics.mask is not None:
                kept &= ~masked(ours, theirs, metrics.mask, coarser(actual.dtype, reference.dtype).eps)
            ours, theirs = np.where(kept, ours, 0), np.where(kept, theirs, 0)
        yield box, ours, theirs


def norm(values: Array) -> float:
    """The L2 norm of a flat array, also where its squares overflow or vanish."""
    squares = float(np.vdot(values, values).real)
    if 1e-25 < squares < 1e35:
        return math.sqrt(squares)
    magnitudes = np.abs(values).astype(np.float64)
    peak = float(magnitudes.max(initial=0))
    if peak in (0, math.inf):
        return peak
    magnitudes /= peak
    return peak * math.sqrt(np.dot(magnitudes, magnitudes))
