"""Layers: the modules that two runtimes know by the same path, as a converter or a port leaves them."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Sequence

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.side import Side, size_of

_WITH_WEIGHTS = (Kind.MATMUL, Kind.CONVOLUTION, Kind.NORMALIZATION)


def _innermost(side: Side, records: Iterable[Record]) -> dict[str, list[Record]]:
    """Return what each module that calls no other computes."""
    found = collections.defaultdict(list)
    for record in records:
        if record.scope and side.computes(record):
            found[record.scope].append(record)
    outer = {scope[:at] for scope in found for at, letter in enumerate(scope) if letter == "."}
    return {scope: some for scope, some in found.items() if scope not in outer}


def _is_one_layer(side: Side, records: Sequence[Record]) -> bool:
    has_a_weight = any(each.is_weight for each in side.given(records[0]))
    return len(records) == 1 and has_a_weight and side.kind(records[0]) in _WITH_WEIGHTS


class Layers:
    """Only a module that one of the runs computes in a single operator counts."""

    def __init__(self, ours: Side, theirs: Side, own: Sequence[Record], other: Sequence[Record]) -> None:
        self.ends: dict[int, Record] = {}  # the reference's result of a layer, by the seq of ours
        self._our_steps: set[int] = set()
        self._their_steps: set[int] = set()
        wanted = _innermost(theirs, other)
        for scope, some in _innermost(ours, own).items():
            # A wrapper for the export adds one name in front.
            twins = wanted.get(scope) or wanted.get(scope.partition(".")[2])
            is_layer = twins and (_is_one_layer(ours, some) or _is_one_layer(theirs, twins))
            if twins and is_layer and size_of(some[-1]) == size_of(twins[-1]):
                self.ends[some[-1].seq] = twins[-1]
                self._our_steps.update(each.seq for each in some[:-1])
                self._their_steps.update(each.seq for each in twins[:-1])
        self._their_layers = {some[0].seq for some in wanted.values() if _is_one_layer(theirs, some)}

    def is_unfinished(self, ours: Record, theirs: Record) -> bool:
        """Return whether one is a layer's result, and the other only a step towards one."""
        if ours.seq in self.ends:
            return theirs.seq in self._their_steps
        return ours.seq in self._our_steps and theirs.seq in self._their_layers
