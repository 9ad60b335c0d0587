"""What `check` found, as one self-contained page."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from dbgext.replay.result import Check
from dbgext.report.check import caveats, coverage, fault_facts, fault_row, headline, loss_text, place
from dbgext.report.page import MOST_ROWS, asset, escaped, facts, page, table, text_cells
from dbgext.report.source import stack_of
from dbgext.runs.record import Record


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return table(headings, (f"<tr>{text_cells(*row)}</tr>" for row in rows))


def _code(record: Record) -> str:
    return next((line.code for line in stack_of(record)), "")


def _sections(check: Check) -> Iterator[str]:
    yield f'<h1 class="{"origin" if check.faults else "same"}">{escaped(headline(check))}</h1>'
    yield f'<p class="lead">{escaped(check.path)}: {coverage(check)}</p>'
    if check.faults:
        first = check.faults[0]
        yield facts([*((line.place, line.code) for line in stack_of(first.record)), *fault_facts(first)])
        yield "<h2>Wrong operators, each for its own inputs</h2>"
        faults = (fault_row(check, each) for each in check.faults[:MOST_ROWS])
        yield _table(("Operator", "Step", "Cause", "Relative L2", "Source"), faults)
    if check.losses:
        yield "<h2>Where the program's own formula loses digits</h2>"
        rows = (
            (loss_text(each), place(each.record), _code(each.record)) for each in check.losses[:MOST_ROWS]
        )
        yield _table(("Subtraction", "Source", "Code"), rows)
    if items := "".join(f"<li>{escaped(each)}</li>" for each in caveats(check)):
        yield f"<h2>Not checked</h2><ul>{items}</ul>"


def check_html(check: Check) -> str:
    return page(f"dbgext check: {check.verdict}", _sections(check), asset("diff.css"))
