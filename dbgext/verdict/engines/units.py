"""Unit: the reference's operators that one call of an engine may stand for."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.verdict.side import Side, dtype_of, size_of

_MOST_OPERATORS = 32


class Unit(NamedTuple):
    """It computes one tensor from one other, as a product does, or a norm that is written out."""

    operand: Record | None  # None if it reads only what no operator made
    ops: tuple[str, ...]  # the last first
    weights: frozenset[Hashable]
    is_elementwise: bool


def weight_key(given: Input) -> Hashable:
    """Return what equal weights share in any shape and order."""
    return size_of(given), given.min, given.max


def first_in_its_order(side: Side, record: Record) -> Record:
    """Return the earliest tensor with the same values in the same order, since an engine's may be flat."""
    original = side.original(record)
    if record.checksum == original.checksum or record.checksum is None:
        return original
    while True:
        earlier = [each for each in side.parents(record) if each.checksum == record.checksum]
        if not earlier:
            return record
        record = earlier[0]


class Units:
    """`activations` has each of the reference's tensors once that is no weight, nor makes or shows one."""

    def __init__(self, theirs: Side) -> None:
        self._side = theirs
        start = next((each.seq for each in theirs.subjects if each.op == "input"), 0)
        self._shown: dict[int, list[Input]] = {}  # the weights that each other record shows
        for record in (each for each in theirs.subjects if each.op != "input"):
            shows = theirs.moves(record) and all(each.seq in self._shown for each in theirs.parents(record))
            if shows or (record.seq < start and not record.scope):
                self._shown[record.seq] = self.weights_of(record) if shows else []
        floats = (each for each in theirs.subjects if dtype_of(each).eps and each.seq not in self._shown)
        self.activations = [
            one for one in floats if size_of(one) > 0 and first_in_its_order(theirs, one) is one
        ]
        self._units: dict[int, list[Unit]] = {}

    def weights_of(self, record: Record) -> list[Input]:
        given = self._side.given(record)
        shown = (self._shown.get(each.producer or -1, ()) for each in given if not each.is_weight)
        return [each for each in itertools.chain(given, *shown) if each.is_weight and size_of(each) > 1]

    def ending_in(self, end: Record) -> list[Unit]:
        """Return those that compute a tensor, the shortest first."""
        if end.seq not in self._units:
            side, found, needed = self._side, [], {end.seq: end}
            unit = Unit(None, (), frozenset(), True)
            while needed and len(unit.ops) < _MOST_OPERATORS:
                last = needed.pop(max(needed))
                if not side.parents(last) and last is not end:
                    break
                parents = (each for each in side.parents(last) if each.seq not in self._shown)
                needed.update((one.seq, one) for one in (first_in_its_order(side, each) for each in parents))
                unit = Unit(
                    next(iter(needed.values()), None),
                    (*unit.ops, last.op),
                    unit.weights.union(map(weight_key, self.weights_of(last))),
                    unit.is_elementwise and (side.moves(last) or side.kind(last) is Kind.ELEMENTWISE),
                )
                found += [unit] * (len(needed) <= 1)
            self._units[end.seq] = found
        return self._units[end.seq]

    def usual(self, end: Record) -> Unit | None:
        """Return the shortest that does more than scale or shift, as a kernel with weights would."""
        return next((each for each in self.ending_in(end) if not each.is_elementwise), None)
