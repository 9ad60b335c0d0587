"""Distances in units in the last place."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from dbgext.tensor.decode import FLOAT4_MAGNITUDES, Array
from dbgext.tensor.dtypes import DType

_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# The top bit of their byte is no sign.
_LISTED = {**FLOAT4_MAGNITUDES, "float8_e8m0fnu": tuple(2.0**power for power in range(-127, 128))}


@functools.cache
def numpy_float(name: str) -> np.dtype[Any]:
    """The NumPy type that rounds as the named floating-point type does."""
    name = _COMPLEX_PARTS.get(name, name)
    if name in ("float16", "float32", "float64"):
        return np.dtype(name)
    import ml_dtypes  # slow to import

    return np.dtype(getattr(ml_dtypes, name, np.float32))  # ggml's blocks decode to float32


def _bits(values: Array, element: np.dtype[Any]) -> Array:
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    if values.dtype == np.longdouble:
        values = values.astype(np.float64)
    return values.astype(element, copy=False).view(f"i{element.itemsize}")


def _positions(values: Array, magnitudes: tuple[float, ...]) -> Array:
    """How many of a type's values lie between zero and each element, with its sign."""
    return np.asarray(
        np.sign(values) * np.rint(np.interp(np.abs(values), magnitudes, range(len(magnitudes))))
    )


def max_ulps(actual: Array, reference: Array, dtype: DType) -> int:
    """The most values of `dtype` that lie between two finite elements, once both are rounded to it."""
    if magnitudes := _LISTED.get(dtype.name):
        return int(np.abs(_positions(actual, magnitudes) - _positions(reference, magnitudes)).max())
    element = numpy_float(dtype.name)
    ours, theirs = _bits(actual, element), _bits(reference, element)
    # Floats of one sign are ordered as their bits are; across zero the two magnitudes add up.
    steps, signs, across = ours - theirs, ours ^ theirs, 0
    if signs.min() < 0:
        crossed = np.flatnonzero(signs < 0)
        magnitude = np.iinfo(ours.dtype).max
        first, second = ((side[crossed] & magnitude).astype(np.uint64) for side in (ours, theirs))
        across = int((first + second).max())
        steps[crossed] = 0
    return max(across, int(steps.max()), -int(steps.min()))
