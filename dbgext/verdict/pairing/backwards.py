"""Pairing what two like operators read: a badly wrong tensor resembles nothing, but its reader is known."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dbgext.runs.record import Record
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import TWIN, Prober, are_copies
from dbgext.verdict.side import Side, dtype_of, size_of


def _computed(side: Side, record: Record) -> Record:
    """Where the values were computed, before any copy or cache."""
    while True:
        record = side.original(record)
        earlier = [each for each in side.parents(record) if size_of(each) == size_of(record)]
        if len(earlier) != 1 or not are_copies(record, earlier[0]):
            return record
        record = earlier[0]


def _count_of_weights(side: Side, record: Record) -> int:
    return sum(size_of(each) > 1 for each in side.outside(record))


def _inputs(ours: Side, theirs: Side, link: Link) -> Iterator[tuple[Record, Record]]:
    """Slot by slot. An operator with one more weight has a part of its input's work fused into it."""
    if ours.kind(link.ours) is not theirs.kind(link.theirs) or ours.moves(link.ours):
        return
    if _count_of_weights(ours, link.ours) == _count_of_weights(theirs, link.theirs):
        for one, other in zip(ours.parents(link.ours), theirs.parents(link.theirs)):
            yield _computed(ours, one), _computed(theirs, other)


def links_before(
    prober: Prober, ours: Side, theirs: Side, links: Sequence[Link], free: tuple[set[int], set[int]]
) -> Iterator[Link]:
    """New links, for the inputs of wrong pairs. `free` has the seqs that each side may pair."""
    our_free = free[0] - {ours.original(each.ours).seq for each in links} - {each.ours.seq for each in links}
    their_free = free[1] - {theirs.original(each.theirs).seq for each in links}
    their_free -= {each.theirs.seq for each in links}
    pending = [each for each in links if each.arrangement and not each.arrangement.is_part and our_free]
    for link in pending:
        for one, other in _inputs(ours, theirs, link):
            is_open = one.seq in our_free and other.seq in their_free and size_of(one) == size_of(other)
            is_computed = dtype_of(one).eps and dtype_of(other).eps and ours.parents(one)
            if is_open and is_computed and prober.whole(link.ours, link.theirs).distance > TWIN:
                our_free.remove(one.seq)
                their_free.remove(other.seq)
                pending.append(Link(one, other, prober.whole(one, other).arrangement, is_firm=False))
                yield pending[-1]
