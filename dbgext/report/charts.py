"""The pictures of the HTML report, as inline SVG and embedded PNG."""

from __future__ import annotations

import base64
import math
from collections.abc import Sequence

import numpy as np

from dbgext.numerics.derived import Mapped
from dbgext.report.diff import error_text
from dbgext.report.page import escaped
from dbgext.report.plot import Picture, heat_map, number_text, picture_of, png_bytes
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import Box
from dbgext.verdict.result import ORIGIN, Pair

_WIDTH, _HEIGHT, _LEFT, _TOP, _BOTTOM = 1040, 250, 74, 12, 222
_MOST_POINTS = 1000


def _thinned(pairs: Sequence[Pair]) -> list[int]:
    """The worst pair of each stretch, so that no jump is lost."""
    stretch = -(-len(pairs) // _MOST_POINTS)
    return [
        max(
            range(start, min(start + stretch, len(pairs))),
            key=lambda n: (pairs[n].status == ORIGIN, pairs[n].error),
        )
        for start in range(0, len(pairs), stretch)
    ]


def depth_chart(pairs: Sequence[Pair]) -> str:
    """Relative L2 error against depth, on a logarithmic scale with 0 and "unbounded" at its ends."""
    places = _thinned(pairs)
    bars = {
        n: tolerance.relative_l2
        for n in places
        if (tolerance := pairs[n].result.tolerance) and tolerance.relative_l2
    }
    powers = [
        math.log10(value)
        for value in (*(pairs[n].error for n in places), *bars.values())
        if 0 < value < math.inf
    ]
    low, high = math.floor(min(powers, default=-8)), math.floor(max(powers, default=-1)) + 1

    def x_of(place: int) -> float:
        return _LEFT + (place + 0.5) / len(pairs) * (_WIDTH - _LEFT - 8)

    def y_of(error: float) -> float:
        if error in (0, math.inf):
            return _TOP if error else _BOTTOM
        return _BOTTOM - 18 - (math.log10(error) - low) / (high - low) * (_BOTTOM - _TOP - 36)

    ticks = {
        f"1e{power}": y_of(10.0**power) for power in range(low, min(high, 308) + 1, -(-(high - low) // 8))
    }
    parts = [
        f'<path class="grid" d="M{_LEFT} {y:.0f}H{_WIDTH}"/>'
        f'<text x="{_LEFT - 6}" y="{y + 4:.0f}" text-anchor="end">{label}</text>'
        for label, y in {"0": _BOTTOM, **ticks, "unbounded": _TOP}.items()
    ]
    for place in places[:: -(-len(places) // 12)]:
        parts.append(
            f'<text x="{x_of(place):.0f}" y="{_HEIGHT - 6}" text-anchor="middle">'
            f"{pairs[place].actual_record.operator_number}</text>"
        )
    points = " ".join(f"{x_of(place):.1f},{y_of(bar):.1f}" for place, bar in bars.items())
    parts.append(f'<polyline class="bar" points="{points}"/>')
    for place in sorted(places, key=lambda n: pairs[n].status == ORIGIN):
        pair = pairs[place]
        radius = 6 if pair.status == ORIGIN else 3.5 if len(places) < 200 else 2
        parts.append(
            f'<circle class="{pair.status}" cx="{x_of(place):.1f}" cy="{y_of(pair.error):.1f}" r="{radius}">'
            f"<title>{escaped(pair.actual)}: {error_text(pair.error)}</title></circle>"
        )
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error against depth"'
    return f'<svg id="depth" {frame}>{"".join(parts)}</svg>'


def _histogram(picture: Picture) -> str:
    counts, span = picture.counts.tolist(), picture.high - picture.low
    heights = [40 * math.log1p(count) / math.log1p(max(counts) or 1) for count in counts]
    bars = "".join(f"M{5 * place} 40v{-height:.1f}h4V40z" for place, height in enumerate(heights) if height)
    ends = "".join(f"<span>{number_text(value, span)}</span>" for value in (picture.low, picture.high))
    return (
        f'<svg class="histogram" viewBox="0 0 {5 * len(counts)} 40" role="img" aria-label="Histogram">'
        f'<path d="{bars}"/></svg><div class="ends">{ends}</div>'
    )


def _figure(title: str, picture: Picture, low: float, high: float) -> str:
    data = base64.b64encode(png_bytes(heat_map(picture.cells, low, high))).decode()
    return (
        f"<figure><figcaption>{title}</figcaption>"
        f'<img alt="Heat map: {title}" src="data:image/png;base64,{data}">{_histogram(picture)}</figure>'
    )


def _difference(actual: Tensor, reference: Tensor) -> Tensor:
    dtype = DTYPES["complex128" if "complex" in (actual.dtype.kind, reference.dtype.kind) else "float64"]

    def subtract(ours: Array, box: Box) -> Array:
        theirs = reference.read(box)
        # Equal infinities are no error.
        return np.where(ours == theirs, 0, ours.astype(dtype.stored) - theirs)

    return Mapped(actual, subtract, dtype)


def suspect_figures(pair: Pair) -> str:
    """Both sides on one colour scale, and their difference on its own."""
    actual, reference = pair.open()
    if not (actual.size and reference.size):
        return ""
    ours, theirs = (picture_of(side, 220, 320, 64) for side in (actual, reference))
    low, high = min(ours.low, theirs.low), max(ours.high, theirs.high)
    figures = [_figure("actual", ours, low, high), _figure("reference", theirs, low, high)]
    if actual.shape == reference.shape:
        error = picture_of(_difference(actual, reference), 220, 320, 64)
        reach = max(-error.low, error.high)
        figures.append(_figure("actual &minus; reference", error, -reach, reach))
    key = f"{ours.axes}. Blue is below 0, red above, magenta NaN or Inf. Histogram heights are logarithmic."
    return f'<div class="figures">{"".join(figures)}</div><p class="key">{key[0].upper()}{key[1:]}</p>'
