"""Turning raw bytes into values that plain NumPy can hold."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dbgext.tensor.dtypes import GGML_BLOCKS, DType
from dbgext.tensor.view import TensorView

Array = NDArray[Any]


@functools.cache
def _float8_values(name: str) -> Array:
    import ml_dtypes  # slow to import, and only float8 needs it

    return np.asarray(np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, name)), np.float32)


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
    if dtype.name in ("int4", "uint4"):
        # Shifting each nibble to the top and back extends its sign.
        pairs: Array = np.stack([raw << 4, raw], axis=-1).view(dtype.stored) >> 4
        return pairs.reshape(len(raw), -1)
    if dtype in GGML_BLOCKS:
        import gguf

        with np.errstate(all="ignore"):
            return np.asarray(gguf.quants.dequantize(raw, gguf.GGMLQuantizationType[dtype.name.upper()]))
    return np.asarray(_float8_values(dtype.name)[raw])


def apply_lazy_operations(values: Array, view: TensorView) -> Array:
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
        exact -= view.zero_point
        exact *= view.scale
        return exact.astype(view.value_dtype.stored, copy=False)
