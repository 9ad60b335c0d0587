"""Habits: what an engine's lines and functions stand for, as their twins have shown."""

from __future__ import annotations

import collections
import re
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple

from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.engines.units import Unit, Units, weight_key
from dbgext.verdict.families import kind_by_name
from dbgext.verdict.side import Side


class Evidence(NamedTuple):
    """Why a tensor with no twin would be one of the reference's. Each field outweighs those after it."""

    reads_its_input: bool = False
    equal_weights: int = 0
    is_its_line: bool = False  # in another layer or token, that line gave a twin of that code's result
    is_akin: bool = False
    has_its_width: bool = False  # it would be more than a piece of a fused product

    @property
    def is_sure(self) -> bool:
        return bool(self.equal_weights or self.is_its_line)


def line_of(ours: Record) -> Hashable:
    return ours.source, ours.op, ours.role, ours.slot


def _code_of(theirs: Record) -> Hashable:
    """Return what the operators share that one piece of code runs in each layer."""
    return theirs.op, theirs.slot, theirs.source, re.sub(r"\d+", "", theirs.scope or "")


class Habits:
    def __init__(self, theirs: Side, units: Units, finals: Collection[int]) -> None:
        self._theirs, self._units, self._finals = theirs, units, finals
        self._codes: dict[Hashable, set[Hashable]] = collections.defaultdict(set)  # by line
        # By function and slot: the last operators that it stood for, and an input's slot with a unit's ops.
        self._ends: dict[Hashable, set[str]] = collections.defaultdict(set)
        self._ways: dict[Hashable, tuple[int, tuple[str, ...]]] = {}

    def learn(self, ours: Record, theirs: Record, read: Mapping[int, Collection[int]]) -> None:
        """Note two twins. `read` has, for the slot of each input that has twins, the seqs of those."""
        self._codes[line_of(ours)].add(_code_of(theirs))
        if ours.role == "output":
            self._ends[ours.op, ours.slot].add(theirs.op)
        if len(read) == 1:
            ((slot, seqs),) = read.items()
            units = (
                each for each in self._units.ending_in(theirs) if each.operand and each.operand.seq in seqs
            )
            if unit := next(units, None):
                self._ways.setdefault((ours.op, ours.slot), (slot, unit.ops))

    def knows(self, ours: Record) -> bool:
        return bool(self._codes[line_of(ours)])

    def slot_read_for(self, ours: Record) -> int | None:
        """Return which input an output has been seen to be computed from."""
        way = self._ways.get((ours.op, ours.slot))
        return way[0] if way else None

    def unit_for(self, ours: Record, theirs: Record) -> Unit | None:
        if way := self._ways.get((ours.op, ours.slot)):
            return next((each for each in self._units.ending_in(theirs) if each.ops == way[1]), None)
        return self._units.usual(theirs)

    def _is_named_like(self, ours: Record, theirs: Record) -> bool:
        """A function with an unknown name may at least make the final result."""
        kind, is_final = kind_by_name(ours.op), theirs.seq in self._finals
        is_alike = ours.op == theirs.op or (
            is_final if kind is Kind.OTHER else kind is self._theirs.kind(theirs)
        )
        return is_alike and (is_final or not self._ends[ours.op, ours.slot])

    def evidence(
        self, ours: Record, theirs: Record, weights: frozenset[Hashable], read: Collection[int], is_new: bool
    ) -> Evidence:
        """`read` has the seqs of its inputs' twins. It is new unless its values are known from elsewhere."""
        is_its_line = _code_of(theirs) in self._codes[line_of(ours)]
        if ours.role == "input" or not self._theirs.computes(theirs):
            return Evidence(is_its_line=is_its_line)
        unit = self.unit_for(ours, theirs)
        is_akin = theirs.op in self._ends[ours.op, ours.slot] or (
            is_new and self._is_named_like(ours, theirs)
        )
        may_share = self.slot_read_for(ours) is not None or any(
            weight_key(each) in weights for each in self._units.weights_of(theirs)
        )
        shared = len(weights & unit.weights) if unit and may_share else 0
        is_read = bool(unit and unit.operand and unit.operand.seq in read)
        return Evidence(is_read and bool(shared or is_its_line or is_akin), shared, is_its_line, is_akin)
