"""Every measure of the difference between two tensors, in one streaming pass."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dbgext.compare.ulps import max_ulps
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Box, Tensor, ViewTensor, box_shape

_TILE_ELEMENTS = 1 << 18
_CHUNK_ELEMENTS = 1 << 16  # a chunk and its temporaries stay in the CPU's cache
_FLOAT16_MAX = 65504.0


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
    def spread(self) -> float:
        """The reference's standard deviation, or a floor where float32 sums cannot resolve it."""
        rms = self.reference_norm / math.sqrt(self.counted or 1)
        share = 1 - (self.mean / rms) ** 2 if rms else 0.0
        return rms * math.sqrt(share) if share > 1e-3 else max(self.highest - self.lowest, 0.0) / 6


def coarser(first: DType, second: DType) -> DType:
    return first if first.eps >= second.eps else second


def _working_type(first: DType, second: DType) -> np.dtype[Any]:
    """A type that holds the values of both exactly."""
    if any(dtype.name in ("int64", "uint64") for dtype in (first, second)):
        return np.result_type(first.stored, second.stored, np.longdouble)
    return np.result_type(first.stored, second.stored, np.float32)


def paired_tiles(actual: Tensor, reference: Tensor) -> Iterator[tuple[Box, Array, Array]]:
    """Both tensors a box at a time, cut the way that suits the one that is harder to read."""
    strided = isinstance(reference, ViewTensor) and not reference.view.is_dense
    leader = reference if strided else actual
    for box in leader.tiles(_TILE_ELEMENTS * leader.dtype.stored_size):
        yield box, actual.read(box), reference.read(box)


def _masked(ours: Array, theirs: Array, mask: float, eps: float) -> Array:
    """Where both sides hold the mask. Each type has its own "most negative number", and all mean the same."""
    agreed = (theirs <= 0.98 * mask) & (np.abs(ours - theirs) <= max(4 * eps, 1e-3) * -mask)
    if mask <= -1e9 or mask == -_FLOAT16_MAX:
        agreed |= (theirs == mask) & (ours <= -_FLOAT16_MAX)
    return np.asarray(agreed)


def comparable_tiles(
    actual: Tensor, reference: Tensor, metrics: Metrics
) -> Iterator[tuple[Box, Array, Array]]:
    """Tiles in one type, with zeros in place of whatever `metrics` left out."""
    working = _working_type(actual.dtype, reference.dtype)
    for box, ours, theirs in paired_tiles(actual, reference):
        ours, theirs = np.atleast_1d(ours.astype(working, copy=False), theirs.astype(working, copy=False))
        if metrics.counted < metrics.size:
            kept = np.isfinite(ours) & np.isfinite(theirs)
            if metrics.mask is not None:
                kept &= ~_masked(ours, theirs, metrics.mask, coarser(actual.dtype, reference.dtype).eps)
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


def _unit(values: Array, length: float) -> Array:
    return np.asarray(values.astype(np.result_type(values, np.float64)) / length)


class _Pass:
    """Folds chunks into a Metrics."""

    def __init__(self, actual: Tensor, reference: Tensor, mask: float | None) -> None:
        self.metrics = Metrics(actual.size, mask=mask)
        self._dtype = coarser(actual.dtype, reference.dtype)
        self._working = _working_type(actual.dtype, reference.dtype)
        self._chunk: tuple[Box, int, Array, Array]

    def add_tile(self, box: Box, ours: Array, theirs: Array) -> None:
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        for start in range(0, ours.size, _CHUNK_ELEMENTS):
            part = slice(start, start + _CHUNK_ELEMENTS)
            self._chunk = box, start, ours[part], theirs[part]
            self._add(*(side[part].astype(self._working, copy=False) for side in (ours, theirs)))

    def _extreme(self, error: float, position: int | np.integer[Any]) -> Extreme:
        box, start, ours, theirs = self._chunk
        within = np.unravel_index(start + position, box_shape(box))
        index = tuple(int(offset) + part.start for offset, part in zip(within, box))
        return Extreme(error, index, ours[position].item(), theirs[position].item())

    def _add(self, ours: Array, theirs: Array) -> None:
        metrics, counted = self.metrics, ours.size
        errors = np.abs(ours - theirs)
        worst = float(errors.max())
        if not math.isfinite(worst) or metrics.mask is not None:
            kept = self._set_aside_nonfinite(ours, theirs)
            counted = int(np.count_nonzero(kept))
            wide = np.result_type(self._working, np.float64)  # a float32 difference can overflow
            ours, theirs = (np.where(kept, side, 0).astype(wide) for side in (ours, theirs))
            errors = np.abs(ours - theirs)
            worst = float(errors.max())
        if not counted:
            return
        magnitudes = np.abs(theirs)
        self._add_range(magnitudes if theirs.dtype.kind == "c" else theirs, counted)
        if worst > metrics.abs_error:
            metrics.max_abs = self._extreme(worst, errors.argmax())
        if worst:
            self._add_relative(errors, magnitudes)
            steps = max_ulps(ours, theirs, self._dtype) if self._dtype.eps else int(errors.max())
            metrics.max_ulps = max(metrics.max_ulps, steps)
        self._add_norms(ours, theirs, norm(errors) if worst else 0.0)

    def _set_aside_nonfinite(self, ours: Array, theirs: Array) -> Array:
        metrics = self.metrics
        kept = np.isfinite(ours) & np.isfinite(theirs)
        our_nans, their_nans = np.isnan(ours), np.isnan(theirs)
        nans = our_nans != their_nans
        infs = ~(kept | our_nans | their_nans) & (ours != theirs)
        if metrics.mask is not None:
            masked = _masked(ours, theirs, metrics.mask, self._dtype.eps)
            kept &= ~masked
            infs &= ~masked
        metrics.shared_nans += int(np.count_nonzero(our_nans & their_nans))
        metrics.nan_mismatches += int(np.count_nonzero(nans))
        metrics.inf_mismatches += int(np.count_nonzero(infs))
        if (mismatched := nans | infs).any():
            found = self._extreme(math.inf, mismatched.argmax())
            if metrics.first_nonfinite is None or found.at < metrics.first_nonfinite.at:
                metrics.first_nonfinite = found
        return np.asarray(kept)

    def _add_range(self, values: Array, counted: int) -> None:
        metrics = self.metrics
        metrics.lowest = min(metrics.lowest, float(values.min()))
        metrics.highest = max(metrics.highest, float(values.max()))
        metrics.nonzero += int(np.count_nonzero(values != 0))
        metrics.counted += counted
        total = float(np.einsum("i->", values))  # several times faster than a pairwise sum
        mean = total / counted if math.isfinite(total) else float((values / counted).sum())
        metrics.mean += (mean - metrics.mean) * (counted / metrics.counted)

    def _add_relative(self, errors: Array, magnitudes: Array) -> None:
        ratios = errors / magnitudes
        worst = float(np.fmax.reduce(ratios))
        if worst == math.inf:
            at_zero = magnitudes == 0
            self.metrics.differs_at_zero |= bool(errors[at_zero].any())
            ratios[at_zero] = 0
            worst = float(ratios.max())
        if worst > self.metrics.rel_error:
            self.metrics.max_rel = self._extreme(worst, (ratios == np.fmax.reduce(ratios)).argmax())

    def _add_norms(self, ours: Array, theirs: Array, error: float) -> None:
        metrics = self.metrics
        their_norm = norm(theirs)
        our_norm = norm(ours) if error else their_norm
        if not (our_norm and their_norm):
            cosine = 0.0
        elif error < 0.1 * their_norm:  # the law of cosines keeps digits near 1 that a dot product loses
            gap = our_norm - their_norm
            cosine = 1 - max((error - gap) / our_norm * (error + gap) / their_norm, 0.0) / 2
        else:
            cosine = float(np.vdot(_unit(ours, our_norm), _unit(theirs, their_norm)).real)
        our_total = math.hypot(metrics.actual_norm, our_norm)
        their_total = math.hypot(metrics.reference_norm, their_norm)
        metrics.error_norm = math.hypot(metrics.error_norm, error)
        if not metrics.error_norm:
            metrics.cosine = 1.0
        elif our_total and their_total:
            earlier = metrics.actual_norm / our_total * (metrics.reference_norm / their_total)
            share = our_norm / our_total * (their_norm / their_total)
            metrics.cosine = max(-1.0, min(1.0, metrics.cosine * earlier + cosine * share))
        else:
            metrics.cosine = 0.0
        metrics.actual_norm, metrics.reference_norm = our_total, their_total


def _measure(actual: Tensor, reference: Tensor, mask: float | None) -> Metrics:
    state = _Pass(actual, reference, mask)
    with np.errstate(all="ignore"):
        for tile in paired_tiles(actual, reference):
            state.add_tile(*tile)
    return state.metrics


def measure(actual: Tensor, reference: Tensor, *, see_past_masks: bool = True) -> Metrics:
    """Measure two tensors of one shape.

    An additive attention mask such as -1e9 would set the scale and hide every real value, so a
    reference that looks masked is measured again without those elements.
    """
    metrics = _measure(actual, reference, None)
    looks_masked = metrics.lowest <= -9e3 and abs(metrics.highest) < -metrics.lowest / 64
    is_real = actual.dtype.kind == reference.dtype.kind == "float"
    if see_past_masks and is_real and looks_masked and not metrics.identical:
        unmasked = _measure(actual, reference, metrics.lowest)
        if unmasked.lowest > metrics.lowest / 8:  # otherwise it was only the low end of a wide range
            return unmasked
    return metrics
