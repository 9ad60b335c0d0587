"""Magnitudes along an axis, such as error by operator, on a logarithmic scale. Places are in percent."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dbgext.report.pages.marks import Mark
from dbgext.verdict.result import ORIGIN

_MOST_POINTS = 600
_MOST_LEVELS, _MOST_TICKS = 6, 8
_FEWEST_DECADES = 3
_MARGIN = 12.0  # between the scale and the lines for 0 and for infinity


class Sample(NamedTuple):
    tick: int  # its number on the axis
    name: str
    mark: Mark
    value: float
    allowed: float | None = None


class Point(NamedTuple):
    x: float
    y: float
    sample: Sample


class Chart(NamedTuple):
    points: list[Point]
    levels: list[tuple[float, str]]
    ticks: list[tuple[float, int]]
    allowed: str  # the points of a line
    width: float  # of a bar
    stretch: int  # how many samples each point is the worst of


def chart_of(samples: Sequence[Sample], infinity: str = "unbounded") -> Chart | None:
    """None for fewer than two samples."""
    if len(samples) < 2:
        return None
    stretch = -(-len(samples) // _MOST_POINTS)
    shown = [
        max(samples[start : start + stretch], key=lambda each: (each.mark.severity[0], each.value))
        for start in range(0, len(samples), stretch)
    ]
    values = [value for each in shown for value in (each.value, each.allowed) if value is not None]
    powers = [math.log10(value) for value in values if 0 < value < math.inf]
    low, high = math.floor(min(powers, default=-8)), math.floor(max(powers, default=-1)) + 1
    low = min(low, high - _FEWEST_DECADES)
    has_zero, has_infinity = 0 in values, any(not value < math.inf for value in values)
    top, bottom = _MARGIN * has_infinity, 100 - _MARGIN * has_zero

    def height(power: float) -> float:
        return round(bottom - (power - low) / (high - low) * (bottom - top), 2)

    def y_of(value: float) -> float:
        return 100 if value == 0 else height(math.log10(value)) if value < math.inf else 0

    points = [
        Point(round(100 * (place + 0.5) / len(shown), 2), y_of(each.value), each)
        for place, each in enumerate(shown)
    ]
    powers_shown = [power for power in range(low, high + 1) if power % ((low - high) // _MOST_LEVELS) == 0]
    levels = [(height(power), f"1e{power}" if power else "1") for power in powers_shown]
    return Chart(
        sorted(points, key=lambda each: each.sample.mark.status == ORIGIN),
        levels + [(100, "0")] * has_zero + [(0, infinity)] * has_infinity,
        [(each.x, each.sample.tick) for each in points[:: -(-len(points) // _MOST_TICKS)]],
        " ".join(f"{each.x},{y_of(each.sample.allowed)}" for each in points if each.sample.allowed),
        round(min(70 / len(shown), 6), 3),
        stretch,
    )
