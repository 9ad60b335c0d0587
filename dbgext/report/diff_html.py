"""The comparison of two runs, as one self-contained page."""

from __future__ import annotations

import base64
import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import pygments
import pygments.lexers
from pygments.formatters import HtmlFormatter
from pygments.util import ClassNotFound

from dbgext import __version__
from dbgext.compare.result import ORIGIN, Comparison, Pair
from dbgext.report.charts import depth_chart, escaped, suspect_figures
from dbgext.report.diff import headline, operator_number, overview_rows, place_text, suspect_rows
from dbgext.report.diff_data import pair_fields
from dbgext.tensor.view import shape_text

_ASSETS = Path(__file__).parent
_MOST_SUSPECTS = 3
_MOST_ROWS = 5000
_CONTEXT_LINES = 3
# A manifest may come from anyone and the page goes into bug reports, so it quotes nothing but code.
_SOURCE_SUFFIXES = frozenset({".py", ".c", ".cc", ".cpp", ".cxx", ".cu", ".cuh", ".h", ".hh", ".hpp", ".rs"})
_MEASURES = {
    "relative L2": "relative_l2",
    "cosine": "cosine",
    "max abs": "max_abs",
    "max ULPs": "max_ulps",
    "out of tolerance": "out_of_tolerance",
}


def _source_excerpt(source: str | None) -> str:
    name, _, number = (source or "").rpartition(":")
    try:
        path, line = Path(name).resolve(), int(number)
        if path.suffix not in _SOURCE_SUFFIXES or not path.is_file() or path.stat().st_size > 1 << 24:
            return ""
        lines = path.read_text("utf-8", "replace").split("\n")
        lexer = pygments.lexers.get_lexer_for_filename(path.name, stripnl=False)
    except (OSError, ValueError, RuntimeError, ClassNotFound):
        return ""
    if not 1 <= line <= len(lines):
        return ""
    first = max(1, line - _CONTEXT_LINES)
    formatter = HtmlFormatter(
        linenos="inline", linenostart=first, hl_lines=[line - first + 1], cssclass="source"
    )
    return str(pygments.highlight("\n".join(lines[first - 1 : line + _CONTEXT_LINES]), lexer, formatter))


def _facts(rows: Iterable[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{escaped(label)}</dt><dd>{escaped(text)}</dd>" for label, text in rows)
    return f"<dl>{items}</dl>" if items else ""


def _table(name: str, columns: Sequence[str], rows: Sequence[str], total: int) -> str:
    head = "".join(f'<th scope="col"><button>{column}</button></th>' for column in columns)
    cut = (
        f'<p class="key">{len(rows):,} of {total:,} rows; --csv gives them all.</p>'
        if len(rows) < total
        else ""
    )
    table = f'<table id="{name}"><thead><tr>{head}</tr></thead><tbody>{"".join(rows)}</tbody></table>'
    return f'<div class="scroll">{table}</div>{cut}'


def _text_cells(*texts: object) -> str:
    return "".join(f"<td>{'' if text is None else escaped(text)}</td>" for text in texts)


def _text_row(*texts: object) -> str:
    return f"<tr>{_text_cells(*texts)}</tr>"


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
        _number_cell(operator_number(pair)),
        _text_cells(
            pair.actual, pair.reference, shape_text(pair.result.actual_shape), fields["dtype"], pair.status
        ),
        *(_number_cell(fields[key], ".7f" if key == "cosine" else ".3g") for key in _MEASURES.values()),
    ]
    return f'<tr class="{pair.status}">{"".join(cells)}</tr>'


def _pairs_table(result: Comparison) -> str:
    """A run too long for a browser shows its origins and the stretch around the first."""
    middle = result.pairs.index(result.first) if result.first else 0
    start = max(0, min(middle - _MOST_ROWS // 2, len(result.pairs) - _MOST_ROWS))
    origins = set(result.origins[:100])
    shown = [
        pair for n, pair in enumerate(result.pairs) if start <= n < start + _MOST_ROWS or pair in origins
    ]
    has_ranks = result.pairs[0].rank is not None
    columns = ["rank"] * has_ranks + [
        "operator",
        "actual",
        "reference",
        "shape",
        "dtype",
        "status",
        *_MEASURES,
    ]
    return _table("pairs", columns, [_pair_row(pair, has_ranks) for pair in shown], len(result.pairs))


def _suspect(pair: Pair, result: Comparison) -> str:
    title = (
        "First wrong" if pair is result.first else "Largest jump" if pair is result.largest_jump else "Jump"
    )
    return (
        f'<section class="suspect"><h2>{title}: {escaped(place_text(pair))}</h2>'
        f"{_facts(suspect_rows(pair, result))}{_source_excerpt(pair.source)}"
        f"{suspect_figures(pair) if pair.basis == 'values' else ''}</section>"
    )


def _sections(result: Comparison) -> Iterable[str]:
    yield f'<h1 class="{result.verdict}">{escaped(headline(result))}</h1>'
    if result.first and result.first.evidence:
        yield f'<p class="lead"><b>{result.first.cause}</b>: {escaped(result.first.evidence[0])}</p>'
    yield _facts(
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
            for item in result.unmatched[:_MOST_ROWS]
        ]
        columns = ("run", "name", "operator", "shape", "why")
        yield "<h2>Unmatched</h2>" + _table("unmatched", columns, rows, len(result.unmatched))
    yield f'<p class="key">dbgext {__version__}</p>'


def comparison_html(result: Comparison) -> str:
    script = (_ASSETS / "diff.js").read_text("utf-8")
    highlighting = HtmlFormatter().get_style_defs(".source")  # type: ignore[no-untyped-call]
    style = highlighting + (_ASSETS / "diff.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    body = "\n".join(_sections(result))
    return (
        f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
        f'<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>dbgext diff: {result.verdict}</title><style>{style}</style></head>\n"
        f"<body>\n{body}\n<script>{script}</script></body></html>\n"
    )
