"""Activations, and quantisation."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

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


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def softplus(x: Array) -> Array:
    return np.asarray(np.logaddexp(x, 0))


def hard_sigmoid(x: Array, slope: float = 1 / 6, offset: float = 0.5) -> Array:
    return np.asarray(np.clip(slope * x + offset, 0, 1))


# Each takes the values, and then any parameters that it has.
ACTIVATIONS: dict[str, Callable[..., Array]] = {
    "identity": lambda x: x,
    "linear": lambda x, slope, offset: slope * x + offset,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "leaky_relu": lambda x, slope: np.where(x > 0, x, slope * x),
    "clip": np.clip,
    "elu": lambda x, alpha=1.0: np.where(x > 0, x, alpha * np.expm1(x)),
    "gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)),
    "gelu_quick": lambda x, alpha=1.702: x * sigmoid(alpha * x),
    "silu": lambda x, alpha=1.0: x * sigmoid(alpha * x),
    "mish": lambda x: x * np.tanh(softplus(x)),
    "sigmoid": sigmoid,
    "softplus": lambda x, beta=1.0: softplus(beta * x) / beta,
    "hard_sigmoid": hard_sigmoid,
    "hard_swish": lambda x, slope=1 / 6, offset=0.5: x * hard_sigmoid(x, slope, offset),
    "tanh": np.tanh,
}
FUNCTIONS: dict[str, Callable[..., Array]] = {
    "abs": np.abs, "neg": np.negative, "exp": np.exp, "expm1": np.expm1, "log": np.log, "sqrt": np.sqrt,
    "square": np.square, "rsqrt": lambda x: x**-0.5, "sin": np.sin, "cos": np.cos, "erf": erf,
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum,
    "min": np.minimum,
}  # fmt: skip


def dequantized(codes: Array, scale: Array | float, zero: Array | int) -> Array:
    return np.asarray((codes.astype(np.float64) - zero) * scale)


def clipped_to(values: Array, dtype: str) -> Array:
    """Values on their way to an integer type. They are not rounded, since the bound allows for that."""
    if not dtype.removeprefix("u").startswith("int"):
        return values
    bits = int(dtype.rpartition("int")[2])
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return np.asarray(np.clip(values, low, low + (1 << bits) - 1), np.float64)
