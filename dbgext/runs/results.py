"""A run's results: those that its recorder named, and those that follow from its graph."""

from __future__ import annotations

from dbgext.runs.graph import OUTPUT, VALUE, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.run import Run


def results_of(run: Run) -> list[Result]:
    """Return the results of one process, in the order in which they were made."""
    graph, records = run.graph, {each.seq: each for each in run}
    found = list(graph.results)
    unnamed = graph.step_outputs - {each.record for each in found}
    found += [Result(OUTPUT, seq, records[seq].step) for seq in sorted(unnamed)]
    if not graph.step_outputs:
        for operator in graph:
            is_idle = operator.displays or operator.kind is Kind.ALLOCATION
            if not (is_idle or any(map(graph.users, operator.outputs))):
                made = (records[seq] for seq in operator.outputs)
                found += [Result(VALUE, each.seq, each.step) for each in made if each.phase != "setup"]
    return sorted(found, key=lambda each: each.record)
