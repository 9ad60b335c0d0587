"""JAX's primitives. A number that is written in the program is both an input and an argument of its name."""

from __future__ import annotations

import math
import string
from collections.abc import Sequence
from typing import Any

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.reading import (
    Meaning,
    Reader,
    Reading,
    by_name,
    clamp,
    is_float,
    padded,
    pooling,
    require,
    transposition,
    when_set,
    window,
)

# These say where a result lies or what its type is, which its record shows.
PLACEMENT = "sharding out_sharding weak_type preferred_element_type"
_UNARY = """neg abs sqrt rsqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh erf erfc sign
    floor ceil"""
_BINARY = {
    "add": "add", "add_any": "add", "sub": "sub", "mul": "mul", "max": "maximum", "min": "minimum",
    "pow": "pow", "atan2": "atan2", "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal",
    "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "max", "min": "min", "and": "all", "or": "any"}


def _literal(op: Reading, slot: int) -> Any:
    return op.take(f"operand{slot}", None)


def _of_one(op: Reading) -> None:
    op.assign(input="operand0")
    op.ignore("operand0")


def _unary(function: str, **arguments: Any) -> Reader:
    def read(op: Reading) -> Meaning:
        _of_one(op)
        op.expect(accuracy=None)
        return function, arguments

    return read


def _binary(op: Reading, function: str) -> Meaning:
    op.assign(input="operand0", other="operand1")
    op.expect(out_dtype=None)
    left, right = _literal(op, 0), _literal(op, 1)
    return op.binary(function, left if right is None else None, right)


def _divide(op: Reading) -> Meaning:
    function, arguments = _binary(op, "div")
    return function, {**arguments, **when_set(rounding=not is_float(op.outputs[0].dtype) and "trunc")}


def _logical(op: Reading) -> Meaning:
    require(op.outputs[0].dtype == "bool")
    return _unary("logical_not")(op) if op.op == "not" else _binary(op, f"logical_{op.op}")


def _select(op: Reading) -> Meaning:
    op.assign(condition="operand0", other="operand1", input="operand2")
    op.ignore("operand0")
    require(op.with_role("condition").dtype == "bool")
    return op.where(_literal(op, 2), _literal(op, 1))


def _clamp(op: Reading) -> Meaning:
    op.assign(constant="operand0 operand2", input="operand1")
    return clamp(op.take("operand0"), op.take("operand2"))


def _reduce(op: Reading) -> Meaning:
    _of_one(op)
    axes, function = op.take("axes"), _REDUCTIONS[op.op.removeprefix("reduce_")]
    require(function not in ("all", "any") or op.outputs[0].dtype == "bool")
    return (function, {"axes": op.axes(axes)}) if axes else ("copy", {})


def _place_of_extreme(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("index_dtype")
    (axis,) = op.take("axes")
    return op.op, {"axis": op.axis(axis)}


def _cumsum(op: Reading) -> Meaning:
    _of_one(op)
    op.expect(reverse=False)
    return "cumsum", {"axis": op.axis(op.take("axis"))}


def _top_k(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("is_stable")
    return "topk", {"axis": op.axis(op.take("axis", -1)), "descending": True, "k": op.take("k")}


def _equation(ranks: Sequence[int], contracted: Sequence[list[int]], batch: Sequence[list[int]]) -> str:
    left, right = list(string.ascii_letters[: ranks[0]]), list(string.ascii_letters[ranks[0] : sum(ranks)])
    for ours, theirs in (*zip(*contracted), *zip(*batch)):
        right[theirs] = left[ours]
    free = [each for each in (*left, *right) if (each in left) != (each in right)]
    return f"{''.join(left)},{''.join(right)}->{''.join([*(left[axis] for axis in batch[0]), *free])}"


def _dot(op: Reading) -> Meaning:
    op.assign(input="operand0", weight="operand1")
    op.ignore("operand0 operand1")
    require(not isinstance(op.take("precision"), (str, dict)))  # such an algorithm may round its operands
    contracted, batch = op.take("dimension_numbers")
    left, right, leading = len(op.shape()), len(op.shape("weight")), list(range(len(batch[0])))
    is_matrices = batch == [leading, leading] and right == len(leading) + 2 and (left == right or not leading)
    if is_matrices and contracted in ([[left - 1], [right - 2]], [[left - 1], [right - 1]]):
        return "matmul", when_set(transposed=["weight"] * (contracted[1] == [right - 1]))
    op.assign(part="operand0 operand1")
    return "einsum", {"equation": _equation((left, right), contracted, batch)}


def _convolution(op: Reading) -> Meaning:
    op.assign(input="operand0", weight="operand1")
    op.expect(batch_group_count=1)
    require(not isinstance(op.take("precision"), (str, dict)))
    axes, rank = op.take("dimension_numbers"), len(op.shape())
    first, last = list(range(rank)), [0, rank - 1, *range(1, rank - 1)]
    require(axes["lhs_spec"] == axes["out_spec"] and axes["lhs_spec"] in (first, last))
    require(set(op.take("lhs_dilation")) == {1})
    return "convolution", {
        **window(rank - 2, op.take("window_strides"), op.take("rhs_dilation"), *zip(*op.take("padding"))),
        "groups": op.take("feature_group_count"),
        **when_set(
            channels_last=axes["lhs_spec"] != first,
            weight_axes=axes["rhs_spec"] != first and axes["rhs_spec"],
        ),
    }


def _max_pool(op: Reading) -> Meaning:
    _of_one(op)
    names = ("window_dimensions", "window_strides", "window_dilation", "padding")
    axes = list(zip(*map(op.take, names)))
    whole = (1, 1, 1, [0, 0])
    require(set(op.take("base_dilation")) == {1} and len(axes) > 2 and axes[0] == whole)
    is_last = axes[-1] == whole
    require(is_last or axes[1] == whole)
    size, stride, dilation, padding = zip(*(axes[1:-1] if is_last else axes[2:]))
    function, arguments = pooling(
        "max", size, False, False, window(len(size), stride, dilation, *zip(*padding))
    )
    return function, {**arguments, **when_set(channels_last=is_last)}


def _convert(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("new_dtype")
    return op.cast()


def _reshape(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("new_sizes" if op.op == "reshape" else "dimensions")
    op.expect(**{"dimensions": None} if op.op == "reshape" else {})
    return "reshape", {}


def _broadcast(op: Reading) -> Meaning:
    shape, axes = op.take("shape"), op.take("broadcast_dimensions")
    if (constant := _literal(op, 0)) is not None:
        op.assign(constant="operand0")
        return op.full(constant)
    _of_one(op)
    require(axes == sorted(axes))
    if math.prod(shape) == math.prod(op.shape()):
        return "reshape", {}
    require(axes == list(range(len(shape) - len(axes), len(shape))))
    return "expand", {}


def _transpose(op: Reading) -> Meaning:
    _of_one(op)
    return transposition(op.take("permutation"))


def _slice(op: Reading) -> Meaning:
    _of_one(op)
    starts, stops = op.take("start_indices"), op.take("limit_indices")
    return op.sliced(dict(enumerate(map(slice, starts, stops, op.take("strides") or [1] * len(starts)))))


def _row(op: Reading) -> Meaning:
    _of_one(op)
    return op.sliced({0: slice(op.take("index"), op.take("index") + 1)})


def _split(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("sizes")
    return "split", {"axis": op.axis(op.take("axis"))}


def _join(op: Reading) -> Meaning:
    op.assign(part=" ".join(op.inputs))
    op.ignore(" ".join(op.inputs))
    axis = op.output_axis(op.take("axis dimension", 0))
    return "concatenate" if op.op == "concatenate" else "stack", {"axis": axis}


def _pad(op: Reading) -> Meaning:
    op.assign(input="operand0", constant="operand1")
    widths = op.take("padding_config")
    require(not any(between for _, _, between in widths))
    return padded((each[:2] for each in widths), "constant", op.take("operand1"))


def _flip(op: Reading) -> Meaning:
    _of_one(op)
    return "flip", {"axes": sorted(map(op.axis, op.take("dimensions")))}


def _tile(op: Reading) -> Meaning:
    _of_one(op)
    op.ignore("reps")
    return "tile", {}


def _iota(op: Reading) -> Meaning:
    op.ignore("dtype")
    op.expect(dimension=0)
    require(len(op.take("shape")) == 1)
    return "arange", {"start": 0, "step": 1}


_READERS: dict[str, Reader] = {
    **{name: _unary(name) for name in _UNARY.split()},
    **dict.fromkeys(_BINARY, lambda op: _binary(op, _BINARY[op.op])),
    **{f"reduce_{name}": _reduce for name in _REDUCTIONS},
    **by_name(
        {
            "logistic": _unary("sigmoid"),
            "square": _unary("pow", constant=2),
            "integer_pow": lambda op: _unary("pow", constant=op.take("y"))(op),
            "copy stop_gradient": _unary("copy"),
            "div": _divide,
            "and or xor not": _logical,
            "select_n": _select,
            "clamp": _clamp,
            "argmax argmin": _place_of_extreme,
            "cumsum": _cumsum,
            "top_k": _top_k,
            "dot_general": _dot,
            "conv_general_dilated": _convolution,
            "reduce_window_max": _max_pool,
            "convert_element_type": _convert,
            "reshape squeeze": _reshape,
            "broadcast_in_dim": _broadcast,
            "transpose": _transpose,
            "slice": _slice,
            "scan_row": _row,
            "split unstack": _split,
            "concatenate stack scan_stack": _join,
            "pad": _pad,
            "rev": _flip,
            "tile": _tile,
            "iota": _iota,
        }
    ),
}


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    names = [f"operand{slot}" for slot in range(len(operator.inputs))]
    if operator.op not in _READERS or [each.parameter for each in operator.inputs] != names:
        return None
    op = Reading(operator, outputs, names)
    op.ignore(PLACEMENT)
    return op, _READERS[operator.op](op)
