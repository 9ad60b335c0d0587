"""Softmax, normalisation and rotary embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dbgext.operators.kernels.pointwise import broadcast
from dbgext.tensor.decode import Array


def softmax(x: Array, axis: int = -1, sinks: Array | None = None) -> Array:
    """`sinks` are further logits that take their share and are then dropped, one for each of axis -3."""
    top = x.max(axis, keepdims=True, initial=-np.inf)
    powers = np.exp(x - top)
    sunk = 0 if sinks is None else np.exp(sinks.reshape(-1, 1, 1) - top)
    return np.asarray(powers / (powers.sum(axis, keepdims=True) + sunk))


def log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def affine(x: Array, scale: Array | None, shift: Array | None) -> Array:
    x = x if scale is None else np.multiply(*broadcast(x, scale))
    return x if shift is None else np.asarray(np.add(*broadcast(x, shift)))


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


def masked(scores: Array, mask: Array | None, max_bias: float = 0) -> Array:
    """A mask may have spare rows. With `max_bias`, ALiBi's slope for each head scales it."""
    if mask is None:
        return scores
    if mask.ndim > 1:
        mask = mask[..., : scores.shape[-2] if scores.ndim > 1 else 1, :]
    if max_bias:
        heads = np.arange(scores.shape[-3] if scores.ndim > 2 else 1)
        whole = 1 << int(math.log2(len(heads)))
        exponents = np.where(heads < whole, heads + 1, heads - whole + 0.5)
        mask = np.multiply(*broadcast(mask, (2 ** (-max_bias / whole * exponents))[:, None, None]))
    return np.asarray(np.add(*broadcast(scores, mask)))


def _softmax(function: Callable[..., Array]) -> Callable[..., Array]:
    def kernel(
        input: Array,
        axis: int,
        scale: float,
        mask: Array | None = None,
        sinks: Array | None = None,
        max_bias: float = 0,
        to_last: bool = False,
    ) -> Array:
        scores = masked(input * scale, mask, max_bias)
        if to_last:  # it spans every axis from `axis` on
            return function(scores.reshape(*scores.shape[:axis], -1), -1).reshape(scores.shape)
        return function(scores, axis) if sinks is None else function(scores, axis, sinks)

    return kernel


def _row_norm(is_centred: bool) -> Callable[..., Any]:
    def kernel(
        input: Array,
        eps: float,
        axes: list[int],
        weight: Array | None = None,
        bias: Array | None = None,
        residual: Array | None = None,
        input_bias: Array | None = None,
    ) -> list[Array | None]:
        total = affine(affine(input, None, residual), None, input_bias)
        normal = layer_norm(total, min(axes), eps, weight, bias, is_centred)
        return [normal] if residual is None else [normal, None, None, total]

    return kernel


def _batch_norm(
    input: Array,
    eps: float,
    training: bool,
    weight: Array | None = None,
    bias: Array | None = None,
    mean: Any = None,
    variance: Any = None,
    momentum: float = 0,  # it moves only the running statistics, which are by-products
) -> Array:
    if not training and not len(mean) == len(variance) == input.shape[1]:
        raise ValueError("its statistics do not fit its channels")
    return batch_norm(input, None if training else mean, variance, eps, weight, bias)


def _cross_entropy(
    input: Array, indices: Array, axis: int, ignored: int, reduction: str, smoothing: float
) -> Any:
    logs, counts = log_softmax(input, axis), indices != ignored
    if list(indices.shape) != np.delete(input.shape, axis).tolist():
        raise ValueError("its targets do not fit its input")
    losses = -np.take_along_axis(logs, np.expand_dims(indices * counts, axis), axis).squeeze(axis)
    losses = np.where(
        counts, (1 - smoothing) * losses - smoothing * logs.mean(axis) if smoothing else losses, 0
    )
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / counts.sum()}[reduction]


def _rope(
    input: Array,
    positions: Array,
    convention: str,
    width: int,
    base: float,
    scale: float = 1,
    amplitude: float = 1,
    table: Array | None = None,
    yarn: Sequence[float] | None = None,
    reversed: bool = False,
) -> Array:
    """On [..., tokens, heads, width]. `yarn` is the mix, the trained length, and the fast and slow turns."""
    pairs = np.arange(min(width, input.shape[-1]) // 2)
    frequencies = base ** (-2 * pairs / width) / (1 if table is None else table.reshape(-1)[: len(pairs)])
    stretch: Any = scale
    if yarn:  # it leaves the fast pairs as they are
        mix, length, *turns = yarn
        low, high = (width * math.log(length / (each * math.tau)) / (2 * math.log(base)) for each in turns)
        low, high = max(0, math.floor(low)), min(width - 1, math.ceil(high))
        kept = (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1)) * mix
        amplitude, stretch = amplitude * (1 + 0.1 * math.log(1 / scale)), scale * (1 - kept) + kept
    input = input.reshape((1,) * (3 - input.ndim) + input.shape)
    angles = positions.reshape(input.shape[-3], 1, 1) * frequencies * stretch * (-1 if reversed else 1)
    is_interleaved = {"interleaved": True, "halves": False}[convention]
    return rotated(input, amplitude * np.cos(angles), amplitude * np.sin(angles), is_interleaved)


KERNELS: dict[str, Callable[..., Any]] = {
    "softmax": _softmax(softmax),
    "log_softmax": _softmax(log_softmax),
    "layer_norm": _row_norm(is_centred=True),
    "rms_norm": _row_norm(is_centred=False),
    "group_norm": lambda input, groups, eps, weight=None, bias=None: group_norm(
        input, groups, eps, weight, bias
    ),
    "batch_norm": _batch_norm,
    "cross_entropy": _cross_entropy,
    "rope": _rope,
}
