"""Computes an operator in float64 from its function, normalised arguments and roles alone."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dbgext.operators.functions import COMPARISONS, FUNCTIONS, LAYOUT_ARGUMENTS, UNREAD_ROLES, Described
from dbgext.operators.kernels import moves, pointwise, products, reductions, rows, windows
from dbgext.operators.kernels.limits import check_size
from dbgext.operators.reading import NOT_FINITE, as_float32, is_float, last_axes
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


def _laid_out(given: dict[str, Any]) -> None:
    """Brings the operands to the layout that the kernels take."""
    if "weight_shape" in given and "weight" in given:
        given["weight"] = given["weight"].reshape(given["weight_shape"])
    if "weight_axes" in given and "weight" in given:
        given["weight"] = given["weight"].transpose(given["weight_axes"])
    for role in given.get("rows_first", ()):
        given[role] = np.moveaxis(given[role], 0, -2)
    for role in given.keys() & given.get("transposed", ()):
        given[role] = given[role].swapaxes(-1, -2) if given[role].ndim > 1 else given[role]
    if given.get("channels_last"):
        given.update(
            {role: windows.channels_first(given[role]) for role in ("input", "residual") if role in given}
        )
    if count := given.get("trailing_axes"):
        role = min(("input", "other"), key=lambda each: given[each].ndim)
        given[role] = np.expand_dims(given[role], tuple(last_axes(count)))


def _applied(function: str, given: dict[str, Any], shapes: Sequence[Shape]) -> list[Any]:
    """Takes from `given` what the function's kernel has parameters for, and then what is fused behind it."""
    kernel = _KERNELS[function]
    offered = {**FUNCTIONS[function].defaults, **given, "shape": shapes[0], "shapes": shapes}
    wanted = {name: offered[name] for name in _parameters(kernel) if name in offered}
    for name in wanted:
        given.pop(name, None)
    result = kernel(**wanted)
    first, *others = result if isinstance(result, list) else [result]
    if "residual" in given:
        first = rows.affine(first, None, given.pop("residual"))
    if "activation" in given:
        given["input"] = first
        (first,) = _applied(given.pop("activation"), given, shapes)
    for factor in ("gated", "output_scale"):
        first = first * given.pop(factor) if factor in given else first
    return [first, *others]


def apply(function: str, operands: Mapping[str, Any], shapes: Sequence[Shape] = ((),)) -> list[Any]:
    """Computes a function from arguments by name and inputs by role. It may raise any exception."""
    given = dict(operands)
    _laid_out(given)
    if function == "glu":
        function, given["input"], given["gated"] = "copy", *pointwise.gate_and_gated(given)
    is_last = given.get("channels_last")
    results = _applied(function, given, [(s[0], s[-1], *s[1:-1]) for s in shapes[:1]] if is_last else shapes)
    if unknown := given.keys() - LAYOUT_ARGUMENTS:
        raise ValueError(f"it takes no '{min(unknown)}'")
    return [windows.channels_last(results[0]), *results[1:]] if is_last else results


def operands_of(operator: Described, values: Sequence[Array | None]) -> dict[str, Any]:
    """Returns its arguments by name and its values by role, for `apply`."""
    types = {each.role: each.dtype for each in operator.inputs}
    is_float32 = "float64" not in types.values() and any(map(is_float, types.values()))
    given = {name: _number(value, is_float32) for name, value in operator.normalized.items()}
    if operator.function in COMPARISONS and "constant" in given:
        given["constant"] = pointwise.rounded_to(given["constant"], types["input"])
    for role, array in zip((each.role or "" for each in operator.inputs), values):
        if role not in UNREAD_ROLES:
            if array is None:
                raise ValueError(f"its {role} has no values")
            given[role] = (
                [*given.get(role, ()), array] if operator.function in _LISTS.get(role, ()) else array
            )
    return given


def _wide(values: Any) -> Array:
    array = np.asarray(values)
    return array if array.dtype.kind in "biu" else array.astype(np.float64, copy=False)


def _fitted(result: Any, shape: Shape) -> Array:
    """Runtimes differ in which axes of one element they keep."""
    array = _wide(result)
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
            wide = [None if each is None else _wide(each) for each in values]
            results = apply(operator.function, operands_of(operator, wide), sizes)
        fitting = sizes if len(results) == len(sizes) else sizes[:1]  # else some slots were not recorded
        results[: len(fitting)] = [
            None if each is None else _fitted(each, shape) for each, shape in zip(results, fitting)
        ]
    except Exception as error:  # the arguments come from a file, and NumPy raises what it likes
        raise DbgextError(f"{operator.function} cannot be computed: {error!s:.160}") from error
    return results + [None] * (len(sizes) - len(results))
