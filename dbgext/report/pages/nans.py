"""The page of `dbgext show`: where a run's first NaN or Inf was born."""

from __future__ import annotations

import contextlib
import math

from dbgext.report.pages.calls import call_of, excerpts_of, places_of
from dbgext.report.pages.charts import Sample, chart_of
from dbgext.report.pages.graph import graph_around
from dbgext.report.pages.marks import UNJUDGED, Mark
from dbgext.report.pages.modules import module_tree
from dbgext.report.pages.paths import ShortPaths
from dbgext.report.pages.pictures import Figure, figures_of
from dbgext.report.pages.render import render
from dbgext.report.run import earliest_finding
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.verdict.result import INHERITED, ORIGIN, SAME
from dbgext.verdict.side import Side

_MOST_INPUTS = 2


def _peak(record: Record) -> float:
    return math.inf if record.nan or record.inf else max(abs(record.min or 0), abs(record.max or 0))


def _mark(record: Record, is_found: bool) -> Mark:
    counts = [f"{count:,} {kind}" for kind, count in (("NaN", record.nan), ("Inf", record.inf)) if count]
    if counts or is_found:
        return Mark(ORIGIN if is_found else INHERITED, ", ".join(counts), math.inf)
    return Mark(UNJUDGED) if record.nan is None else Mark(SAME, "finite")


def _figures(side: Side, found: Record) -> list[Figure]:
    """Of the operator's inputs and its result, as far as their values were kept."""
    inputs = [each for each in side.inputs_of(found) or side.parents(found) if each is not found]
    shown = {f"Input {place}": each for place, each in enumerate(inputs[:_MOST_INPUTS])}
    figures = []
    for title, record in {**shown, found.name: found}.items():
        with contextlib.suppress(DbgextError):
            figures += figures_of({title: side.run.tensor(record)})
    return figures


def finding_html(run: Run) -> str:
    rank, finding = earliest_finding(run) or (min(run.ranks, default=None), None)
    side = Side(run if rank is None else run.ranks[rank])
    found = next((each for each in side.run if finding and each.seq == finding.seq), None)
    records = [each for each in side.subjects if each is not found and side.kind(each) is not Kind.VIEW]
    records = sorted([*records, *filter(None, [found])], key=lambda each: each.seq)
    marks = {each.seq: _mark(each, each is found) for each in records}
    everything = [each for part in (run, *run.ranks.values()) for each in part]
    measured = [each for each in everything if each.nan is not None]
    if not (finding or measured):
        raise DbgextError(f"{run.path} holds no values to look for NaNs in", "leave out --html")
    return render(
        "nans.html",
        ShortPaths(
            [run.path], everything, [finding.source.rpartition(":")[0]] if finding and finding.source else ()
        ),
        run=run,
        rank=rank,
        finding=finding,
        found=found,
        measured=len(measured),
        unmeasured=sum(each.nan is None and not each.uninitialized for each in everything),
        nonfinite=sum(bool(each.nan or each.inf) for each in measured),
        graph=found and graph_around(side, found, marks),
        call=found and call_of(side, found),
        excerpts=excerpts_of(
            places_of(found) if found else [("Source", finding.source if finding else None)]
        ),
        figures=_figures(side, found) if found else [],
        peaks=chart_of(
            [
                Sample(
                    side.numbers.get(each.call, each.operator_number), each.name, marks[each.seq], _peak(each)
                )
                for each in records
                if each.nan is not None
            ],
            "NaN, Inf",
        ),
        tree=module_tree(((each, marks[each.seq]) for each in records), found),
    )
