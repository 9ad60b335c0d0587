"""Arithmetic, activations and quantisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.operators.functions import BINARY, UNARY
from dbgext.operators.kernels.limits import check_size
from dbgext.tensor.decode import Array

_ERF_STEPS, _ERF_END = 1024, 6


@functools.cache
def _erf_table() -> Array:
    return np.array([math.erf(n / _ERF_STEPS) for n in range(_ERF_STEPS * _ERF_END + 1)])


def erf(x: Array) -> Array:
    """NumPy has none. This is a Taylor series around the nearest entry of a table, good to 1e-16."""
    size = np.minimum(np.abs(x), _ERF_END)
    entry = np.rint(np.nan_to_num(size) * _ERF_STEPS)
    at = entry / _ERF_STEPS
    h, square = size - at, at * at
    series = h * (1 + h * (-at + h * ((2 * square - 1) / 3 + h * at * (3 - 2 * square) / 6)))
    slope = np.exp(-square) * (2 / math.sqrt(math.pi))
    return np.asarray(np.copysign(_erf_table()[entry.astype(np.intp)] + slope * series, x))


def erfc(x: Array) -> Array:
    """Where it is small, 1 - erf(x) would have few digits."""
    result, is_small = np.array(1 - erf(x)), x > 2
    result[is_small] = [math.erfc(each) for each in np.asarray(x)[is_small].tolist()]
    return result


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _hard_sigmoid(input: Array, slope: float, offset: float) -> Array:
    return np.asarray(np.clip(slope * input + offset, 0, 1))


def dequantized(codes: Array, scale: Array | float, zero: Array | int) -> Array:
    return np.asarray((codes.astype(np.float64) - zero) * scale)


def clipped_to(values: Array, dtype: str) -> Array:
    """Values on their way to an integer type. They are not rounded, since the bound allows for that."""
    if not dtype.removeprefix("u").startswith("int"):
        return values
    bits = int(dtype.rpartition("int")[2])
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return np.asarray(np.clip(values, low, low + (1 << bits) - 1), np.float64)


def broadcast(*operands: Any) -> list[Any]:
    """Makes operands fit by NumPy's rule, or by ggml's, which repeats a whole tensor along an axis."""
    arrays = [each for each in operands if isinstance(each, np.ndarray)]
    rank = max((each.ndim for each in arrays), default=0)
    shape = [max(each.shape[axis] for each in arrays if each.ndim >= -axis) for axis in range(-rank, 0)]
    check_size(shape)

    def tiled(values: Array) -> Array:
        counts = [whole // size if size > 1 else 1 for whole, size in zip(shape[::-1], values.shape[::-1])]
        return np.tile(values, counts[::-1]) if max(counts, default=1) > 1 else values

    return [tiled(each) if isinstance(each, np.ndarray) else each for each in operands]


def rounded_to(constant: float, dtype: str | None) -> float:
    """A constant as a tensor of this type holds it, which decides a comparison such as x == 0.1."""
    if dtype not in ("float16", "bfloat16"):
        return constant
    import ml_dtypes

    return float((np.float16 if dtype == "float16" else ml_dtypes.bfloat16)(constant))


def _as_float(x: Array) -> Array:
    return np.asarray(x, np.float64)


def _unary(function: Callable[..., Any], keeps_integers: bool) -> Callable[..., Any]:
    return lambda input: function(input if keeps_integers else _as_float(input))


def _binary(function: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(
        input: Array,
        other: Any = None,
        constant: Any = None,
        reversed: bool = False,
        scale: float = 1,
        offset: float = 0,
        rounding: str | None = None,
    ) -> Any:
        if (other is None) == (constant is None):
            raise ValueError("it needs either a constant or a second operand")
        left, right = broadcast(input, constant if other is None else other)[:: -1 if reversed else 1]
        right = right if scale == 1 else right * scale
        result = _ROUNDED_QUOTIENTS[rounding](left, right) if rounding else function(left, right)
        return result + offset if offset else result

    return kernel


def _truncated_quotient(left: Any, right: Any) -> Any:
    return (left - np.fmod(left, right)) // right


def _where(
    condition: Array,
    input: Any = None,
    other: Any = None,
    constant: Any = None,
    chosen: Any = None,
    reversed: bool = False,
) -> Array:
    operands = [chosen if input is None else input, constant if other is None else other]
    if any(each is None for each in operands):
        raise ValueError("it needs two operands")
    return np.asarray(np.where(*broadcast(condition, *operands[:: -1 if reversed else 1])))


def _gelu(input: Array, approximate: str, bias: Any = 0) -> Array:
    x = np.add(*broadcast(input, bias))
    if {"none": False, "tanh": True}[approximate]:
        return np.asarray(x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return np.asarray(x / 2 * (1 + erf(x / math.sqrt(2))))


def _leaky_relu(
    input: Array, slope: Any = None, weight: Array | None = None, axis: int | None = None
) -> Array:
    """A `weight` has the slopes, along `axis` if that is given."""
    if weight is not None:
        slope = weight if axis is None else weight.reshape(-1, *[1] * (input.ndim - 1 - axis % input.ndim))
    input, slope = broadcast(input, slope)
    return np.asarray(np.where(input > 0, input, slope * input))


def _softplus(input: Array, beta: float, threshold: float = math.inf) -> Array:
    return np.asarray(np.where(input * beta > threshold, input, np.logaddexp(beta * input, 0) / beta))


def _clamp(input: Array, min: Any = None, max: Any = None) -> Array:
    input, min, max = broadcast(input, min, max)
    raised = input if min is None else np.maximum(input, min)
    return np.asarray(raised if max is None else np.minimum(raised, max))


def _cast(input: Array, to: str, shape: tuple[int, ...]) -> Array:
    """To a float of any width it rounds nothing."""
    dtype = np.dtype(np.float64 if to == "float" else to)
    if dtype.kind not in "biuf":
        raise ValueError(f"it cannot convert to {to}")
    return _copy(input.astype(dtype, copy=False), shape)


def _copy(input: Array, shape: tuple[int, ...]) -> Array:
    """ggml may copy into another shape."""
    return input.reshape(shape) if input.size == math.prod(shape) else input


def gate_and_gated(given: dict[str, Any]) -> list[Array]:
    """Takes a glu's operands from its arguments. With no `other` they are the halves of its input."""
    input, axis = given.pop("input"), given.pop("axis", -1)
    halves = broadcast(input, given.pop("other")) if "other" in given else np.split(input, 2, axis)
    return list(halves[:: -1 if given.pop("reversed", False) else 1])


_ROUNDED_QUOTIENTS: dict[str, Callable[..., Any]] = {"floor": np.floor_divide, "trunc": _truncated_quotient}
_NUMPY_NAMES = {
    "neg": "negative", "asin": "arcsin", "acos": "arccos", "atan": "arctan", "round": "rint",
    "is_nan": "isnan", "is_inf": "isinf", "sub": "subtract", "mul": "multiply", "div": "true_divide",
    "pow": "power", "atan2": "arctan2",
}  # fmt: skip


def _function(name: str) -> Any:
    own = {"rsqrt": lambda x: x**-0.5, "erf": erf, "erfc": erfc}
    return own.get(name) or getattr(np, _NUMPY_NAMES.get(name, name))


KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _unary(_function(name), name in ("neg", "abs", "sign")) for name in UNARY.split()},
    **{name: _binary(_function(name)) for name in BINARY.split()},
    "tanh": lambda input: np.tanh(_as_float(input)),
    "sigmoid": lambda input: sigmoid(_as_float(input)),
    "mish": lambda input: input * np.tanh(np.logaddexp(input, 0)),
    "relu": lambda input: np.maximum(input, 0),
    "gelu": _gelu,
    "silu": lambda input, slope: input * sigmoid(slope * input),
    "leaky_relu": _leaky_relu,
    "elu": lambda input, alpha: np.where(input > 0, input, alpha * np.expm1(input)),
    "softplus": _softplus,
    "hard_sigmoid": _hard_sigmoid,
    "hard_swish": lambda input, slope, offset: input * _hard_sigmoid(input, slope, offset),
    "clamp": _clamp,
    "where": _where,
    "cast": _cast,
    "copy": _copy,
}
