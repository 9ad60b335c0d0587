"""The usual ways to choose a scale, and what a scale does to the data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dbgext.analyses.quant.distribution import Distribution
from dbgext.analyses.quant.sampling import float_tiles
from dbgext.analyses.quant.scheme import CODE_RANGES, Scheme, is_wide
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor

PERCENTILE = 99.99
_KL_BINS = 2048
_KL_CANDIDATES = 64


@dataclass
class Outcome:
    """The float data after a round trip through a scheme."""

    scheme: Scheme
    clipped: float  # the share of values that lie beyond the last code
    codes_used: int | None  # not counted for wide types
    error: float  # relative L2
    clipping_error: float  # the part of it that the clipped values make

    @property
    def sqnr(self) -> float:
        """In dB."""
        return -20 * math.log10(self.error) if self.error else math.inf


def outcome_of(scheme: Scheme, tensors: Sequence[Tensor], data: Distribution) -> Outcome:
    low, high = scheme.limits
    is_used = None if is_wide(scheme.code_type) else np.zeros(high - low + 1, bool)
    unit = data.peak or 1.0  # keeps the squares in range
    signal = noise = clipping_noise = 0.0
    clipped = 0
    for box, values in float_tiles(tensors):
        wanted = scheme.unclipped_codes(values, box)
        codes = np.clip(wanted, low, high)
        errors = scheme.dequantised(codes, box) - values
        if data.nan or data.inf:
            keep = np.isfinite(values)
            values, wanted, codes, errors = values[keep], wanted[keep], codes[keep], errors[keep]
        squares, is_clipped = np.square(errors / unit), wanted != codes
        signal += float(np.square(values / unit).sum())
        noise += float(squares.sum())
        clipping_noise += float(squares.sum(where=is_clipped))
        clipped += int(np.count_nonzero(is_clipped))
        if is_used is not None:
            is_used[(codes - low).astype(np.intp)] = True
    error, clipping_error = (math.sqrt(each / signal) if signal else 0.0 for each in (noise, clipping_noise))
    codes_used = None if is_used is None else int(is_used.sum())
    return Outcome(scheme, clipped / max(data.finite, 1), codes_used, error, clipping_error)


def scheme_up_to(threshold: float, data: Distribution, code_type: str) -> Scheme:
    """Signed codes are symmetric. Unsigned ones get a zero point if the data has negative values."""
    lowest, highest = CODE_RANGES[code_type]
    if lowest < 0:
        return Scheme.per_tensor(code_type, threshold / highest)
    below, above = min(max(-data.low, 0), threshold), min(max(data.high, 0), threshold)
    scale = below / highest + above / highest
    return Scheme.per_tensor(code_type, scale, round(below / scale))


def _divergence(counts: Array, kept: int, levels: int) -> float:
    """Of the first bins merged into levels, from the same bins with all the rest clipped into the last."""
    original = counts[:kept].copy()
    original[-1] += counts[kept:].sum()
    is_filled, level = original > 0, np.arange(kept) * levels // kept
    share = np.bincount(level, counts[:kept]) / np.maximum(np.bincount(level, is_filled), 1)
    # A level that only clipped values fall in would make the divergence infinite.
    merged = np.maximum(share[level][is_filled], 1e-4)
    original = original[is_filled] / original.sum()
    return float((original * np.log(original * merged.sum() / merged)).sum())


def _kl_threshold(magnitudes: Array, peak: float, levels: int) -> float:
    counts = np.histogram(magnitudes / peak, _KL_BINS, (0, 1))[0].astype(float)
    # Below the median a few filled bins match themselves perfectly, while most of the data is clipped.
    fewest = min(max(levels, int(np.median(magnitudes / peak) * _KL_BINS * 1.5)), _KL_BINS)
    candidates = np.geomspace(_KL_BINS, fewest, _KL_CANDIDATES).round().astype(int).tolist()
    best: int = min(candidates, key=lambda kept: _divergence(counts, kept, levels))
    return peak * (best / _KL_BINS)


def calibrations(data: Distribution, magnitudes: Array, code_type: str) -> dict[str, Scheme]:
    """There are none for a tensor of zeros, which any scale holds."""
    lowest, highest = CODE_RANGES[code_type]
    if not data.peak / highest:
        return {}
    magnitudes = magnitudes if magnitudes.size else np.array([data.peak])
    # One zero point serves all channels, so with negative values it lies in the middle.
    middle = (highest + 1) // 2 if lowest == 0 and data.low < 0 else 0
    schemes = {"max": scheme_up_to(data.peak, data, code_type)}
    if data.channel_peaks is not None:
        peaks = np.where(data.channel_peaks / highest > 0, data.channel_peaks, data.peak)
        schemes["per-channel"] = Scheme(code_type, peaks / (highest - middle), middle, data.axis)
    schemes["percentile"] = scheme_up_to(float(np.percentile(magnitudes, PERCENTILE)), data, code_type)
    schemes["kl"] = scheme_up_to(_kl_threshold(magnitudes, data.peak, highest - middle + 1), data, code_type)
    return schemes
