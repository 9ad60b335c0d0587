"""Taking every measure in one streaming pass."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from dbgext.numerics.metrics import (
    TILE_ELEMENTS,
    Extreme,
    Metrics,
    coarser,
    masked,
    norm,
    shared_tiles,
    working_type,
)
from dbgext.numerics.ulps import max_ulps
from dbgext.support.background import background_jobs
from dbgext.tensor.decode import Array
from dbgext.tensor.memory import FileMemory
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import Box, box_shape, dense_strides

_HALVED_FROM = 16 * TILE_ELEMENTS


def _unit(values: Array, length: float) -> Array:
    return np.asarray(values.astype(np.result_type(values, np.float64)) / length)


def _cosine(ours: Array, theirs: Array, our_norm: float, their_norm: float, error: float) -> float:
    if not (our_norm and their_norm):
        return 0.0
    if error < 0.1 * their_norm:  # the law of cosines keeps digits near 1 that a dot product loses
        gap = our_norm - their_norm
        return 1 - max((error - gap) / our_norm * (error + gap) / their_norm, 0.0) / 2
    if 1e-25 < our_norm * their_norm < 1e35:
        return float(np.vdot(ours, theirs).real) / our_norm / their_norm
    return float(np.vdot(_unit(ours, our_norm), _unit(theirs, their_norm)).real)


def _worse(first: Extreme | None, second: Extreme | None) -> Extreme | None:
    if first is None or second is None:
        return first or second
    return min(first, second, key=lambda extreme: (-extreme.error, extreme.at))


def _merge(total: Metrics, part: Metrics) -> None:
    total.max_abs, total.max_rel = _worse(total.max_abs, part.max_abs), _worse(total.max_rel, part.max_rel)
    total.first_nonfinite = _worse(total.first_nonfinite, part.first_nonfinite)
    total.max_ulps = max(total.max_ulps, part.max_ulps)
    total.differs_at_zero |= part.differs_at_zero
    total.nan_mismatches += part.nan_mismatches
    total.inf_mismatches += part.inf_mismatches
    total.shared_nans += part.shared_nans
    if not part.counted:
        return
    total.counted += part.counted
    total.nonzero += part.nonzero
    total.mean += (part.mean - total.mean) * (part.counted / total.counted)
    total.lowest, total.highest = min(total.lowest, part.lowest), max(total.highest, part.highest)
    total.error_norm = math.hypot(total.error_norm, part.error_norm)
    ours, theirs = (
        math.hypot(total.actual_norm, part.actual_norm),
        math.hypot(total.reference_norm, part.reference_norm),
    )
    if total.error_norm and ours and theirs:
        shares = (m.cosine * (m.actual_norm / ours) * (m.reference_norm / theirs) for m in (total, part))
        total.cosine = max(-1.0, min(1.0, sum(shares)))
    else:
        total.cosine = float(not total.error_norm)
    total.actual_norm, total.reference_norm = ours, theirs


def _largest(values: Array) -> float:
    """The largest magnitude, or NaN if there is one. Two reductions cost less than writing out abs()."""
    return max(float(np.maximum.reduce(values)), -float(np.minimum.reduce(values)))


class _TileReader:
    """Flat tiles. Plain memory goes into one buffer, which stays in the cache."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        is_plain = isinstance(tensor, ViewTensor) and tensor.size > TILE_ELEMENTS and tensor.view.is_verbatim
        self._buffer = np.empty(TILE_ELEMENTS, tensor.dtype.stored) if is_plain else None
        self._strides = dense_strides(tensor.shape)

    def read(self, box: Box) -> Array:
        tensor = self._tensor
        if self._buffer is not None and isinstance(tensor, ViewTensor):
            first = sum(part.start * stride for part, stride in zip(box, self._strides))
            last = sum((part.stop - 1) * stride for part, stride in zip(box, self._strides))
            if last - first + 1 == math.prod(box_shape(box)) <= TILE_ELEMENTS:
                values = self._buffer[: last - first + 1]
                address = tensor.view.address + (tensor.view.offset + first) * values.itemsize
                tensor.memory.read_into(address, values.data.cast("B"))
                return values
        return tensor.read(box).reshape(-1)


class _Pass:
    """Folds tiles into a Metrics. Indices and ULPs are worked out only where they could be a new record."""

    def __init__(self, actual: Tensor, reference: Tensor, mask: float | None) -> None:
        self.total = Metrics(actual.size, mask=mask)
        self._readers = _TileReader(actual), _TileReader(reference)
        self._dtype = coarser(actual.dtype, reference.dtype)
        self._working = working_type(actual.dtype, reference.dtype)
        self._errors: Array = np.empty(0, self._working)
        self._tile: tuple[Box, Array, Array]

    def add_tile(self, box: Box) -> None:
        ours, theirs = (reader.read(box) for reader in self._readers)
        self._tile = box, ours, theirs
        if ours.size > self._errors.size:
            self._errors = np.empty(ours.size, self._working)
        _merge(
            self.total, self._measure(*(side.astype(self._working, copy=False) for side in (ours, theirs)))
        )

    def _extreme(self, error: float, position: int | np.integer[Any]) -> Extreme:
        box, ours, theirs = self._tile
        within = np.unravel_index(position, box_shape(box))
        index = tuple(int(offset) + part.start for offset, part in zip(within, box))
        return Extreme(error, index, ours[position].item(), theirs[position].item())

    def _measure(self, ours: Array, theirs: Array) -> Metrics:
        part = Metrics(ours.size, counted=ours.size)
        is_complex = ours.dtype.kind == "c"
        errors = np.subtract(ours, theirs, out=self._errors[: ours.size])
        errors = np.abs(errors) if is_complex else errors
        worst = _largest(errors)
        if not math.isfinite(worst) or self.total.mask is not None:
            kept = self._set_aside_nonfinite(part, ours, theirs)
            wide = np.result_type(self._working, np.float64)  # a float32 difference can overflow
            ours, theirs = (np.where(kept, side, 0).astype(wide) for side in (ours, theirs))
            errors = np.abs(ours - theirs)
            worst = _largest(errors)
        if not part.counted:
            return part
        real = np.abs(theirs) if is_complex else theirs
        part.lowest, part.highest = float(np.minimum.reduce(real)), float(np.maximum.reduce(real))
        total = float(np.einsum("i->", real))  # several times faster than a pairwise sum
        part.mean = total / part.counted if math.isfinite(total) else float((real / part.counted).sum())
        part.actual_norm = part.reference_norm = norm(theirs)
        if not worst:
            part.nonzero = int(np.count_nonzero(real != 0))
            return part
        if worst > self.total.abs_error:
            part.max_abs = self._extreme(worst, np.abs(errors).argmax())
        part.actual_norm, part.error_norm = norm(ours), norm(errors)
        part.cosine = _cosine(ours, theirs, part.actual_norm, part.reference_norm, part.error_norm)
        if not self._dtype.eps:
            part.max_ulps = int(np.abs(errors).max())
        ratios = np.divide(errors, real, out=errors)
        relative = self._measure_relative(part, ratios, real)
        if self._dtype.eps:
            # A relative error r below 1/2 spans at most 4 r / eps steps, and one more for rounding.
            harmless = 0.0 if is_complex else min((self.total.max_ulps - 1) * self._dtype.eps / 4, 0.5)
            if harmless <= 0:
                part.max_ulps = max_ulps(ours, theirs, self._dtype)
            elif relative >= harmless or part.differs_at_zero:
                places = np.flatnonzero(np.abs(ratios, out=ratios) >= harmless)
                part.max_ulps = max_ulps(ours[places], theirs[places], self._dtype) if len(places) else 0
        return part

    def _measure_relative(self, part: Metrics, ratios: Array, reference: Array) -> float:
        worst, part.nonzero = _largest(ratios), reference.size
        if not math.isfinite(worst):
            nonzero = reference != 0
            part.nonzero = int(np.count_nonzero(nonzero))
            worst = float(np.fmax.reduce(np.abs(ratios, out=ratios)))
            if worst == math.inf:
                part.differs_at_zero = bool((np.isinf(ratios) & ~nonzero).any())
                ratios = ratios * nonzero  # turns those into NaN, which fmax skips
                worst = float(np.fmax.reduce(ratios, initial=0))
        if worst > self.total.rel_error:
            part.max_rel = self._extreme(worst, (np.abs(ratios) == np.fmax.reduce(np.abs(ratios))).argmax())
        return worst

    def _set_aside_nonfinite(self, part: Metrics, ours: Array, theirs: Array) -> Array:
        kept = np.isfinite(ours) & np.isfinite(theirs)
        our_nans, their_nans = np.isnan(ours), np.isnan(theirs)
        nans = our_nans != their_nans
        infs = ~(kept | our_nans | their_nans) & (ours != theirs)
        if self.total.mask is not None:
            unmasked = ~masked(ours, theirs, self.total.mask, self._dtype.eps)
            kept &= unmasked
            infs &= unmasked
        part.counted, part.shared_nans = (
            int(np.count_nonzero(kept)),
            int(np.count_nonzero(our_nans & their_nans)),
        )
        part.nan_mismatches, part.inf_mismatches = int(np.count_nonzero(nans)), int(np.count_nonzero(infs))
        if part.nonfinite_mismatches:
            part.first_nonfinite = self._extreme(math.inf, (nans | infs).argmax())
        return np.asarray(kept)


def _measure_tiles(actual: Tensor, reference: Tensor, mask: float | None, boxes: Iterable[Box]) -> Metrics:
    state = _Pass(actual, reference, mask)
    with np.errstate(all="ignore"):
        for box in boxes:
            state.add_tile(box)
    return state.total


def _measure(actual: Tensor, reference: Tensor, mask: float | None) -> Metrics:
    """Two large files are measured in halves, on two threads."""
    of_tiles = functools.partial(_measure_tiles, actual, reference, mask)
    are_files = all(isinstance(getattr(each, "memory", None), FileMemory) for each in (actual, reference))
    if not are_files or actual.size < _HALVED_FROM:
        return of_tiles(shared_tiles(actual, reference))
    boxes, later = list(shared_tiles(actual, reference)), list[Metrics]()
    with background_jobs() as submit:
        submit(lambda: later.append(of_tiles(boxes[len(boxes) // 2 :])))
        total = of_tiles(boxes[: len(boxes) // 2])
    _merge(total, later[0])
    return total


def measure(actual: Tensor, reference: Tensor, *, see_past_masks: bool = True) -> Metrics:
    """Measure two tensors of one shape.

    An additive attention mask such as -1e9 would set the scale and hide every real value, so a
    reference that looks masked is measured again without those elements.
    """
    metrics = _measure(actual, reference, None)
    if not see_past_masks or metrics.identical or not actual.dtype.kind == reference.dtype.kind == "float":
        return metrics
    mask = metrics.lowest
    if (odd := metrics.first_nonfinite) and min(odd.actual, odd.reference) == -math.inf:
        mask = min(mask, max(odd.actual, odd.reference))  # one side's mask may be -inf
    if mask <= -9e3 and metrics.highest < -mask / 64:
        unmasked = _measure(actual, reference, mask)
        # Otherwise it was only the low end of a wide range, or all the data there is.
        if unmasked.counted and unmasked.lowest > mask / 8:
            return unmasked
    return metrics
