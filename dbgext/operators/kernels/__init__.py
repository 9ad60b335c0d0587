"""Computes an operator in float64 from its function, normalised arguments and roles alone."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dbgext.operators.functions import COMPARISONS, FUNCTIONS, LAYOUT_ARGUMENTS, UNREAD_ROLES, Described
from dbgext.operators.kernels import moves, pointwise, products, reductions, rows, windows
from dbgext.operators.kernels.limits import check_size
from dbgext.operators.reading import NOT_FINITE, as_float32, is_float
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array

Shape = tuple[int, ...]
# A kernel's parameters are named after its roles and arguments. It may also take `shape` or `shapes`.
_KERNELS: dict[str, Callable[..., Any]] = {
    name: kernel
    for module in (pointwise, products, rows, reductions, windows, moves)
    for name, kernel in module.KERNELS.items()
}
_LISTS = {"part": FUNCTIONS.keys(), "indices": ("index", "index_put")}  # roles that several inputs may have
_IMAGES = ("input", "residual")


@functools.cache
def _parameters(kernel: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(kernel).parameters)


def _number(value: Any, is_float32: bool) -> Any:
    """An argument as the runtime's kernel took it."""
    if isinstance(value, list):
        return [_number(each, is_float32) for each in value]
    if isinstance(value, float):
        return as_float32(value) if is_float32 else value
    return float(value) if value in NOT_FINITE else value


def _given(operator: Described, values: Sequence[Array | None]) -> dict[str, Any]:
    """The arguments, and the inputs by their roles in the layout that the kernels take."""
    types = {each.dtype for each in operator.inputs}
    is_float32 = "float64" not in types and any(map(is_float, types))
    given = {name: _number(value, is_float32) for name, value in operator.normalized.items()}
    for each, array in zip(operator.inputs, values):
        role = each.role or ""
        if role in UNREAD_ROLES:
            continue
        if array is None:
            raise ValueError(f"its {role} has no values")
        array = np.asarray(array)
        array = array.astype(np.float64, copy=False) if array.dtype.kind not in "biu" else array
        if role in given.get("transposed", ()) and array.ndim > 1:
            array = array.swapaxes(-1, -2)
        if role in _IMAGES and given.get("channels_last"):
            array = windows.channels_first(array)
        given[role] = [*given.get(role, ()), array] if operator.function in _LISTS.get(role, ()) else array
    return given


def _applied(function: str, given: dict[str, Any], shapes: Sequence[Shape]) -> list[Array | None]:
    """Takes from `given` what the function's kernel has parameters for, and then what follows it."""
    kernel = _KERNELS[function]
    offered = {**given, "shape": shapes[0], "shapes": shapes}
    wanted = {name: offered[name] for name in _parameters(kernel) if name in offered}
    for name in wanted:
        given.pop(name, None)
    result = kernel(**wanted)
    first, *others = result if isinstance(result, list) else [result]
    if "residual" in given:
        first = pointwise.KERNELS["add"](first, given.pop("residual"))
    if "activation" in given:
        given["input"] = first
        (first,) = _applied(given.pop("activation"), given, shapes)
        first = first * given.pop("gated") if "gated" in given else first
    return [first, *others]


def compute(
    operator: Described, values: Sequence[Array | None], shapes: Sequence[Shape]
) -> list[Array | None]:
    """As `evaluate`, but the values may be slices of the inputs, and it may raise any exception."""
    given, function = _given(operator, values), operator.function or ""
    if function in COMPARISONS and "constant" in given and given["input"].dtype.kind == "f":
        dtype = next(each.dtype for each in operator.inputs if each.role == "input")
        given["constant"] = pointwise.rounded_to(given["constant"], dtype)
    if function == "glu":
        function, given["input"], given["gated"] = "copy", *pointwise.gate_and_gated(given)
    is_last = given.get("channels_last")
    results = _applied(function, given, [(s[0], s[-1], *s[1:-1]) for s in shapes[:1]] if is_last else shapes)
    if unknown := given.keys() - LAYOUT_ARGUMENTS:
        raise ValueError(f"it takes no '{min(unknown)}'")
    if is_last and results[0] is not None:
        results[0] = windows.channels_last(results[0])
    return results


def _fitted(result: Any, shape: Shape) -> Array:
    """Runtimes differ in which axes of one element they keep."""
    array = np.asarray(result)
    if [size for size in array.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"it gives the shape {list(array.shape)}, but the run has {list(shape)}")
    return array.reshape(shape)


def evaluate(
    operator: Described, values: Sequence[Array | None], shapes: Sequence[Sequence[int]]
) -> list[Array | None]:
    """Computes an operator's outputs, by slot. Floats are float64, and a by-product may be None.

    `values` follow the operator's inputs, and are not read where the role is `shape` or `constant`. `shapes`
    are those of its recorded outputs. A result may share memory with a value. Raises DbgextError if the
    function is unknown, or if the arguments, values and shapes do not fit each other.
    """
    if operator.function not in FUNCTIONS:
        raise DbgextError(f"there is no kernel for {operator.function or operator.op}")
    try:
        sizes = [tuple(each) for each in shapes]
        check_size([sum(map(math.prod, sizes))])
        if len(values) != len(operator.inputs) or min(min(each, default=0) for each in sizes) < 0:
            raise ValueError("its inputs or outputs are not as recorded")
        with np.errstate(all="ignore"):
            results = compute(operator, values, sizes)
        fitting = sizes if len(results) == len(sizes) else sizes[:1]  # else some slots were not recorded
        results[: len(fitting)] = [
            None if each is None else _fitted(each, shape) for each, shape in zip(results, fitting)
        ]
    except Exception as error:  # the arguments come from a file, and NumPy raises what it likes
        raise DbgextError(f"{operator.function} cannot be computed: {error!s:.160}") from error
    return results + [None] * (len(sizes) - len(results))
