"""The analysis of quantisation scales, as one self-contained page with histograms."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from dbgext.quant.result import Analysis, Entry
from dbgext.report import quant
from dbgext.report.page import MOST_ROWS, asset, escaped, facts, page, table, text_cells

_MOST_PLOTTED = 60
_WIDTH, _HEIGHT, _SPAN_HEIGHT, _LEFT = 420, 100, 15, 68
_STYLE = """
th { cursor: auto; }
td { min-width: 0; font-variant-numeric: tabular-nums; }
td + td { white-space: nowrap; }
.pair { display: flex; flex-wrap: wrap; align-items: start; gap: 12px; }
.pair td { white-space: nowrap; }
.values { flex: 1 1 340px; max-width: 520px; font-size: 11px; fill: var(--quiet); }
.values .clipped, .values .flagged { fill: var(--origin); }
.values .span { fill: #9db7d5; }
"""


def _row(cells: Sequence[str], is_flagged: bool = False) -> str:
    opening = '<tr class="origin">' if is_flagged else "<tr>"
    return f"{opening}{text_cells(*cells)}</tr>"


def _histogram(entry: Entry) -> str:
    """The float values, and under them the range that each scale covers."""
    survey, data = entry.survey, entry.survey.data
    spans = {
        method: each.scheme.span for method, each in survey.calibrated.items() if method != "per-channel"
    }
    covered = entry.scheme.span if entry.scheme else (-math.inf, math.inf)
    spans = {"in use": covered, **spans} if entry.scheme else spans
    # A range far wider than the data runs off the edge, so that the data keeps its shape.
    extent = data.high - data.low
    low = max(min(data.low, *(span[0] for span in spans.values())), data.low - extent)
    high = min(max(data.high, *(span[1] for span in spans.values())), data.high + extent)

    def x_of(value: float) -> float:
        return _LEFT + min(max((value - low) / (high - low), 0), 1) * (_WIDTH - _LEFT - 24)

    counts, parts = data.histogram.tolist(), []
    for place, count in enumerate(counts):
        start, stop = (data.low + extent * (edge / len(counts)) for edge in (place, place + 1))
        height = _HEIGHT * math.log1p(count) / math.log1p(max(counts))
        style = "" if covered[0] <= (start + stop) / 2 <= covered[1] else ' class="clipped"'
        if count:
            parts.append(
                f'<rect{style} x="{x_of(start):.1f}" y="{_HEIGHT - height:.1f}" height="{height:.1f}" '
                f'width="{x_of(stop) - x_of(start):.1f}"><title>{count:,} from {start:.4g}</title></rect>'
            )
    parts += [
        f'<text x="{x_of(value):.0f}" y="{_HEIGHT + 13}" text-anchor="middle">{value:.3g}</text>'
        for value in (data.low, data.high)
    ]
    y = _HEIGHT + 22
    for method, (start, stop) in spans.items():
        style = "flagged" if method == "in use" and entry.findings else "span"
        parts.append(
            f'<text x="{_LEFT - 8}" y="{y + 8}" text-anchor="end">{method}</text><rect class="{style}" '
            f'x="{x_of(start):.1f}" y="{y}" width="{max(x_of(stop) - x_of(start), 1):.1f}" height="8">'
            f"<title>{start:.4g} to {stop:.4g}</title></rect>"
        )
        y += _SPAN_HEIGHT
    frame = f'viewBox="0 0 {_WIDTH} {y}" role="img" aria-label="Histogram"'
    return f'<svg class="values" {frame}>{"".join(parts)}</svg>'


def _section(entry: Entry) -> str:
    data, pictures = entry.survey.data, ""
    if entry.survey.calibrated:
        histogram = _histogram(entry) if 0 < data.high - data.low < math.inf else ""
        scales = table(quant.SCALE_COLUMNS, map(_row, quant.scale_rows(entry)))
        pictures = f'<div class="pair">{histogram}{scales}</div>'
    title = escaped(quant.entry_name(entry))
    return f"<section><h2>{title}</h2>{facts(quant.fact_rows(entry))}{pictures}</section>"


def _sections(analysis: Analysis) -> Iterator[str]:
    style = "different" if analysis.flagged else "same"
    yield f'<h1 class="{style}">{escaped(quant.headline(analysis))}</h1>'
    paths = {"float": analysis.float_path, "quantised": analysis.quantised_path}
    notes = [("note", note) for note in quant.remarks(analysis)]
    yield facts([*((label, path) for label, path in paths.items() if path), *notes])
    listed, plotted = (quant.leading(analysis, most) for most in (MOST_ROWS, _MOST_PLOTTED))
    rows = (_row(quant.overview_row(entry), bool(entry.findings)) for entry in listed)
    yield table(quant.overview_columns(analysis), rows)
    yield (
        f'<p class="key">{len(listed):,} of {len(analysis.entries):,} are listed, and {len(plotted)} drawn. '
        "Histograms show the float values on a logarithmic height, in red where the scale in use clips "
        "them. The bars below each are the ranges that the codes cover.</p>"
    )
    yield from map(_section, sorted(plotted, key=lambda entry: not entry.findings))


def analysis_html(analysis: Analysis) -> str:
    return page(f"dbgext quant: {analysis.verdict}", _sections(analysis), asset("diff.css") + _STYLE)
