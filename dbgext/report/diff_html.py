"""The comparison of two runs, as one self-contained page."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import pygments
import pygments.lexers
from pygments.formatters import HtmlFormatter
from pygments.util import ClassNotFound

from dbgext.report.charts import depth_chart, suspect_figures
from dbgext.report.diff import headline, overview_rows, place_text, suspect_rows
from dbgext.report.diff_data import pair_fields
from dbgext.report.page import MOST_ROWS, asset, escaped, facts, page, table, text_cells
from dbgext.report.source import place_of, quotable_lines
from dbgext.tensor.view import shape_text
from dbgext.verdict.result import ORIGIN, Comparison, Pair

_MOST_SUSPECTS = 3
_CONTEXT_LINES = 3
_MEASURES = {
    "relative L2": "relative_l2",
    "cosine": "cosine",
    "max abs": "max_abs",
    "max ULPs": "max_ulps",
    "out of tolerance": "out_of_tolerance",
}


def _source_excerpt(source: str | None) -> str:
    file, line = place_of(source) or ("", 0)
    first = max(1, line - _CONTEXT_LINES)
    lines = quotable_lines(file, first, line + _CONTEXT_LINES)
    if not first <= line < first + len(lines):
        return ""
    try:
        lexer = pygments.lexers.get_lexer_for_filename(file, stripnl=False)
    except ClassNotFound:
        lexer = pygments.lexers.get_lexer_by_name("cpp", stripnl=False)
    formatter = HtmlFormatter(
        linenos="inline", linenostart=first, hl_lines=[line - first + 1], cssclass="source"
    )
    return str(pygments.highlight("\n".join(lines), lexer, formatter))


def _table(name: str, columns: Sequence[str], rows: Sequence[str], total: int) -> str:
    cut = f'<p class="key">{len(rows):,} of {total:,} rows; --csv gives them all.</p>'
    return table((f"<button>{column}</button>" for column in columns), rows, name) + cut * (len(rows) < total)


def _text_row(*texts: object) -> str:
    return f"<tr>{text_cells(*texts)}</tr>"


def _number_cell(value: float | None, style: str = ".3g") -> str:
    if value is None or not math.isfinite(value):
        return '<td class="number" data-value="Infinity"></td>'
    return (
        f'<td class="number" data-value="{value!r}">{value:{"," if isinstance(value, int) else style}}</td>'
    )


def _pair_row(pair: Pair, has_ranks: bool) -> str:
    fields = pair_fields(pair)
    cells = [
        _number_cell(pair.rank) if has_ranks else "",
        _number_cell(pair.actual_record.operator_number),
        text_cells(
            pair.actual, pair.reference, shape_text(pair.result.actual_shape), fields["dtype"], pair.status
        ),
        *(_number_cell(fields[key], ".7f" if key == "cosine" else ".3g") for key in _MEASURES.values()),
    ]
    return f'<tr class="{pair.status}">{"".join(cells)}</tr>'


def _pairs_table(result: Comparison) -> str:
    """A run too long for a browser shows its origins and the stretch around the first."""
    middle = result.pairs.index(result.first) if result.first else 0
    start = max(0, min(middle - MOST_ROWS // 2, len(result.pairs) - MOST_ROWS))
    origins = set(result.origins[:100])
    shown = [pair for n, pair in enumerate(result.pairs) if start <= n < start + MOST_ROWS or pair in origins]
    has_ranks = result.pairs[0].rank is not None
    columns = ["operator", "actual", "reference", "shape", "dtype", "status", *_MEASURES]
    columns = ["rank"] * has_ranks + columns
    return _table("pairs", columns, [_pair_row(pair, has_ranks) for pair in shown], len(result.pairs))


def _suspect(pair: Pair, result: Comparison) -> str:
    title = (
        "First wrong" if pair is result.first else "Largest jump" if pair is result.largest_jump else "Jump"
    )
    return (
        f'<section class="suspect"><h2>{title}: {escaped(place_text(pair))}</h2>'
        f"{facts(suspect_rows(pair, result))}{_source_excerpt(pair.source)}"
        f"{suspect_figures(pair) if pair.basis == 'values' else ''}</section>"
    )


def _sections(result: Comparison) -> Iterable[str]:
    yield f'<h1 class="{result.verdict}">{escaped(headline(result))}</h1>'
    if result.first and result.first.evidence:
        yield f'<p class="lead"><b>{result.first.cause}</b>: {escaped(result.first.evidence[0])}</p>'
    yield facts(
        [("actual", result.actual_path), ("reference", result.reference_path), *overview_rows(result)]
    )
    rank = (result.first or result.pairs[0]).rank
    charted = [
        p for p in result.pairs if p.rank == rank and (p.status == ORIGIN or p.actual_record.role == "output")
    ]
    if len(charted) > 1:
        yield f"<h2>Error against depth{'' if rank is None else f', rank {rank}'}</h2>{depth_chart(charted)}"
        yield (
            '<p class="key">Relative L2 error by operator: <i class="same"></i> agrees, '
            '<i class="origin"></i> made an error, <i class="inherited"></i> inherited one. '
            "The dashed line is what rounding explains.</p>"
        )
    suspects = dict.fromkeys(
        filter(None, (result.first, result.largest_jump, *result.origins[:_MOST_SUSPECTS]))
    )
    yield from (_suspect(pair, result) for pair in list(suspects)[:_MOST_SUSPECTS])
    if result.environment:
        rows = [_text_row(*(text or "none" for text in item)) for item in result.environment]
        yield "<h2>Environment differences</h2>" + _table(
            "environment", ("what", "actual", "reference"), rows, len(rows)
        )
    yield "<h2>Pairs</h2>" + _pairs_table(result)
    if result.unmatched:
        rows = [
            _text_row(item.side, item.name, item.record.op, shape_text(item.record.shape or ()), item.reason)
            for item in result.unmatched[:MOST_ROWS]
        ]
        columns = ("run", "name", "operator", "shape", "why")
        yield "<h2>Unmatched</h2>" + _table("unmatched", columns, rows, len(result.unmatched))


def comparison_html(result: Comparison) -> str:
    highlighting = HtmlFormatter().get_style_defs(".source")  # type: ignore[no-untyped-call]
    style = highlighting + asset("diff.css")
    return page(f"dbgext diff: {result.verdict}", _sections(result), style, asset("diff.js"))
