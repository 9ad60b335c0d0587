"""Functions that only move values, choose them by an index, or make them from no tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dbgext.operators.kernels.limits import check_size
from dbgext.tensor.decode import Array

_Shape = tuple[int, ...]


def _tile(input: Array, shape: _Shape) -> Array:
    sizes = (1,) * (len(shape) - input.ndim) + input.shape
    return np.tile(input, [whole // max(size, 1) for whole, size in zip(shape, sizes)])


def _slice(input: Array, starts: Any, stops: Any, axes: Any = None, steps: Any = None) -> Array:
    box = [slice(None)] * input.ndim
    for number, axis in enumerate(range(len(starts)) if axes is None else axes):
        box[axis] = slice(starts[number], stops[number], 1 if steps is None else steps[number])
    return input[tuple(box)]


def _split(input: Array, axis: int, shapes: Sequence[_Shape]) -> list[Array]:
    ends = np.cumsum([shape[axis] if len(shape) == input.ndim else 1 for shape in shapes])
    return list(np.split(input, ends[:-1], axis))


def _concatenate(part: list[Array], axis: int) -> Array:
    """Some runtimes leave out leading axes of one element, and an empty part may have any shape."""
    parts = [each for each in part if each.size] or part
    rank = max(-axis, *(each.ndim for each in parts))
    return np.concatenate([each.reshape((1,) * (rank - each.ndim) + each.shape) for each in parts], axis)


def _pad(input: Array, padding: Any, mode: str, constant: Any = 0) -> Array:
    """A negative width cuts. As an input, `padding` has all the widths before, and then all those after."""
    pairs = padding.reshape(2, -1).T.tolist() if isinstance(padding, np.ndarray) else padding
    input = input.reshape((1,) * (len(pairs) - input.ndim) + input.shape)
    pairs = [[0, 0]] * (input.ndim - len(pairs)) + pairs
    kept = input[tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(input.shape, pairs))]
    widths = np.maximum(pairs, 0)
    check_size(size + sum(pair) for size, pair in zip(kept.shape, widths.tolist()))
    if mode == "constant":
        return np.pad(kept, widths, constant_values=constant)
    return np.asarray(np.pad(kept, widths, {each: each for each in ("reflect", "edge", "wrap")}[mode]))


def _repeat(input: Array, axis: int, count: int) -> Array:
    check_size([input.size, count])
    return input.repeat(count, axis)


def _gather(
    table: Array, indices: Array, axis: int, batched: bool = False, zero_at: int | None = None
) -> Array:
    """If `batched`, each matrix of the table has its own row of indices."""
    table = table.reshape((1,) * (-axis - table.ndim) + table.shape)
    check_size([table.size // max(table.shape[axis], 1), indices.shape[-1] if batched else indices.size])
    if zero_at is not None:
        return np.where((indices == zero_at)[..., None], 0, table[indices])
    if batched:
        return np.take_along_axis(table, indices.reshape(*table.shape[:-2], -1, 1), axis)
    return np.asarray(table.take(indices, axis))


def _elements(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _places(table: Array, indices: list[Array], axes: list[int] | None) -> tuple[Any, ...]:
    """With no `axes`, the last axis of the one index has the places along the table's first axes."""
    if axes is None:
        indices = list(np.moveaxis(indices[0], -1, 0))
        axes = list(range(-table.ndim, len(indices) - table.ndim))
    places: list[Any] = [slice(None)] * table.ndim
    for axis, index in zip(axes, indices):
        for offset, each in enumerate(index.nonzero() if index.dtype == bool else [index]):
            places[axis + offset] = each
    whole = [size for size, each in zip(table.shape, places) if isinstance(each, slice)]
    check_size(
        [*whole, *np.broadcast_shapes(*(each.shape for each in places if not isinstance(each, slice)))]
    )
    return tuple(places)


def _written(table: Array, places: tuple[Any, ...], values: Any, accumulates: bool) -> Array:
    result = table.copy()
    if accumulates:
        np.add.at(result, places, values)
    else:
        result[places] = values
    return result


def _scatter_elements(
    table: Array, indices: Array, axis: int, accumulates: bool, input: Any = None, constant: Any = None
) -> Array:
    values = input[tuple(map(slice, indices.shape))] if constant is None else constant
    return _written(table, _elements(indices, axis), values, accumulates)


def _full(constant: Any, shape: _Shape) -> Array:
    if np.asarray(constant).dtype.kind not in "biuf":
        raise ValueError("its constant is no number")
    return np.full(shape, constant)


KERNELS: dict[str, Callable[..., Any]] = {
    "reshape": lambda input, shape: input.reshape(shape),
    "expand": lambda input, shape: np.broadcast_to(input, shape),
    "tile": _tile,
    "transpose": lambda input, axes: (
        input.transpose(*range(input.ndim - len(axes)), *axes) if axes else input
    ),
    "slice": _slice,
    "split": _split,
    "concatenate": _concatenate,
    "stack": lambda part, axis: np.stack(part, axis),
    "pad": _pad,
    "flip": lambda input, axes: np.flip(input, axes),
    "roll": lambda input, axes, shifts: np.roll(input, shifts, axes or None),
    "triangle": lambda input, upper, diagonal: (np.triu if upper else np.tril)(
        np.atleast_2d(input), diagonal
    ),
    "repeat": _repeat,
    "gather": _gather,
    "gather_elements": lambda table, indices, axis: table[_elements(indices, axis)],
    "index": lambda table, indices, axes=None: table[_places(table, indices, axes)],
    "index_put": lambda table, indices, input, accumulates, axes=None: _written(
        table, _places(table, indices, axes), input, accumulates
    ),
    "scatter_elements": _scatter_elements,
    "nonzero": lambda input: np.argwhere(input),
    "one_hot": lambda input, shape: (input.reshape(*shape[:-1], 1) == np.arange(shape[-1])).astype(np.int64),
    "full": _full,
    "arange": lambda start, step, shape: (
        np.reshape(start, ()) + np.reshape(step, ()) * np.arange(math.prod(shape))
    ),
}
