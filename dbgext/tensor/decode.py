"""Turning raw bytes into values that plain NumPy can hold."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbgext.tensor.dtypes import GGML_BLOCKS, DType
from dbgext.tensor.view import Box, Factors, TensorView, dense_strides

Array = NDArray[Any]

FLOAT4_MAGNITUDES = {
    "float4_e2m1fn": (0, 0.5, 1, 1.5, 2, 3, 4, 6),
    "float4_e3m0": (0, 0.25, 0.5, 1, 2, 4, 8, 16),
}
# The blocks that the gguf package lacks: the type of each one's leading scale, and its codes.
_SCALED_CODES: dict[str, tuple[str, Callable[[Array], Array]]] = {
    "q1_0": ("<f2", lambda blocks: _unpacked(blocks[:, 2:], 1).view("i1") * 2 - 1),
    "q2_0": ("<f2", lambda blocks: _unpacked(blocks[:, 2:], 2).view("i1") - 1),
    "q8_1": ("<f2", lambda blocks: blocks[:, 4:].view("i1")),
    "q8_k": ("<f4", lambda blocks: blocks[:, 4:260].view("i1")),
}


@functools.cache
def _float8_values(name: str) -> Array:
    import ml_dtypes  # slow to import, and only float8 needs it

    return np.asarray(np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)), np.float32)


def _unpacked(raw: Array, bits: int, stored: str = "|u1") -> Array:
    """Each byte's integers, lowest first. Shifting one to the top and back extends its sign."""
    tops = np.stack([raw << shift for shift in range(8 - bits, -1, -bits)], axis=-1)
    values: Array = tops.view(stored) >> 8 - bits
    return values.reshape(len(raw), -1)


def _dequantised(raw: Array, dtype: DType) -> Array:
    if dtype.name not in _SCALED_CODES:
        import gguf

        return np.asarray(gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[dtype.name.upper()]))
    scale_type, codes_of = _SCALED_CODES[dtype.name]
    blocks = raw.reshape(-1, dtype.size)
    scales = blocks[:, : np.dtype(scale_type).itemsize].copy().view(scale_type).astype(np.float32)
    return np.asarray(scales * codes_of(blocks)).reshape(len(raw), -1)


def decode(raw: Array, dtype: DType) -> Array:
    """Rows of bytes, each a whole number of groups, as rows of `dtype.stored`."""
    if not dtype.widened:
        return raw.view(dtype.stored)
    if dtype.name == "bfloat16":
        widened = raw.view("<u2").astype("<u4")
        widened <<= 16
        return widened.view("<f4")
    if dtype.name == "complex32":
        return raw.view("<f2").astype("<f4").view("<c8")
    if dtype in GGML_BLOCKS:
        with np.errstate(all="ignore"):
            return _dequantised(raw, dtype)
    if dtype.name in FLOAT4_MAGNITUDES:
        magnitudes = np.array(FLOAT4_MAGNITUDES[dtype.name], np.float32)
        return np.asarray(np.concatenate([magnitudes, -magnitudes])[_unpacked(raw, 4)])
    if dtype.group > 1:
        return _unpacked(raw, 8 // dtype.group, dtype.stored)
    return np.asarray(_float8_values(dtype.name)[raw])


def factors_in(factors: float | Factors, box: Box) -> float | Array:
    """Return the scale or zero point of each element of a box, in a shape that broadcasts to it."""
    if not isinstance(factors, Factors):
        return factors
    positions = np.asarray(factors.places.offset)
    for part, stride in zip(box, factors.places.strides):
        positions = np.add.outer(positions, np.arange(part.start, part.stop) * stride)
    index = [
        positions // stride % size // length if length < size else 0
        for stride, size, length in zip(dense_strides(factors.whole), factors.whole, factors.group)
    ]
    return np.asarray(factors.table[tuple(index)])


def apply_lazy_operations(values: Array, view: TensorView, box: Box) -> Array:
    """Conjugate, negate and dequantise as the view asks. May overwrite `values`."""
    if view.conjugate:
        np.conjugate(values, out=values)
    if view.negate:
        np.negative(values, out=values)
    if view.scale is None:
        return values
    with np.errstate(all="ignore"):
        # Narrow codes are exact in float32, and frameworks dequantise them in that type.
        exact: Array = values.astype(np.float32 if values.itemsize <= 2 else np.float64)
        exact -= np.asarray(factors_in(view.zero_point, box), exact.dtype)
        exact *= np.asarray(factors_in(view.scale, box), exact.dtype)
        return exact.astype(view.value_dtype.stored, copy=False)
