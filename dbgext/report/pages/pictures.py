"""Heat maps and histograms of the tensors that a page is about."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from dbgext.numerics.derived import Mapped
from dbgext.report.plot import heat_map, histogram_of, number_text, picture_of, png_bytes
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box

_HEIGHT, _WIDTH, _BINS = 160, 320, 64
_BAR_HEIGHT = 40
_COLOURED = 0.5, 99.5  # percentiles, so that a few huge activations do not bleach the rest


class Figure(NamedTuple):
    title: str
    png: str  # in base64
    bars: str  # an SVG path, in a box of _BINS by _BAR_HEIGHT
    low: str
    high: str
    axes: str


def _bars(counts: Array, most: int) -> str:
    heights = (_BAR_HEIGHT * math.log1p(count) / math.log1p(most or 1) for count in counts.tolist())
    return "".join(
        f"M{at} {_BAR_HEIGHT}v{-height:.1f}h.8v{height:.1f}z" for at, height in enumerate(heights) if height
    )


def figures_of(tensors: Mapping[str, Tensor], is_signed: bool = False) -> list[Figure]:
    """All on one colour scale, with histograms of one range and one height. `is_signed` centres it on 0."""
    if not all(each.size > 1 for each in tensors.values()):
        return []
    pictures = {title: picture_of(each, _HEIGHT, _WIDTH) for title, each in tensors.items()}
    finite = [each for each in pictures.values() if each.statistics.finite]
    low, high = min((each.low for each in finite), default=0), max((each.high for each in finite), default=0)
    cells = np.concatenate([each.cells[np.isfinite(each.cells)] for each in pictures.values()])
    pale, dark = np.percentile(cells, _COLOURED, method="nearest").tolist() if cells.size else (0, 0)
    pale, dark = (pale, dark) if pale < dark and (pale < 0) == (low < 0) else (low, high)
    if is_signed:
        high, dark = max(-low, high), max(-pale, dark)
        low, pale = -high or 0, -dark
    counts = {title: histogram_of(each, low, high, _BINS) for title, each in tensors.items()}
    most = max(int(each.max()) for each in counts.values())
    return [
        Figure(
            title,
            base64.b64encode(png_bytes(heat_map(each.cells, pale, dark))).decode(),
            _bars(counts[title], most),
            number_text(low, high - low),
            number_text(high, high - low),
            each.axes,
        )
        for title, each in pictures.items()
    ]


def _difference(actual: Tensor, reference: Tensor) -> Tensor:
    dtype = DTYPES["complex128" if "complex" in (actual.dtype.kind, reference.dtype.kind) else "float64"]

    def subtract(ours: Array, box: Box) -> Array:
        theirs = reference.read(box)
        # Equal infinities are no error.
        return np.where(ours == theirs, 0, ours.astype(dtype.stored) - theirs)

    return Mapped(actual, subtract, dtype)


def pair_figures(actual: Tensor, reference: Tensor) -> list[Figure]:
    figures = figures_of({"Actual": actual, "Reference": reference})
    if actual.shape == reference.shape:
        figures += figures_of({"Actual \N{MINUS SIGN} reference": _difference(actual, reference)}, True)
    return figures
