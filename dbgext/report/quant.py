"""The analysis of quantisation scales, as a short text that leads with the answer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from dbgext.analyses.quant.calibration import Outcome
from dbgext.analyses.quant.distribution import BULK_PERCENT
from dbgext.analyses.quant.result import Analysis, Entry
from dbgext.analyses.quant.survey import percent, scale_text
from dbgext.support.errors import printable
from dbgext.support.wording import counted, first_few
from dbgext.tensor.view import shape_text

SCALE_COLUMNS = ("scale from", "type", "scale", "zero point", "clipped", "codes used", "SQNR dB")
_MOST_DETAILED = 3
_MOST_ROWS = 30


def entry_name(entry: Entry) -> str:
    record = entry.record
    rank = "" if entry.rank is None else f"rank {entry.rank}, "
    step = f"step {record.step}, " if record.step and entry.float_record else ""
    number = f" (operator {record.operator_number})" if entry.has_namesake else ""
    return f"{rank}{step}{record.name}{number}"


def _error_text(error: float | None) -> str:
    return "unknown" if error is None else percent(error) if math.isfinite(error) else "unbounded"


def headline(analysis: Analysis) -> str:
    entries, flagged = analysis.entries, analysis.flagged
    total = counted(len(entries), "layer" if analysis.quantised_path else "tensor")
    text = f"findings in {len(flagged):,} of {total}" if flagged else f"fits: no findings in {total}"
    text += f" ({len(analysis.unmatched):,} more went unpaired)" if analysis.unmatched else ""
    if analysis.quantised_path and entries[0].own_error:
        return f"{text}; {entry_name(entries[0])} adds the most error, {_error_text(entries[0].own_error)}"
    return text


def fact_rows(entry: Entry) -> list[tuple[str, str]]:
    record, data = entry.record, entry.survey.data
    outliers = f"{data.outliers:,}; {BULK_PERCENT}% of the magnitudes other than 0 are within {data.bulk:.4g}"
    rows = [
        *entry.findings,
        ("source", record.source),
        ("paired with", entry.float_record and entry.float_record.name),
        ("tensor", f"{record.dtype} {shape_text(record.shape or ())}"),
        ("range", f"{data.low:.6g} to {data.high:.6g}, {data.sign}" if data.finite else "no finite values"),
        ("outliers", outliers if data.bulk else None),
        ("left out", f"{data.nan:,} NaN, {data.inf:,} Inf" if data.nan or data.inf else None),
    ]
    if entry.float_record:
        rows.append(("error", f"{_error_text(entry.own_error)} its own, {_error_text(entry.error)} in all"))
    return [(label, text) for label, text in rows if text]


def _sqnr_text(outcome: Outcome | None) -> str:
    return "" if outcome is None else f"{outcome.sqnr:.1f}" if outcome.error else "exact"


def _outcome_cells(outcome: Outcome | None) -> list[str]:
    if outcome is None:
        return [""] * 5
    scheme = outcome.scheme
    used = "" if outcome.codes_used is None else str(outcome.codes_used)
    return [scale_text(scheme), str(scheme.zero_point), percent(outcome.clipped), used, _sqnr_text(outcome)]


def scale_rows(entry: Entry) -> list[list[str]]:
    survey = entry.survey
    in_use = {f"in use ({entry.scale_from})": survey.in_use} if survey.in_use else {}
    return [
        [method, outcome.scheme.code_type, *_outcome_cells(outcome)]
        for method, outcome in {**in_use, **survey.calibrated}.items()
    ]


def overview_columns(analysis: Analysis) -> list[str]:
    if analysis.quantised_path:
        return ["layer", "own error", "in all", "scale from", *SCALE_COLUMNS[2:], "findings"]
    methods = ["max dB", "per-channel dB", "percentile dB", "KL dB", "given dB"]
    return ["tensor", "min", "max", "outliers", "max scale", *methods, "findings"]


def overview_row(entry: Entry) -> list[str]:
    survey, data = entry.survey, entry.survey.data
    if entry.float_record:
        errors = map(_error_text, (entry.own_error, entry.error))
        cells = [*errors, entry.scale_from or "", *_outcome_cells(survey.in_use)]
    else:
        outcomes = [*map(survey.calibrated.get, ("max", "per-channel", "percentile", "kl")), survey.in_use]
        cells = [f"{data.low:.4g}", f"{data.high:.4g}", str(data.outliers), _outcome_cells(outcomes[0])[0]]
        cells += map(_sqnr_text, outcomes)
    return [entry_name(entry), *cells, ", ".join(finding.kind for finding in entry.findings)]


def remarks(analysis: Analysis) -> list[str]:
    names = [record.name for record in analysis.unmatched]
    unmatched = f"no float tensor was found for {first_few(names)}; the next layer may carry their error"
    return [*analysis.notes, *([unmatched] if names else [])]


def leading(analysis: Analysis, most: int) -> list[Entry]:
    """In their own order, but those with findings are the last to be cut."""
    kept = set(sorted(analysis.entries, key=lambda entry: not entry.findings)[:most])
    return [entry for entry in analysis.entries if entry in kept]


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Without the columns that no row fills."""
    filled = [list(map(printable, cells)) for cells in zip(columns, *rows) if any(cells[1:])]
    widths = [max(map(len, cells)) for cells in filled]
    for row in zip(*filled):
        cells = [
            text.ljust(width) if place == 0 or column[0] == "findings" else text.rjust(width)
            for place, (text, width, column) in enumerate(zip(row, widths, filled))
        ]
        yield f"  {'  '.join(cells)}".rstrip()


def analysis_text(analysis: Analysis) -> str:
    entries, lines = analysis.entries, [printable(headline(analysis))]
    for entry in entries if len(entries) == 1 else analysis.flagged[:_MOST_DETAILED]:
        lines += ["", printable(entry_name(entry))]
        lines += [f"  {label:13}{printable(text)}" for label, text in fact_rows(entry)]
        lines += ["", *_table(SCALE_COLUMNS, scale_rows(entry))]
    if len(entries) > 1:
        shown = leading(analysis, _MOST_ROWS)
        lines += ["", *_table(overview_columns(analysis), list(map(overview_row, shown)))]
        if len(shown) < len(entries):
            lines.append(f"  and {len(entries) - len(shown):,} more; --json lists them all")
    if notes := remarks(analysis):
        lines += ["", *(f"note: {printable(note)}" for note in notes)]
    return "\n".join(lines)
