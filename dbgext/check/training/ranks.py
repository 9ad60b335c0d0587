"""The finding that the ranks of a data-parallel job have drifted apart."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dbgext.check.training.finding import Finding, line_of, some_of
from dbgext.check.training.spans import Span, elements, statistics_key
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.runs.updates import Parameter


def _gradient(span: Span, line: Parameter) -> tuple[object, ...] | None:
    record = span.record(line.gradient)
    return statistics_key(record) if record and record.min != record.max else None


def _last_accumulation(span: Span) -> tuple[Record | None, bool]:
    """Return the last record of a parameter's gradient, and whether a collective follows it."""
    last = max(span.raw_gradients.values(), key=lambda each: each.seq, default=None)
    later = (each for each in span.calls if last and each.record.seq > last.seq)
    return last, any(each.operator.kind is Kind.COLLECTIVE and elements(each.record) > 1 for each in later)


def ranks_apart(spans: Mapping[int, Span]) -> Finding | None:
    """Return the finding for one update, given as each rank's span, if it leaves copies of a weight apart.

    Weights count as copies if all were equal at first, or if all get equal gradients.
    """
    (rank, span), *others = spans.items()
    for other_rank, other in others:
        assert span.update and other.update
        ours, theirs = span.update.parameters, other.update.parameters
        names = [
            name for name, line in ours.items() if name in theirs and line.checksum and not line.is_shard
        ]
        apart = [name for name in names if theirs[name].checksum not in (None, ours[name].checksum)]
        gradients = [(_gradient(span, ours[name]), _gradient(other, theirs[name])) for name in names]
        known = [one == another for one, another in gradients if one and another]
        began_equal = all(ours[name].first_checksum == theirs[name].first_checksum for name in names)
        if not (apart and (began_equal or (known and all(known)))):
            continue
        line, (record, is_reduced) = ours[apart[0]], _last_accumulation(span)
        subject = f"ranks {rank} and {other_rank} have different"
        if not began_equal:
            text, record = f"{subject} weights from the start, as in {some_of(apart)}", None
        elif all(known):
            text, record = f"{subject} weights, as in {some_of(apart)}", None
        else:
            text = f"{subject} gradients and weights, as in {some_of(apart)}"
            text += "" if is_reduced or not record else ": no all_reduce follows the last backward pass"
        source = line_of(record) if record else line.source
        return Finding("ranks_differ", text, line.name, line.step, source, True, record, rank)
    return None


def drifted_ranks(spans: Mapping[int, Sequence[Span]]) -> Finding | None:
    """Return the finding for the first update from which the ranks stay apart."""
    numbered = {rank: {one.update.number: one for one in own if one.update} for rank, own in spans.items()}
    shared = set.intersection(*(set(each) for each in numbered.values())) if len(numbered) > 1 else set()
    found = None
    for number in sorted(shared, reverse=True):
        earlier = ranks_apart({rank: own[number] for rank, own in numbered.items()})
        if earlier is None:
            break
        found = earlier
    return found
