"""The page of `dbgext check`."""

from __future__ import annotations

from dbgext.check.replay.checking import computes
from dbgext.check.replay.result import Check
from dbgext.report.check import (
    answer,
    caveats,
    coverage,
    fault_facts,
    fault_row,
    finding_text,
    loss_text,
    nonfinite_text,
    place,
)
from dbgext.report.diff import error_text
from dbgext.report.pages.calls import call_of, excerpts_of, places_of
from dbgext.report.pages.graph import graph_around
from dbgext.report.pages.marks import Mark
from dbgext.report.pages.modules import module_tree
from dbgext.report.pages.paths import ShortPaths
from dbgext.report.pages.render import MOST_ROWS, render
from dbgext.report.source import stack_of
from dbgext.runs.run import Run
from dbgext.verdict.result import ORIGIN, SAME
from dbgext.verdict.side import Side


def _marks(check: Check, side: Side, rank: int | None) -> dict[int, Mark]:
    """An operator is drawn as sound only if none of its calls was skipped."""
    skipped = {op for skip in check.skips for op in skip.ops}
    marks = {
        record.seq: Mark(SAME, "sound")
        for record in side.subjects
        if (maker := side.operator(record)) and computes(maker) and maker.op not in skipped
        if record.phase != "setup"
    }
    for fault in (each for each in check.faults + check.remarks if each.rank == rank):
        maker = side.operator(fault.record)
        for seq in maker.outputs if maker else ():
            marks.pop(seq, None)
        marks[fault.record.seq] = Mark(ORIGIN, error_text(fault.relative_l2), fault.relative_l2)
    return marks


def check_html(check: Check, run: Run) -> str:
    first = check.faults[0] if check.faults else None
    rank = first.rank if first else min(run.ranks, default=None)
    side = Side(run if rank is None else run.ranks[rank])
    marks = _marks(check, side, rank)
    return render(
        "check.html",
        ShortPaths([check.path], (each for part in (run, *run.ranks.values()) for each in part)),
        check=check,
        verdict=check.verdict,
        answer=answer(check),
        first=first,
        rank=rank,
        coverage=coverage(check),
        facts=first and fault_facts(first),
        graph=first and graph_around(side, first.record, marks),
        call=first and call_of(side, first.record),
        excerpts=excerpts_of(places_of(first.record) if first else ()),
        tree=module_tree(
            ((each, marks[each.seq]) for each in side.run if each.seq in marks),
            first.record if first else None,
        ),
        faults=[fault_row(check, each) for each in check.faults[:MOST_ROWS]],
        remarks=[fault_row(check, each) for each in check.remarks[:MOST_ROWS]],
        findings=[
            *((finding_text(check, each), each.source or "-") for each in check.findings),
            *((nonfinite_text(check, each), place(each.onset.record)) for each in check.nonfinite),
        ][:MOST_ROWS],
        losses=[
            (loss_text(each), place(each.record), next((line.code for line in stack_of(each.record)), ""))
            for each in check.losses[:MOST_ROWS]
        ],
        caveats=list(caveats(check)),
    )
