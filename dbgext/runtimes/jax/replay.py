"""JAX's primitives for `dbgext check`: those of the vocabulary, and the general forms that it lacks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.operators.kernels.windows import Window, convolution
from dbgext.runtimes.jax import reader
from dbgext.tensor.decode import Array

_Shape = tuple[int, ...]


def _spread(values: Array, widths: Any, filler: Any) -> Array:
    """Pad each axis before, after and between its elements. A negative width cuts."""
    for axis, (before, after, between) in enumerate(widths):
        count = values.shape[axis]
        length = max(count + (count - 1) * between, 0) + before + after
        places = before + np.arange(count) * (between + 1)
        is_kept = (places >= 0) & (places < length)
        padded = np.full((length, *np.delete(values.shape, axis)), filler, values.dtype)
        padded[places[is_kept]] = np.moveaxis(values, axis, 0)[is_kept]
        values = np.moveaxis(padded, 0, axis)
    return values


def _dilated(values: Array, padding: Any, dilation: Any, filler: Any) -> Array:
    return _spread(values, [(*pair, step - 1) for pair, step in zip(padding, dilation)], filler)


def _broadcast(given: list[Array], shape: _Shape, take: Any) -> Array:
    axes = take("broadcast_dimensions")
    ordered = given[0].transpose(np.argsort(axes)) if axes else given[0]
    return np.broadcast_to(np.expand_dims(ordered, [n for n in range(len(shape)) if n not in axes]), shape)


def _box(values: Array, starts: list[Array], sizes: Any) -> tuple[slice, ...]:
    """A start is moved so that the box fits."""
    firsts = [int(np.clip(start, 0, whole - size)) for start, whole, size in zip(starts, values.shape, sizes)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes))


def _update_slice(given: list[Array], shape: _Shape, take: Any) -> Array:
    result = given[0].copy()
    result[_box(result, given[2:], given[1].shape)] = given[1]
    return result


def _places(table: _Shape, indices: Array, shape: _Shape, numbers: list[list[int]], sizes: Any) -> Any:
    """Return where each element of a gather's result lies in its table, and whether its slice was inside."""
    window_axes, collapsed, indexed, table_batch, index_batch = numbers
    grid = np.indices(shape, sparse=True)
    batch = [grid[axis] for axis in range(len(shape)) if axis not in window_axes]
    starts = indices[tuple(batch)].astype(np.int64)
    places: list[Any] = [np.zeros(shape, np.int64) for _ in table]
    is_inside = np.ones(shape, bool)
    for column, axis in enumerate(indexed):
        fitted = starts[..., column].clip(0, table[axis] - sizes[axis])
        places[axis] += fitted
        is_inside &= fitted == starts[..., column]
    for axis, source in zip(table_batch, index_batch):
        places[axis] += batch[source]
    kept = [axis for axis in range(len(table)) if axis not in (*collapsed, *table_batch)]
    for axis, source in zip(kept, window_axes):
        places[axis] += grid[source]
    return tuple(places), is_inside


def _gather(given: list[Array], shape: _Shape, take: Any) -> Array:
    names = (
        "offset_dims collapsed_slice_dims start_index_map operand_batching_dims start_indices_batching_dims"
    )
    numbers = [take("dimension_numbers")[name] for name in names.split()]
    places, is_inside = _places(given[0].shape, given[1], shape, numbers, take("slice_sizes"))
    if take("mode") == "CLIP" or is_inside.all():
        return np.asarray(given[0][places])
    if take("mode") != "FILL_OR_DROP":
        raise unknown("an index is out of bounds, where its result is not defined")
    return np.where(is_inside, given[0][places], np.asarray(take("fill_value")).astype(given[0].dtype))


def _scatter(write: Callable[..., None]) -> Callable[..., Array]:
    def kernel(given: list[Array], shape: _Shape, take: Any) -> Array:
        names = """update_window_dims inserted_window_dims scatter_dims_to_operand_dims operand_batching_dims
            scatter_indices_batching_dims"""
        numbers = [take("dimension_numbers")[name] for name in names.split()]
        result, indices, updates = given[0].copy(), given[1], given[2]
        lengths = iter(updates.shape[axis] for axis in numbers[0])
        sizes = [1 if axis in (*numbers[1], *numbers[3]) else next(lengths) for axis in range(len(shape))]
        places, is_inside = _places(shape, indices, updates.shape, numbers, sizes)
        is_inside |= take("mode") == "CLIP"
        write(result, tuple(each[is_inside] for each in places), updates[is_inside])
        return result

    return kernel


def _assign(result: Array, places: tuple[Array, ...], values: Array) -> None:
    result[places] = values
    if not np.array_equal(result[places], values, equal_nan=values.dtype.kind == "f"):
        raise unknown("it writes an element twice, in an order that is not defined")


def _convolution(given: list[Array], shape: _Shape, take: Any) -> Array:
    axes, batches = take("dimension_numbers"), take("batch_group_count")
    x, filters = given[0].transpose(axes["lhs_spec"]), given[1].transpose(axes["rhs_spec"])
    x = _dilated(x, [(0, 0), (0, 0), *take("padding")], [1, 1, *take("lhs_dilation")], 0)
    none = [0] * (x.ndim - 2)
    window = Window(filters.shape[2:], take("window_strides"), take("rhs_dilation"), none, none)
    groups = zip(np.split(x, batches), np.split(filters, batches))
    parts = [convolution(part, own, window, take("feature_group_count")) for part, own in groups]
    return np.concatenate(parts, 1).transpose(np.argsort(axes["out_spec"]))


def _taps(values: Array, shape: _Shape, take: Any, dilation: Any) -> list[Array]:
    """Return a view of the padded values for each position in a window."""
    window = Window(take("window_dimensions"), take("window_strides"), dilation, (), ())
    return [values[box[2:]] for box in window.taps(shape)]


def _reduce_window(combine: Any, filler: float) -> Callable[..., Array]:
    def kernel(given: list[Array], shape: _Shape, take: Any) -> Array:
        padded = _dilated(given[0].astype(np.float64), take("padding"), take("base_dilation"), filler)
        return np.asarray(combine(_taps(padded, shape, take, take("window_dilation")), 0))

    return kernel


def _max_pool_backward(given: list[Array], shape: _Shape, take: Any) -> Array:
    if take("select_prim") != "ge":
        raise unknown()
    gradient, plain = given[0], [1] * len(shape)
    padded = _dilated(given[1], take("padding"), plain, -np.inf)
    chosen, result = np.argmax(_taps(padded, gradient.shape, take, plain), 0), np.zeros(padded.shape)
    for tap, view in enumerate(_taps(result, gradient.shape, take, plain)):
        view += np.where(chosen == tap, gradient, 0)
    return _dilated(result, -np.array(take("padding")), plain, 0)


def _sort(given: list[Array], shape: _Shape, take: Any) -> list[Array]:
    if len(given) > 1 and not take("is_stable"):
        raise unknown("the order of equal keys is not defined")
    order = np.lexsort(given[: take("num_keys")][::-1], take("dimension"))
    return [np.take_along_axis(each, order, take("dimension")) for each in given]


def _plain(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda given, shape, take: np.asarray(function(*given))


_INDEXING = "dimension_numbers mode unique_indices indices_are_sorted"
_SCATTERING = f"{_INDEXING} update_jaxpr update_consts"
_WINDOW = "window_dimensions window_strides padding"
# Each with the parameters that it uses, or that cannot change its result.
_KERNELS: dict[str, tuple[Callable[..., Any], str]] = {
    "broadcast_in_dim": (_broadcast, "shape broadcast_dimensions"),
    "iota": (lambda given, shape, take: np.indices(shape)[take("dimension")], "dtype shape dimension"),
    "pad": (lambda given, shape, take: _spread(given[0], take("padding_config"), given[1]), "padding_config"),
    "dynamic_slice": (lambda given, shape, take: given[0][_box(given[0], given[1:], shape)], "slice_sizes"),
    "dynamic_update_slice": (_update_slice, ""),
    "gather": (_gather, f"{_INDEXING} slice_sizes fill_value"),
    "scatter": (_scatter(_assign), _SCATTERING),
    "scatter-add": (_scatter(np.add.at), _SCATTERING),
    "conv_general_dilated": (
        _convolution,
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "batch_group_count precision",
    ),
    "reduce_window_sum": (_reduce_window(np.sum, 0), f"{_WINDOW} base_dilation window_dilation"),
    "reduce_window_max": (_reduce_window(np.max, -np.inf), f"{_WINDOW} base_dilation window_dilation"),
    "select_and_scatter_add": (_max_pool_backward, f"{_WINDOW} select_prim"),
    "sort": (_sort, "dimension is_stable num_keys"),
    "select_n": (_plain(lambda which, *cases: np.choose(which.astype(np.int64), cases)), ""),
    "clamp": (_plain(lambda low, values, high: np.minimum(np.maximum(values, low), high)), ""),
    "rem": (_plain(np.fmod), ""),
    "one_minus_square": (_plain(lambda values: (1 - values) * (1 + values)), ""),
    "is_finite": (_plain(np.isfinite), ""),
}


def computation(case: Case) -> Computation:
    if case.op not in _KERNELS or case.operator.function:
        vocabulary.require_understood(case, reader.read)
        return vocabulary.computation(case)
    kernel, parameters = _KERNELS[case.op]

    def compute(values: Values) -> list[Array]:
        made = kernel(
            [values[name] for name in case.inputs], case.outputs[0].shape, case.arguments.__getitem__
        )
        return made if isinstance(made, list) else [np.asarray(made)]

    knows = [*case.inputs, *parameters.split(), *reader.PLACEMENT.split()]
    return Computation(compute, case.operator.kind, knows=knows, is_linear_in_each=kernel is _convolution)
