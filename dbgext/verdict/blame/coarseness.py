"""Coarseness: the type or grid that a weight has been rounded to, whichever type it is stored in."""

from __future__ import annotations

import math
from typing import NamedTuple

import ml_dtypes
import numpy as np

from dbgext.runs.operators import Input
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS, DType
from dbgext.verdict.measuring import CODES, FEW, is_narrow
from dbgext.verdict.side import dtype_of, size_of

_PER_EPSILON = 0.25  # rounding moves a tensor by about this much of its type's epsilon
_PER_STEP = 1 / math.sqrt(12)
_BLOCK = 32  # no quantiser gives fewer neighbours a scale of their own
_MOST_BLOCKS, _MOST_LEVELS = 32, 255
_OFF_THE_GRID = 0.1  # of a step
_NARROW_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


class Coarseness(NamedTuple):
    error: float  # the relative L2 error that rounding to it makes
    name: str

    @property
    def dtype(self) -> DType:
        """The finest float type whose ceiling suits a model with such weights."""
        if self.error <= DTYPES["float16"].eps:
            return DTYPES["float16"]
        return DTYPES["bfloat16" if self.error <= 4 * DTYPES["bfloat16"].eps else "float8_e4m3fn"]


def _grid(values: Array, eps: float) -> Coarseness | None:
    """Return the grid through zero that each row, or each column, lies on. `eps` is that of their type."""
    matrix, counts = values.reshape(len(values), -1), np.arange(1, _MOST_LEVELS + 1)
    for rows in (matrix, matrix.T):
        blocks = rows[:_MOST_BLOCKS, :_BLOCK]
        blocks = blocks[blocks.any(1)]
        if blocks.size - len(blocks) < FEW:  # any value lies on a grid of its own
            continue
        peaks = np.abs(blocks).max(1, keepdims=True)
        places = (blocks / peaks)[:, None] * counts[:, None]
        fits = np.abs(places - places.round()).max(2) < min(_MOST_LEVELS * eps, _OFF_THE_GRID)
        if fits.any(1).all():
            levels = counts[fits.argmax(1)]
            errors = _PER_STEP / levels / np.sqrt(np.square(blocks / peaks).mean(1))
            return Coarseness(float(np.median(errors)), "int8" if np.median(levels) > FEW else "int4")
    return None


def coarseness_of(weight: Input, values: Array | None) -> Coarseness | None:
    """`values` are those that the run kept, which may be a corner."""
    dtype = dtype_of(weight)
    if dtype in GGML_BLOCKS:
        return Coarseness(2 ** (1 - 8 * dtype.size / dtype.group), dtype.name)
    if dtype.name in CODES and weight.norm and len(weight.shape or ()) > 1:
        return Coarseness(_PER_STEP * math.sqrt(size_of(weight)) / weight.norm, dtype.name)
    is_varied = values is not None and np.isfinite(values).all() and len(np.unique(values)) > 2
    if values is not None and is_varied and dtype.kind == "float":
        with np.errstate(all="ignore"):
            name = next(
                (name for name, each in _NARROW_TYPES.items() if (values.astype(each) == values).all()), None
            )
        # Values with as few bits as bfloat16 has lie on some grid by chance.
        if name != "bfloat16" and values.ndim > 1 and (grid := _grid(values, dtype.eps)):
            return grid
        dtype = DTYPES[name] if name else dtype
    return Coarseness(_PER_EPSILON * dtype.eps, dtype.name) if is_narrow(dtype) else None
