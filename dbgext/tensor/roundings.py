"""Telling from its values which narrow type or integer grid a weight has been rounded to."""

from __future__ import annotations

import math

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType

PER_EPSILON = 0.25  # rounding moves a tensor by about this much of its type's epsilon
PER_STEP = 1 / math.sqrt(12)
_FEW = 16
BLOCK = 32  # no quantiser gives fewer neighbours a scale of their own
_MOST_BLOCKS, _MOST_LEVELS = 32, 255
_OFF_THE_GRID = 0.1  # of a step
_RARELY = 0.02


def _grid(values: Array, eps: float) -> tuple[str, float] | None:
    """Return the grid through zero that each row, or each column, lies on. `eps` is that of their type."""
    matrix, counts = values.reshape(len(values), -1), np.arange(1, _MOST_LEVELS + 1)
    slack = min(_MOST_LEVELS * eps, _OFF_THE_GRID)
    for rows in (matrix, matrix.T):
        blocks = rows[:_MOST_BLOCKS, :BLOCK].astype(np.float64)
        blocks = blocks[blocks.any(1)]
        by_chance = _MOST_LEVELS * (2 * slack) ** (blocks.shape[1] - 1)  # that a block fits some grid
        if blocks.size - len(blocks) < _FEW or by_chance > _RARELY:  # any value lies on a grid of its own
            continue
        peaks = np.abs(blocks).max(1, keepdims=True)
        for some in (blocks[:1] / peaks[:1], blocks / peaks):  # the first one rules most weights out
            places = some[:, None] * counts[:, None]
            fits = np.abs(places - places.round()).max(2) < slack
            if not fits.any(1).all():
                break
        else:
            levels = counts[fits.argmax(1)]
            errors = PER_STEP / levels / np.sqrt(np.square(blocks / peaks).mean(1))
            return "int8" if np.median(levels) > _FEW else "int4", float(np.median(errors))
    return None


def _narrow_type(values: Array) -> str | None:
    with np.errstate(all="ignore"):
        if ((values.astype(np.float32).view(np.uint32) & 0xFFFF0000).view(np.float32) == values).all():
            return "bfloat16"
        return "float16" if (values.astype(np.float16) == values).all() else None


def rounding_in(values: Array, dtype: DType) -> tuple[str, float] | None:
    """Return what some values of a type were rounded to, and the relative L2 error that this makes."""
    if dtype.kind != "float" or not (values.size and np.isfinite(values).all()):
        return None
    if not ((values > values.min()) & (values < values.max())).any():  # two values fit anything
        return None
    name = _narrow_type(values)
    # Values with as few bits as bfloat16 has lie on some grid by chance.
    if name != "bfloat16" and values.ndim > 1 and (grid := _grid(values, dtype.eps)):
        return grid
    return (name, PER_EPSILON * DTYPES[name].eps) if name else None
