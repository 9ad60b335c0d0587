"""Sums, extremes and orders along axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.tensor.decode import Array


def _axes(axes: Any) -> tuple[int, ...]:
    return tuple(np.reshape(axes, -1).tolist())


def _reduction(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda input, axes: function(input, _axes(axes))


def _extreme(function: Callable[..., Any], place_of: Callable[..., Any]) -> Callable[..., Any]:
    """With a second output it also tells the first place of each extreme."""
    return lambda input, axes, shapes: (
        [function(input, _axes(axes))] + [place_of(input, *axes) for _ in shapes[1:2]]
    )


def _logsumexp(x: Array, axes: tuple[int, ...]) -> Any:
    x = x.astype(np.float64, copy=False)  # a difference of integers may wrap
    top = np.nan_to_num(x.max(axes, keepdims=True), posinf=0, neginf=0)
    return np.log(np.exp(x - top).sum(axes, keepdims=True)) + top


def _norm(input: Array, axes: Any, order: float) -> Any:
    sizes = np.abs(input)
    if order in (np.inf, -np.inf):
        return (np.max if order > 0 else np.min)(sizes, _axes(axes))
    return (sizes**order).sum(_axes(axes)) ** (1 / order) if order else (sizes != 0).sum(_axes(axes))


def _argsort(input: Array, axis: int, descending: bool) -> Array:
    """Equal values keep their order, though a runtime may give any."""
    if not descending:
        return input.argsort(axis, "stable")
    return np.asarray(input.shape[axis] - 1 - np.flip(np.flip(input, axis).argsort(axis, "stable"), axis))


def _sort(input: Array, axis: int, descending: bool, k: int | None = None) -> list[Array]:
    order = np.moveaxis(np.moveaxis(_argsort(input, axis, descending), axis, 0)[:k], 0, axis)
    return [np.take_along_axis(input, order, axis), order]


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _reduction(getattr(np, name)) for name in ("sum", "mean", "prod", "any", "all")},
    "max": _extreme(np.max, np.argmax),
    "min": _extreme(np.min, np.argmin),
    "logsumexp": _reduction(_logsumexp),
    "variance": lambda input, axes, correction: input.var(_axes(axes), ddof=correction),
    "norm": _norm,
    "cumsum": lambda input, axis: input.cumsum(axis),
    "argmax": lambda input, axis: input.argmax(axis),
    "argmin": lambda input, axis: input.argmin(axis),
    "argsort": _argsort,
    "sort": _sort,
    "topk": _sort,
}
