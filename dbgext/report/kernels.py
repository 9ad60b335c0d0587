"""oneDNN's verbose logs, listed and compared."""

from __future__ import annotations

from collections.abc import Iterator

from dbgext.runs.run import Run
from dbgext.support.errors import printable
from dbgext.support.wording import aligned, counted
from dbgext.verdict.result import Comparison, Pair


def primitive_lines(run: Run) -> Iterator[str]:
    rows = [("seq", "primitive", "implementation", "problem", "layouts")]
    rows += [
        (str(each.seq), each.op, each.implementation or "", each.extra["problem"], each.layout or "")
        for each in run
    ]
    yield from aligned(rows, 56)
    yield counted(len(run), "primitive") + ("" if run.complete else "; the log is INCOMPLETE:")
    yield from (printable(f"  {gap}") for gap in run.gaps)


def _place(pair: Pair) -> str:
    return f"primitive {pair.actual_record.seq}, {pair.op} {pair.actual_record.extra['problem']}"


def kernel_headline(result: Comparison) -> str:
    if result.first:
        return f"different: first at {_place(result.first)}"
    if result.incomplete:
        return f"different: the paired primitives agree, but {result.incomplete[0]}"
    return f"same: the implementations and layouts of {counted(len(result.pairs), 'primitive')}"


def kernel_rows(pair: Pair, result: Comparison) -> list[tuple[str, str]]:
    rows = [("differs in" if not place else "", text) for place, text in enumerate(pair.evidence)]
    differing = [each for each in result.pairs if not each.same]
    # A reorder only prepares the layout that the next kernel asked for.
    computing = next((each for each in differing if each.op != "reorder"), None)
    if pair is result.first and computing and computing is not pair:
        rows += [("first to compute", _place(computing)), *(("", text) for text in computing.evidence)]
    return [*rows, ("primitives", f"{len(differing):,} of {len(result.pairs):,} differ")]
