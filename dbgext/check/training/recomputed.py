"""The finding that checkpointing has run a random operator again with other numbers."""

from __future__ import annotations

import collections

from dbgext.check.training.finding import Finding, line_of
from dbgext.check.training.spans import Call, Pass, Span, statistics_key
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record


def _passes_what_was_dropped(span: Span, gradient: Record, dropout: Call) -> bool:
    given = span.record(dropout.operator.inputs[0].producer)
    records = (gradient, dropout.record, given)
    if not (given and given.shape == gradient.shape and all(each and each.has_values for each in records)):
        return False
    passed, kept, values = (span.run.load(each) != 0 for each in (gradient, dropout.record, given))
    return bool((passed & values & ~kept).any())


def _other_draw(span: Span, one: Pass) -> Record | None:
    drawn = collections.defaultdict(list)
    for call in (each for each in one.forward if each.operator.kind is Kind.RANDOM):
        drawn[call.record.name, call.record.source, call.record.shape].append(call)
    # A recomputation may stop inside its last operator, which then has no record, but its mask is used.
    calls = range(one.backward[0].operator.call, one.backward[-1].operator.call)
    is_cut_short = bool(drawn) and any(each.call in calls for each in span.unfinished)
    for _, record in one.backward:
        before = drawn.get((record.name, record.source, record.shape), ())
        if before and all(statistics_key(each.record) != statistics_key(record) for each in before):
            return record
        before = (
            drawn.get((record.forward or "", record.forward_source, record.shape), ()) if is_cut_short else ()
        )
        if before and all(
            "dropout" in each.name and _passes_what_was_dropped(span, record, each) for each in before
        ):
            return before[-1].record
    return None


def recomputed_differently(span: Span) -> Finding | None:
    for one in span.passes:
        if record := _other_draw(span, one):
            what = (
                "dropout drew another mask" if "dropout" in record.op else f"{record.op} drew other numbers"
            )
            text = f"the recomputed {what} than in the forward pass"
            return Finding("recomputed", text, record.name, record.step, line_of(record), True, record)
    return None
