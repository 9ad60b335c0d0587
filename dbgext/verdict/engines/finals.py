"""The reference's final results, which an engine has to be seen to make."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from dbgext.runs.graph import OUTPUT, Result
from dbgext.runs.record import Record
from dbgext.verdict.engines.units import first_in_its_order
from dbgext.verdict.side import Side, dtype_of, size_of, walk

_MOST_OPERATORS = 64


def reached_from(starts: Iterable[Record], step: Callable[[Record], Sequence[Record]]) -> set[int]:
    """Return the seq of all that some tensors lead to within their steps, along edges in one direction."""
    pending = list(starts)
    found: set[int] = set()
    for record in pending:
        new = [each for each in step(record) if each.seq not in found and each.step == record.step]
        found.update(each.seq for each in new)
        pending += new
    return found


def _sums_up(side: Side, record: Record, results: Collection[int]) -> bool:
    """Return whether a result is a loss or a choice, which is computed from others with no weight."""
    ends, between = walk(record, side.parents, lambda each: each.seq in results, _MOST_OPERATORS)
    has_weights = any(one.is_weight for each in (record, *between) for one in side.given(each))
    return (size_of(record) == 1 or not dtype_of(record).eps) and bool(ends) and not has_weights


def finals_of(side: Side) -> dict[int, Result]:
    """Return the outputs from which no other is computed, by the seq of the first tensor that holds each.

    A program with no model has the last result of each step instead.
    """
    outputs = [each for each in side.results if each.kind == OUTPUT]
    results = outputs or {each.step: each for each in side.results}.values()
    holders = ((first_in_its_order(side, side.record(each.record)), each) for each in results)
    found = {holder.seq: each for holder, each in holders if holder.step == each.step}
    found = {seq: each for seq, each in found.items() if not _sums_up(side, side.record(seq), found)}
    earlier = reached_from(map(side.record, found), side.parents)
    return {seq: each for seq, each in found.items() if seq not in earlier}
