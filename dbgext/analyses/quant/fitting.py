"""Recovering a scale and zero point from codes and the float values that they stand for."""

from __future__ import annotations

import math

import numpy as np

from dbgext.analyses.quant.sampling import sample_of, sample_positions
from dbgext.analyses.quant.scheme import CODE_RANGES, Scheme, is_wide
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor

_SEARCHED = 8192  # points that the search for a scale looks at
_FEWEST_PER_CHANNEL = 8
_ROUNDING = 0.12  # the mean square, in codes, that rounding alone stays below


def _line(values: Array, codes: Array) -> tuple[float, float] | None:
    """The scale and zero point of the least-squares line, if it rises."""
    if values.size < 2 or not np.ptp(codes) or not np.ptp(values):
        return None
    centred = values - values.mean()
    slope = float((centred * codes).sum() / np.square(centred).sum())
    return (1 / slope, float(codes.mean() - slope * values.mean())) if 0 < slope < math.inf else None


def _search(values: Array, codes: Array, code_type: str, start: tuple[float, float]) -> tuple[float, Scheme]:
    """A line is biased by clipping and by coarse steps, so find the quantiser that repeats the codes."""
    low, high = CODE_RANGES[code_type]

    def best_near(scale: float, zero_point: int, reach: float) -> tuple[float, float, int]:
        scales = scale * reach ** np.linspace(-1, 1, 9)
        wanted = np.clip(np.rint(values / scales[:, None]) + zero_point, low, high)
        misses = np.square(wanted - codes).mean(1)
        ties = np.flatnonzero(misses == misses.min())
        return float(misses.min()), float(scales[ties[len(ties) // 2]]), zero_point

    miss, scale, zero_point = math.inf, start[0], min(max(round(start[1]), low), high)
    for reach in (3, 1.3, 1.07, 1.02, 1.005, 1.001):
        nearby = [each for each in (zero_point, zero_point - 1, zero_point + 1) if low <= each <= high]
        miss, scale, zero_point = min((best_near(scale, each, reach) for each in nearby), key=lambda b: b[0])
    return miss, Scheme.per_tensor(code_type, scale, zero_point)


def _per_tensor(values: Array, codes: Array, is_inside: Array, code_type: str) -> Scheme | None:
    lines = list(filter(None, (_line(values[is_inside], codes[is_inside]), _line(values, codes))))
    if not lines:
        return None
    if is_wide(code_type):
        scale, offset = lines[0]
        noise = float(np.std((codes - values / scale)[is_inside])) if is_inside.any() else math.inf
        return Scheme.per_tensor(code_type, scale, round(offset) if abs(offset) > noise else 0)
    # The extremes may be all that has a code of its own.
    chosen = np.append(sample_positions(values.size, _SEARCHED), (values.argmin(), values.argmax()))
    found = (_search(values[chosen], codes[chosen], code_type, line) for line in lines)
    return min(found, key=lambda each: each[0])[1]


def _channel_slopes(values: Array, steps: Array, channel: Array, channels: int) -> tuple[float, Array]:
    """The mean square that is left, and each channel's codes for one unit of value."""
    slopes = np.bincount(channel, values * steps, channels) / np.bincount(channel, values**2, channels)
    is_known = np.isfinite(slopes) & (slopes > 0)
    if is_known.mean() < 0.5:
        return math.inf, slopes
    slopes = np.where(is_known, slopes, np.median(slopes[is_known]))
    return float(np.square(steps - values * slopes[channel]).mean()), slopes


def _per_channel(
    values: Array, codes: Array, positions: Array, shape: tuple[int, ...], whole: Scheme
) -> Scheme | None:
    """Only where that explains nearly everything, since so many free scales could also hide a fault."""
    miss = float(np.square(codes - whole.zero_point - values / whole.typical_scale).mean())
    bar = miss / 4 if is_wide(whole.code_type) else min(miss / 4, _ROUNDING)
    found = None
    for axis in sorted({0, 1, len(shape) - 1}) if len(shape) > 1 and miss > _ROUNDING else ():
        if 1 < shape[axis] <= values.size / _FEWEST_PER_CHANNEL:
            channel = positions // math.prod(shape[axis + 1 :]) % shape[axis]
            for zero_point in {0, whole.zero_point}:
                left, slopes = _channel_slopes(values, codes - zero_point, channel, shape[axis])
                if left < bar:
                    bar, found = left, Scheme(whole.code_type, 1 / slopes, zero_point, axis)
    return found


def fit_scheme(floats: Tensor, quantised: Tensor) -> Scheme | None:
    """None if the codes do not rise with the values."""
    values, codes, code_type = sample_of(floats), sample_of(quantised), quantised.dtype.name
    keep = np.isfinite(values)
    values, codes, positions = values[keep], codes[keep], sample_positions(floats.size)[keep]
    if not values.size:
        return None
    low, high = CODE_RANGES[code_type]
    inside = (codes > low) & (codes < high)
    whole = _per_tensor(values, codes, inside, code_type)
    if whole is None or not inside.any():
        return whole
    return _per_channel(values[inside], codes[inside], positions[inside], floats.shape, whole) or whole


def grid_scheme(simulated: Tensor) -> Scheme | None:
    """The scheme of floats that were quantised and dequantised again, read from their even steps."""
    values = sample_of(simulated)
    levels = np.unique(values[np.isfinite(values)])
    if not 3 <= len(levels) <= min(256, values.size / 4):
        return None
    codes = np.rint(levels / np.diff(levels).min())
    scale = float((levels * codes).sum() / np.square(codes).sum())
    if not (np.abs(levels / scale - codes).max() < 0.01 and max(codes[-1], 0) - min(codes[0], 0) <= 255):
        return None
    # The type is not recorded. Data that stops just at 127 was signed, even if none of it is negative.
    if codes[0] >= -128 and codes[-1] <= 127 and (codes[0] < 0 or codes[-1] == 127):
        return Scheme.per_tensor("int8", scale)
    return Scheme.per_tensor("uint8", scale, max(-int(codes[0]), 0))
