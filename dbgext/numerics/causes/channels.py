"""Channels that are swapped, scaled or shifted: the faults of preprocessing and of quantisation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis, Suspect
from dbgext.numerics.derived import Mapped, Reordered
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box

_MOST_REORDERED = 1024
_MOST_SCALED = 1 << 14
_FEWEST_POINTS = 8  # a line through fewer proves little
_KNOWN_FACTORS = {255.0: "255", 1 / 255: "1/255", 127.5: "127.5", 1 / 127.5: "1/127.5"}


class _Fit(NamedTuple):
    """actual = scale * reference + offset, with one entry for each index of `axis`."""

    axis: int | None
    scale: Array
    offset: Array


def _likely_channel_axes(shape: tuple[int, ...], longest: int) -> list[int]:
    order = dict.fromkeys([1, len(shape) - 1, *range(len(shape))]) if len(shape) > 1 else {}
    return [axis for axis in order if 1 < shape[axis] <= longest]


def _rows(values: Array, axis: int | None) -> Array:
    return (
        values.reshape(1, -1)
        if axis is None
        else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    )


def _numbers(values: Array, digits: int = 5) -> str:
    shown = [f"{value:.{digits}g}" for value in values[:6].tolist()]
    return shown[0] if len(values) == 1 else f"[{', '.join(shown)}{', ...' if len(values) > 6 else ''}]"


def _fit(ours: Array, theirs: Array, axis: int | None, noise: float) -> _Fit | None:
    """Least squares on each row. A plain factor or a plain offset is preferred when it does as well."""
    unit = np.abs(theirs).max() or 1.0
    ours, theirs = ours / unit, theirs / unit
    our_mean, their_mean = ours.mean(1), theirs.mean(1)
    centred = theirs - their_mean[:, None]
    variance, energy = (centred**2).sum(1), (theirs**2).sum(1)
    slope = np.divide(
        (centred * ours).sum(1), variance, out=np.ones(len(ours)), where=variance > 1e-20 * energy
    )
    factor = np.divide((theirs * ours).sum(1), energy, out=np.ones(len(ours)), where=energy > 0)
    fits = [(factor, 0 * factor), (np.ones(len(ours)), our_mean - their_mean)]
    if np.count_nonzero(theirs) >= _FEWEST_POINTS * len(ours) / 2:
        fits.append((slope, our_mean - slope * their_mean))
    residuals = [np.linalg.norm(ours - scale[:, None] * theirs - offset[:, None]) for scale, offset in fits]
    best = next(
        place for place, residual in enumerate(residuals) if not residual > 1.5 * min(residuals) + 1e-12
    )
    scale, offset = fits[best]
    # A constant, or noise around one, fits a line of slope 0 and is no scaled copy.
    followed = np.linalg.norm(scale[:, None] * (centred if offset.any() else theirs))
    allowed = noise * max(np.linalg.norm(ours), np.linalg.norm(theirs))
    return _Fit(axis, scale, offset * unit) if residuals[best] < min(followed / 3, 2 * allowed) else None


def _predicted(reference: Tensor, fit: _Fit) -> Tensor:
    def change(values: Array, box: Box) -> Array:
        part = slice(None) if fit.axis is None else box[fit.axis]
        shape = [-1 if axis == fit.axis else 1 for axis in range(values.ndim)]
        return np.asarray(values * fit.scale[part].reshape(shape) + fit.offset[part].reshape(shape))

    return Mapped(reference, change, DTYPES["float64"])


def _checked_fit(
    suspect: Suspect, reference: Tensor, ours: Array, theirs: Array, axis: int | None
) -> _Fit | None:
    is_integer = not suspect.actual.dtype.eps
    noise = suspect.allowance.level if suspect.tolerance.relative_l2 else 1.0
    if axis is not None and 1e-3 < noise < 1:
        noise /= 5  # so many parameters can absorb other faults into a narrow type's generous allowance
    fit = (
        _fit(ours, theirs, axis, noise) if ours.shape[1] >= (3 if axis is None else _FEWEST_POINTS) else None
    )
    return (
        fit if fit and suspect.is_explained_by(_predicted(reference, fit), slack=float(is_integer)) else None
    )


def _fit_text(fit: _Fit, suspect: Suspect) -> str:
    digits = 3 if suspect.allowance.level > 1e-3 else 5
    factor = "" if (fit.scale == 1).all() else f"{_numbers(fit.scale, digits)} * "
    formula = f"actual = {factor}reference"
    if fit.offset.any():
        formula += f" + {_numbers(fit.offset, digits)}".replace("+ -", "- ")
    if fit.axis is not None:
        return f"{formula}, for each index of axis {fit.axis}"
    known = [name for value, name in _KNOWN_FACTORS.items() if abs(fit.scale[0] / value - 1) < 1e-3]
    return f"{formula} (a factor of {known[0]})" if known else formula


def wrong_scale(suspect: Suspect) -> Diagnosis | None:
    if suspect.is_complex or suspect.actual.dtype.kind == "bool":
        return None
    for axis in (None, *_likely_channel_axes(suspect.actual.shape, _MOST_SCALED)):
        ours, theirs = (_rows(side, axis) for side in suspect.sample(axis))
        if fit := _checked_fit(suspect, suspect.reference, ours, theirs, axis):
            return Diagnosis("scale", (_fit_text(fit, suspect), *suspect.errors.where()))
    return None


def _nearest_rows(ours: Array, theirs: Array) -> Array | None:
    """For each of our rows, the row of theirs that it is, if that gives a true reordering."""
    unit = np.abs(theirs).max() or 1.0
    ours, theirs = ours / unit, theirs / unit
    distances = (theirs**2).sum(1) - 2 * ours @ theirs.T
    order, taken = np.arange(len(ours)), np.zeros(len(ours), bool)
    stays = distances.diagonal() <= distances.min(1)
    taken[stays] = True
    for row in np.flatnonzero(~stays):  # one at a time, since dead channels are all equally near
        order[row] = np.where(taken, np.inf, distances[row]).argmin()
        taken[order[row]] = True
    is_better = np.linalg.norm(ours - theirs[order]) < np.linalg.norm(ours - theirs) / 3
    return order if is_better else None


def _standardised(rows: Array) -> Array:
    centred = rows - rows.mean(1, keepdims=True)
    centred /= np.abs(centred).max() or 1.0
    return np.asarray(centred / np.maximum(np.linalg.norm(centred, axis=1, keepdims=True), 1e-100))


def _order_diagnosis(shape: tuple[int, ...], axis: int, order: Array, *more: str) -> Diagnosis:
    moved = np.flatnonzero(order != np.arange(len(order)))
    if order.tolist() == [2, 1, 0]:
        text = f"indices 0 and 2 of axis {axis} are swapped, as in RGB against BGR"
    elif len(moved) == 2:
        text = f"indices {moved[0]} and {moved[1]} of axis {axis} are swapped"
    elif (np.diff(order) == -1).all():
        text = f"axis {axis} is reversed"
    else:
        text = f"axis {axis} holds the reference's indices in the order {_numbers(order)}"
    is_spatial = len(shape) == 4 and (axis == 2 or (axis == 3 and shape[3] > 4))
    return Diagnosis("layout" if is_spatial else "channel-order", (text, *more))


def _swapped_among_many(suspect: Suspect) -> Diagnosis | None:
    """On an axis too long to search whole, only the indices that hold errors can have moved."""
    shape = suspect.actual.shape
    for axis in _likely_channel_axes(shape, _MOST_SCALED):
        wrong = suspect.errors.indices(axis)
        if shape[axis] > _MOST_REORDERED and 2 <= len(wrong) <= _MOST_REORDERED:
            ours, theirs = (_rows(side, axis)[wrong] for side in suspect.sample(axis))
            if ours.shape[1] >= 2 and (among := _nearest_rows(ours, theirs)) is not None:
                order = np.arange(shape[axis])
                order[wrong] = wrong[among]
                if suspect.is_explained_by(Reordered(suspect.reference, axis, order)):
                    return _order_diagnosis(shape, axis, order)
    return None


def wrong_channel_order(suspect: Suspect) -> Diagnosis | None:
    if suspect.is_complex:
        return None
    shape = suspect.actual.shape
    for axis in _likely_channel_axes(shape, _MOST_REORDERED):
        ours, theirs = (_rows(side, axis) for side in suspect.sample(axis))
        if ours.shape[1] < 2:
            continue
        order = _nearest_rows(ours, theirs)
        if order is not None and suspect.is_explained_by(Reordered(suspect.reference, axis, order)):
            return _order_diagnosis(shape, axis, order)
        # Swapping before normalising leaves each channel with another one's mean and deviation.
        if (
            len(ours) <= 4
            and (order := _nearest_rows(_standardised(ours), _standardised(theirs))) is not None
        ):
            moved = Reordered(suspect.reference, axis, order)
            is_needed = not _checked_fit(suspect, suspect.reference, ours, theirs, axis)
            if is_needed and (fit := _checked_fit(suspect, moved, ours, theirs[order], axis)):
                return _order_diagnosis(shape, axis, order, f"after that, {_fit_text(fit, suspect)}")
    return _swapped_among_many(suspect)
