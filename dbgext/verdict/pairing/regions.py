"""Region: all that the two runs did between a pair and the nearest pairs before it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.side import MOVING, Side, size_of, walk

_MOST_OPERATORS = 256


class Region(NamedTuple):
    anchors: list[Record]  # the actual run's paired tensors that it reads
    their_anchors: list[Record]
    ours: list[Record]  # the pair's own record, then the unpaired ones that lead to it, nearest first
    theirs: list[Record]
    our_weights: list[tuple[Record, Input]]  # inputs from outside, each with its reader
    their_weights: list[tuple[Record, Input]]
    kinds: frozenset[Kind]
    computed: int  # operators that do more than move values, on the side that has more
    is_open: bool  # something that it reads cannot be followed, and may carry any earlier error

    @property
    def weights(self) -> list[Input]:
        return [weight for _, weight in self.our_weights or self.their_weights]


class Regions:
    def __init__(self, ours: Side, theirs: Side, links: Sequence[Link]) -> None:
        self._ours, self._theirs = ours, theirs
        self._paired = {link.ours.seq for link in links}, {link.theirs.seq for link in links}

    @functools.cached_property
    def _their_hashes(self) -> set[str | None]:
        return {each.hash for operator in self._theirs.run.graph for each in operator.inputs} - {None}

    def _cannot_follow(self, record: Record, given: Input) -> bool:
        if given.is_weight or size_of(given) in (0, 1) or given.hash in self._their_hashes:
            return False
        return not any((each.min, each.max) == (given.min, given.max) for each in self._ours.parents(record))

    def of(self, link: Link) -> Region:
        ours, theirs = self._ours, self._theirs
        our_paired, their_paired = self._paired
        anchors, our_gap = walk(link.ours, ours.parents, lambda each: each.seq in our_paired, _MOST_OPERATORS)
        their_anchors, their_gap = walk(
            link.theirs, theirs.parents, lambda each: each.seq in their_paired, _MOST_OPERATORS
        )
        our_gap, their_gap = [link.ours, *our_gap], [link.theirs, *their_gap]
        our_kinds, their_kinds = list(map(ours.kind, our_gap)), list(map(theirs.kind, their_gap))
        our_weights = [(record, each) for record in our_gap for each in ours.outside(record)]
        is_open = len(our_gap) > _MOST_OPERATORS or any(self._cannot_follow(*each) for each in our_weights)
        # A later step's input may have been computed from an earlier one's output, outside the runtime.
        is_open |= any(each.op == "input" and each.step and not ours.parents(each) for each in our_gap)
        is_open |= any(each.op != "input" and ours.operator(each) is None for each in our_gap)
        return Region(
            anchors,
            their_anchors,
            our_gap,
            their_gap,
            our_weights,
            [(record, each) for record in their_gap for each in theirs.outside(record)],
            frozenset(our_kinds + their_kinds * theirs.has_graph),
            max(sum(kind not in MOVING for kind in kinds) for kinds in (our_kinds, their_kinds)),
            is_open,
        )

    def nearest(self, record: Record) -> list[Record]:
        """The actual run's tensor if it is paired, or else the nearest paired ones that it comes from."""
        paired = self._paired[0]
        if record.seq in paired:
            return [record]
        return walk(record, self._ours.parents, lambda each: each.seq in paired, _MOST_OPERATORS)[0]

    def after(self, link: Link) -> list[Record]:
        """The actual run's nearest paired tensors that are computed from this one."""
        ours, paired = self._ours, self._paired[0]
        return walk(
            link.ours,
            ours.children,
            lambda each: each.seq in paired and not ours.moves(each),
            _MOST_OPERATORS,
        )[0]
