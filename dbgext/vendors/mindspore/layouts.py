"""Ascend's device layouts, as views in logical order."""

from __future__ import annotations

import math
import string
from dataclasses import replace
from typing import NamedTuple

from dbgext.tensor.layouts import with_layout
from dbgext.tensor.source import Tensor, ViewTensor

Shape = tuple[int, ...]


class _Blocked(NamedTuple):
    tag: str
    padded: Shape  # the logical shape, rounded up to whole blocks
    blocks: Shape


def _blocked(layout: str, stored: Shape, logical: Shape | None) -> _Blocked | None:
    if layout == "nc1hwc0" and len(stored) == 5:
        n, c1, h, w, c0 = stored
        return _Blocked(f"nChw{c0}c", (n, c1 * c0, h, w), (1, c0, 1, 1))
    if layout == "ndc1hwc0" and len(stored) == 6:
        n, d, c1, h, w, c0 = stored
        return _Blocked(f"ndChw{c0}c", (n, c1 * c0, d, h, w), (1, c0, 1, 1, 1))
    if layout in ("fractal_nz", "fracnz") and 4 <= len(stored) <= len(string.ascii_lowercase):
        *batch, n1, m1, m0, n0 = stored
        *outer, row, column = list(string.ascii_lowercase[: len(stored) - 2])
        tag = f"{''.join(outer)}{column.upper()}{row.upper()}{m0}{row}{n0}{column}"
        return _Blocked(tag, (*batch, m1 * m0, n1 * n0), (*[1] * len(batch), m0, n0))
    # Its first axis merges three logical ones, which only the graph can tell apart.
    if layout in ("fracz", "fractal_z") and len(stored) == 4 and logical and len(logical) == 4:
        (rows, n1, n0, c0), (h, w) = stored, logical[2:]
        return _Blocked(f"IhwO{n0}o{c0}i", (n1 * n0, rows // max(h * w, 1) * c0, h, w), (n0, c0, 1, 1))
    return None


def pads_to(shape: Shape, padded: Shape, blocks: Shape) -> bool:
    rounded = tuple(-(-size // block) * block for size, block in zip(shape, blocks))
    return len(shape) == len(padded) and rounded == padded


def in_logical_order(tensor: Tensor, layout: str, logical: Shape | None) -> tuple[Tensor, Shape | None]:
    """Also each axis's block length, if the result still holds the padding. Other layouts stay as stored."""
    if tensor.shape == logical or not (
        isinstance(tensor, ViewTensor) and tensor.view.is_dense and tensor.size
    ):
        return tensor, None
    blocked = _blocked(layout.lower(), tensor.shape, logical)
    if blocked is None or math.prod(blocked.padded) != tensor.size:
        return tensor, None
    shape = logical if logical and pads_to(logical, blocked.padded, blocked.blocks) else None
    view = with_layout(replace(tensor.view, shape=shape or blocked.padded, strides=()), blocked.tag)
    result = ViewTensor(view, tensor.memory)
    result.dtype = tensor.dtype
    return result, None if shape else blocked.blocks
