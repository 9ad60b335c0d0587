"""The page of `dbgext quant`."""

from __future__ import annotations

import math
from typing import NamedTuple

from dbgext.analyses.quant.result import Analysis, Entry
from dbgext.report import quant
from dbgext.report.pages.paths import ShortPaths
from dbgext.report.pages.render import MOST_ROWS, render

_MOST_PLOTTED = 60


class Bar(NamedTuple):
    """Places and sizes are in percent."""

    x: float
    width: float
    label: str
    is_flagged: bool
    height: float = 0.0


class Histogram(NamedTuple):
    bars: list[Bar]  # of the float values
    spans: dict[str, Bar]  # the range that each scale covers
    ends: tuple[float, float]


def _histogram(entry: Entry) -> Histogram | None:
    survey, data = entry.survey, entry.survey.data
    extent = data.high - data.low
    if not (survey.calibrated and 0 < extent < math.inf):
        return None
    spans = {
        method: each.scheme.span for method, each in survey.calibrated.items() if method != "per-channel"
    }
    covered = entry.scheme.span if entry.scheme else (-math.inf, math.inf)
    spans = {"in use": covered, **spans} if entry.scheme else spans
    # A range far wider than the data runs off the edge, so that the data keeps its shape.
    low = max(min(data.low, *(span[0] for span in spans.values())), data.low - extent)
    high = min(max(data.high, *(span[1] for span in spans.values())), data.high + extent)

    def bar(start: float, stop: float, label: str, is_flagged: bool, height: float = 0.0) -> Bar:
        left, right = (100 * min(max((value - low) / (high - low), 0), 1) for value in (start, stop))
        return Bar(round(left, 2), round(right - left, 2), label, is_flagged, round(height, 1))

    counts, bars = data.histogram.tolist(), []
    for place, count in enumerate(counts):
        start, stop = (data.low + extent * (edge / len(counts)) for edge in (place, place + 1))
        is_clipped = not covered[0] <= (start + stop) / 2 <= covered[1]
        height = 100 * math.log1p(count) / math.log1p(max(counts))
        bars += [bar(start, stop, f"{count:,} from {start:.4g}", is_clipped, height)] if count else []
    ranges = {
        method: bar(start, stop, f"{start:.4g} to {stop:.4g}", method == "in use" and bool(entry.findings))
        for method, (start, stop) in spans.items()
    }
    return Histogram(bars, ranges, (low, high))


def analysis_html(analysis: Analysis) -> str:
    listed, plotted = (quant.leading(analysis, most) for most in (MOST_ROWS, _MOST_PLOTTED))
    runs = filter(None, (analysis.float_path, analysis.quantised_path))
    return render(
        "quant.html",
        ShortPaths(runs, (entry.record for entry in plotted)),
        analysis=analysis,
        verdict=analysis.verdict,
        summary=quant.headline(analysis).removeprefix("fits: "),
        quant=quant,
        listed=listed,
        plotted=[(each, _histogram(each)) for each in sorted(plotted, key=lambda each: not each.findings)],
    )
