"""Softmax, normalisation and rotary embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dbgext.tensor.decode import Array


def softmax(x: Array, axis: int = -1, sinks: Array | None = None) -> Array:
    """`sinks` are further logits that take their share and are then dropped, one for each of axis -3."""
    top = x.max(axis, keepdims=True)
    powers = np.exp(x - top)
    sunk = 0 if sinks is None else np.exp(sinks.reshape(-1, 1, 1) - top)
    return np.asarray(powers / (powers.sum(axis, keepdims=True) + sunk))


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else x * scale
    return x if shift is None else x + shift


def per_channel(values: Array | None, rank: int) -> Array | None:
    """Shaped to broadcast along axis 1."""
    return None if values is None else values.reshape(-1, *[1] * (rank - 2))


def standardized(x: Array, axes: Sequence[int], eps: float, centred: bool = True) -> Array:
    """Without `centred` it is an RMS norm."""
    x = x - x.mean(tuple(axes), keepdims=True) if centred else x
    return np.asarray(x / np.sqrt((x * x).mean(tuple(axes), keepdims=True) + eps))


def layer_norm(
    x: Array, first_axis: int, eps: float, scale: Array | None, shift: Array | None, centred: bool = True
) -> Array:
    normal = standardized(x, range(first_axis % x.ndim, x.ndim), eps, centred)
    tail = x.shape[first_axis:]
    scale, shift = (
        each.reshape(tail) if each is not None and each.shape == (np.prod(tail),) else each
        for each in (scale, shift)
    )
    return affine(normal, scale, shift)


def group_norm(x: Array, groups: int, eps: float, scale: Array | None, shift: Array | None) -> Array:
    normal = standardized(x.reshape(len(x), groups, -1), [2], eps).reshape(x.shape)
    return affine(normal, per_channel(scale, x.ndim), per_channel(shift, x.ndim))


def batch_norm(
    x: Array, mean: Array | None, variance: Array | None, eps: float, scale: Array | None, shift: Array | None
) -> Array:
    """With no `mean` and `variance` it takes the batch's own."""
    if mean is None or variance is None:
        normal = standardized(x, [0, *range(2, x.ndim)], eps)
    else:
        shape = (-1, *[1] * (x.ndim - 2))
        normal = (x - mean.reshape(shape)) / np.sqrt(variance.reshape(shape) + eps)
    return affine(normal, per_channel(scale, x.ndim), per_channel(shift, x.ndim))


def local_response_norm(x: Array, size: int, alpha: float, beta: float, bias: float) -> Array:
    """Across channels."""
    squares = np.pad(x * x, [(0, 0), ((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    means = np.lib.stride_tricks.sliding_window_view(squares, size, 1).mean(-1)
    return np.asarray(x / (bias + alpha * means) ** beta)


def rotated(x: Array, cos: Array, sin: Array, is_interleaved: bool) -> Array:
    """Turns pairs along the last axis: neighbours, or one from each half. Any further values stay."""
    half = cos.shape[-1]
    first = slice(0, 2 * half, 2) if is_interleaved else slice(0, half)
    second = slice(1, 2 * half, 2) if is_interleaved else slice(half, 2 * half)
    result = x.copy()
    result[..., first] = x[..., first] * cos - x[..., second] * sin
    result[..., second] = x[..., first] * sin + x[..., second] * cos
    return result
