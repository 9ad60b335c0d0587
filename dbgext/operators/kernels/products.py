"""Matrix products and attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.operators.kernels.limits import check_size
from dbgext.operators.kernels.pointwise import broadcast
from dbgext.operators.kernels.rows import masked, softmax
from dbgext.tensor.decode import Array

_INT16 = np.iinfo(np.int16)


def matmul(a: Array, b: Array) -> Array:
    """Products of 8-bit integers are exact in float64, which unlike int64 has a fast kernel."""
    a, b = (each.astype(np.result_type(each, np.float64), copy=False) for each in (a, b))
    check_size([*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *b.shape[1:][-1:]])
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


def _grouped(shared: Array, like: Array) -> Array:
    """Repeats each matrix for the neighbours that share it, as query heads share a key head."""
    for axis in range(-min(shared.ndim, like.ndim), -2):
        if 1 < shared.shape[axis] < like.shape[axis]:
            check_size([shared.size, like.shape[axis] // shared.shape[axis]])
            shared = shared.repeat(like.shape[axis] // shared.shape[axis], axis)
    return shared


def _by_expert(input: Array, weight: Array, chosen: Array) -> Array:
    """Each row takes the matrix that is chosen for it. A row for which none is, is NaN."""
    if (chosen < 0).any():
        raise ValueError("it chooses a negative expert")
    check_size([chosen.size, max(weight.shape[-2:])])
    rows = np.broadcast_to(input, (*chosen.shape, input.shape[-1]))
    result = np.full((*chosen.shape, weight.shape[-1]), np.nan)
    for expert, matrix in enumerate(weight.reshape(-1, *weight.shape[-2:])):
        result[chosen == expert] = rows[chosen == expert] @ matrix
    return result


def _matmul(
    input: Array,
    weight: Array,
    shape: tuple[int, ...],
    scale: float,
    bias: Array | None = None,
    bias_scale: float = 1,
    indices: Array | None = None,
    offsets: Array | None = None,
    flattens: bool = False,
) -> Array:
    if offsets is not None:
        indices = np.searchsorted(offsets, np.arange(len(input)), "right")
    if indices is not None:
        return _by_expert(input, weight, indices.reshape(shape[:-1])) * scale
    if flattens:
        input = input.reshape(*shape[:-1], len(weight))
    product = matmul(input, _grouped(weight, input))
    if input.dtype.kind != "f" and weight.dtype.kind != "f":  # float64 cannot hold every sum
        product = input.astype(np.int64) @ weight
    product = product if scale == 1 else product * scale
    return product if bias is None else np.asarray(np.add(*broadcast(product, bias * bias_scale)))


def _einsum(part: list[Array], equation: str, shape: tuple[int, ...]) -> Array:
    if len(part) > 2:
        check_size(each.size for each in part)  # which bounds the work
    return np.asarray(np.einsum(equation, *part, out=np.empty(shape, np.result_type(*part))))


def split_heads(values: Array, count: int) -> Array:
    """From [batch, tokens, hidden] to [batch, heads, tokens, width]."""
    return values if values.ndim == 4 else values.reshape(*values.shape[:2], count, -1).swapaxes(1, 2)


def attention(
    query: Array,
    key: Array,
    value: Array,
    scale: float,
    mask: Array | None = None,
    causal: bool = False,
    sinks: Array | None = None,
    softcap: float = 0,
    max_bias: float = 0,
    heads: list[int] | None = None,
    heads_last: bool = False,
) -> Array:
    """On [..., heads, tokens, width]. Query heads may share a key head. For `sinks` see softmax."""
    if heads:
        query, key, value = map(split_heads, (query, key, value), (*heads, heads[1]))
    if mask is not None and mask.dtype == bool:
        mask = np.where(mask, 0, -np.inf)
    places = np.arange(key.shape[-2])
    if mask is not None and mask.shape[-1] == len(places):  # most of a cache is unused, and may hold anything
        places = np.flatnonzero(~np.isneginf(mask).reshape(-1, len(places)).all(0))
        key, value, mask = key[..., places, :], value[..., places, :], mask[..., places]
    scores = matmul(query, _grouped(key, query).swapaxes(-1, -2)) * scale
    scores = masked(softcap * np.tanh(scores / softcap) if softcap else scores, mask, max_bias)
    if causal:
        scores = np.where(places <= np.arange(scores.shape[-2])[:, None], scores, -np.inf)
    sees_nothing = np.isneginf(scores).all(-1, keepdims=True)
    result = matmul(np.where(sees_nothing, 0, softmax(scores, -1, sinks)), _grouped(value, query))
    if heads:
        return result.swapaxes(1, 2).reshape(len(result), result.shape[2], -1)
    return result.swapaxes(-2, -3) if heads_last and result.ndim > 2 else result


KERNELS: dict[str, Callable[..., Any]] = {"matmul": _matmul, "einsum": _einsum, "attention": attention}
