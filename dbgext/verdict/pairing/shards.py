"""A rank against a run with fewer ranks: where its shards lie, and which tensors are only terms of a sum."""

from __future__ import annotations

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.pairing.windows import Offsets
from dbgext.verdict.side import Side


def _number(side: Side, key: str, default: int) -> int:
    number = side.run.info.get(key)
    return number if isinstance(number, int) and number >= default else default


def are_sharded(ours: Side, theirs: Side) -> bool:
    return _number(ours, "world_size", 1) > _number(theirs, "world_size", 1)


def _own_part(ours: Side, theirs: Side) -> tuple[int, int]:
    """Its number, and how many there are."""
    parts = _number(ours, "world_size", 1) // _number(theirs, "world_size", 1)
    return _number(ours, "rank", 0) % parts, parts


def shard_offsets(ours: Side, theirs: Side) -> Offsets:
    """Of an axis that is split among all the ranks, rank N has part N. Other splits are found by value."""
    own, parts = _own_part(ours, theirs)
    lengths = {length for record in ours.subjects for length in (1, *(record.shape or ())) if length}
    return tuple(((length, length * parts), length * own) for length in sorted(lengths)) if parts > 1 else ()


def reduction_of(side: Side, record: Record) -> str | None:
    """Such as "sum", if a collective that combines the ranks' values made the record."""
    operator = side.operator(record)
    name = operator.arguments.get("reduce_op") if operator and operator.kind is Kind.COLLECTIVE else None
    return name if isinstance(name, str) else None


def partial_results(side: Side) -> set[int]:
    """The seq of each tensor that goes into such a collective, whose own result stands for it."""
    partial = set()
    pending = [
        each for record in side.subjects if reduction_of(side, record) for each in side.parents(record)
    ]
    while pending:
        record = pending.pop()
        if record.seq not in partial and side.kind(record) is not Kind.COLLECTIVE:
            partial.add(record.seq)
            if side.moves(record):
                pending += side.parents(record)
            elif side.kind(record) is Kind.ELEMENTWISE:  # terms are often added up before they are sent
                pending += [each for each in side.parents(record) if len(side.children(each)) == 1]
    return partial
