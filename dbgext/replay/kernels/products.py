"""Matrix products and attention."""

from __future__ import annotations

import numpy as np

from dbgext.replay.kernels.rows import softmax
from dbgext.tensor.decode import Array

_INT16 = np.iinfo(np.int16)


def matmul(a: Array, b: Array) -> Array:
    """Products of 8-bit integers are exact in float64, which unlike int64 has a fast kernel."""
    a, b = (each.astype(np.result_type(each, np.float64), copy=False) for each in (a, b))
    if b.ndim == 2 and a.ndim > 2:
        return np.asarray(a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return np.asarray(a @ b)


def saturation_error(a: Array, b: Array) -> Array:
    """What `a @ b` gains when each pair of neighbouring products is clipped to 16 bits, as by vpmaddubsw.

    That instruction takes unsigned activations, so kernels add 128 to signed ones.
    """
    left, right = a.astype(np.int32) + (128 if a.dtype == np.int8 else 0), b.astype(np.int32)
    error = np.zeros(matmul(a[..., :0], b[..., :0, :]).shape)
    for start in range(0, a.shape[-1] - 1, 2):
        pairs = left[..., start : start + 2] @ right[..., start : start + 2, :]
        error += pairs.clip(_INT16.min, _INT16.max) - pairs
    return error


def offset_matmul(a: Array, a_zero: Array | int, b: Array, b_zero: Array | int, saturates: bool) -> Array:
    """The product of two quantised matrices, in units of the product of their scales."""
    exact = matmul(a.astype(np.float64) - a_zero, b.astype(np.float64) - b_zero)
    return exact + saturation_error(a, b) if saturates else exact


def attention(
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    mask: Array | None = None,
    softcap: float = 0.0,
    sinks: Array | None = None,
) -> Array:
    """On [..., heads, tokens, width]. Query heads may share a key head. For `sinks` see softmax."""
    key, value = (np.repeat(each, query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    scores = query @ key.swapaxes(-1, -2) * scale
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    weights = softmax(scores if mask is None else scores + mask, -1, sinks)
    return np.asarray(weights @ value)
