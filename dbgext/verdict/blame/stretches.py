"""Stretch: all that the two runs did between a pair and the nearest pairs before it."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.side import Side, dtype_of, is_engine_against_graph, share_a_runtime, size_of, walk

_MOST_OPERATORS = 256


def is_saved(reader: Record, given: Input) -> bool:
    """Return whether an input from outside may come from within a forward operator, with that one's noise."""
    return reader.phase == "backward" and not given.is_weight and size_of(given) > 1


class Half(NamedTuple):
    """One run's part of a stretch."""

    side: Side
    anchors: list[Record]  # the paired tensors that it reads
    records: list[Record]  # the pair's own record, then the unpaired ones that lead to it, nearest first
    weights: list[tuple[Record, Input]]  # weights and other inputs from outside, each with its reader

    @property
    def computed(self) -> list[Record]:
        """The floats that it computes, in execution order."""
        found = (each for each in self.records if self.side.computes(each) and dtype_of(each).eps)
        return sorted(found, key=lambda each: each.seq)

    def function(self, record: Record) -> str:
        """Return what an operator computes. Its kind stands in for an unknown function."""
        return self.side.function(record) or self.side.kind(record).value

    def beyond(self, other: Half) -> list[Record]:
        """Return its operators with a function that it computes more often than the other half does."""
        counts = collections.Counter(map(self.function, self.computed))
        counts.subtract(map(other.function, other.computed))
        return [each for each in self.computed if counts[self.function(each)] > 0]


class Stretch(NamedTuple):
    ours: Half
    theirs: Half
    is_open: bool  # something that it reads cannot be followed, and may carry any earlier error

    @property
    def rewritten(self) -> list[tuple[Record, Record]]:
        """The operators that stand in each other's place on one line, and compute different things."""
        ours, theirs, _ = self
        both = itertools.product(ours.beyond(theirs), theirs.beyond(ours))
        return [
            (one, other)
            for one, other in (both if share_a_runtime(ours.side, theirs.side) else ())
            if one.scope and one.source and (one.scope, one.source) == (other.scope, other.source)
        ]

    @property
    def is_alike(self) -> bool:
        """Whether both runs take the same steps here."""
        return not (self.ours.beyond(self.theirs) or self.theirs.beyond(self.ours))


def _half(side: Side, end: Record, is_paired: Callable[[int], bool]) -> Half:
    if not side.has_graph:
        stop = start = bisect.bisect_left(side.seqs, end.seq)
        while start and stop - start < _MOST_OPERATORS and not is_paired(side.seqs[start - 1]):
            start -= 1
        return Half(side, [], [end, *side.subjects[start:stop][::-1]], [])

    def prepared_weights(record: Record) -> list[Input]:
        """Return those that code outside the model has made, such as an adapter's merge."""
        sources = ((each, side.source_of(each)) for each in side.given(record) if each.is_weight)
        return [each for each, source in sources if source and not source.scope]

    def parents(record: Record) -> list[Record]:
        prepared = {seq for each in prepared_weights(record) for seq in each.producers}
        return [each for each in side.parents(record) if is_paired(each.seq) or each.seq not in prepared]

    anchors, between = walk(end, parents, lambda each: is_paired(each.seq), _MOST_OPERATORS)
    records = [end, *between]
    weights = [(each, given) for each in records for given in (*side.outside(each), *prepared_weights(each))]
    return Half(side, anchors, records, weights)


class Stretches:
    def __init__(self, ours: Side, theirs: Side, links: Sequence[Link]) -> None:
        self._ours, self._theirs = ours, theirs
        self._our_paired = {link.ours.seq for link in links}
        # A tensor that is compared in parts counts as paired from the first step that has one.
        self._their_steps = {link.theirs.seq: link.ours.step for link in reversed(links)}

    @functools.cached_property
    def _their_hashes(self) -> set[str | None]:
        return {each.hash for operator in self._theirs.run.graph for each in operator.inputs} - {None}

    def _cannot_follow(self, record: Record, given: Input) -> bool:
        if given.is_weight or size_of(given) in (0, 1) or given.hash in self._their_hashes:
            return False
        return not any((each.min, each.max) == (given.min, given.max) for each in self._ours.parents(record))

    def of(self, link: Link) -> Stretch:
        side = self._ours
        ours = _half(side, link.ours, self._our_paired.__contains__)
        theirs = _half(
            self._theirs, link.theirs, lambda seq: self._their_steps.get(seq, math.inf) <= link.ours.step
        )
        if is_engine_against_graph(side, self._theirs):
            return Stretch(ours, theirs, len(theirs.records) > _MOST_OPERATORS)
        is_open = not side.has_graph or len(ours.records) > _MOST_OPERATORS
        is_open |= any(self._cannot_follow(*each) for each in ours.weights)
        # A later step's input may have been computed from an earlier one's output, outside the runtime.
        is_open |= any(each.op == "input" and each.step and not side.parents(each) for each in ours.records)
        is_open |= any(each.op != "input" and side.operator(each) is None for each in ours.records)
        return Stretch(ours, theirs, is_open)

    def after(self, record: Record) -> list[Record] | None:
        """Return the actual run's nearest paired tensors that are computed from one. None if they are far."""
        ends, way = walk(
            record, self._ours.children, lambda one: one.seq in self._our_paired, _MOST_OPERATORS
        )
        return ends if len(way) < _MOST_OPERATORS else None
