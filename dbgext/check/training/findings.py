"""All that is wrong with a run and shows without a reference or saved values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dbgext.check.training.finding import Finding, line_of
from dbgext.check.training.parameters import parameter_findings
from dbgext.check.training.ranks import drifted_ranks
from dbgext.check.training.recomputed import recomputed_differently
from dbgext.check.training.spans import Span, spans_of
from dbgext.check.training.stale import stale_weight
from dbgext.check.training.unwritten import unwritten_memory
from dbgext.runs.kinds import Kind
from dbgext.runs.miscompiled import faults_of_compiler
from dbgext.runs.results import results_of
from dbgext.runs.run import Run


def _of_process(run: Run, spans: Sequence[Span]) -> Iterator[Finding]:
    records = spans[0].records
    yield from unwritten_memory(run, records, [records[each.record] for each in results_of(run)])
    for record, text in faults_of_compiler(run):
        name = str(record.scope or record.name)
        yield Finding("miscompiled", text, name, record.step, line_of(record), True, record)
    for found in (map(stale_weight, spans[1:], spans), map(recomputed_differently, spans)):
        yield from filter(None, [next(filter(None, found), None)])
    if run.updates and not run.has_missed_operators:
        yield from parameter_findings(spans[:-1])


def _is_a_rank(part: Run) -> bool:
    """A process that no launcher has numbered is one if it takes part in collectives."""
    return part.part_kind == "rank" or any(each.kind is Kind.COLLECTIVE for each in part.graph)


def findings_in(run: Run) -> list[Finding]:
    """Return the certain ones first. What all ranks share is listed once."""
    parts: dict[int | None, Run] = dict(run.ranks.items()) if run.ranks else {None: run}
    spans = {rank: spans_of(part) for rank, part in parts.items()}
    job = {rank: spans[rank] for rank, part in run.ranks.items() if part.updates and _is_a_rank(part)}
    found = {(each.kind, each.name): each for each in filter(None, [drifted_ranks(job)])}
    for rank, part in parts.items():
        for each in _of_process(part, spans[rank]):
            found.setdefault((each.kind, each.name), each._replace(rank=rank))
    return sorted(found.values(), key=lambda each: (not each.is_certain, each.step))
