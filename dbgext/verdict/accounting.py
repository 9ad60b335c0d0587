"""Accounting for each tensor of one run that has no pair."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.numerics.derived import LOADABLE_ELEMENTS
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.budget.forks import AFTER_A_FORK
from dbgext.verdict.pairing.links import OUTSIDE_THE_MODEL
from dbgext.verdict.result import Pair, Reason, Unmatched
from dbgext.verdict.side import Side, dtype_of, size_of

LEADS_TO_A_PAIR = "no counterpart, but what is computed from it was compared"
NOTHING_NEW = "it holds nothing new"
NO_COUNTERPART = "no counterpart"


class Absence(NamedTuple):
    """A step, or an operator's result, that only one run has."""

    side: str
    record: Record
    reason: Reason
    place: int  # the seq in the actual run at which it is, or should be


class Ledger:
    def __init__(
        self,
        label: str,
        side: Side,
        other: Side,
        pairs: Sequence[Pair],
        left_out: Mapping[int, str],
        is_strict: bool,
    ) -> None:
        """`is_strict` says that the two runs should compute the same things, outside the model too."""
        self._label, self._side, self._other = label, side, other
        self._left_out = left_out
        self._is_strict = is_strict
        is_ours = label == "actual"
        own = [each.measured_record if is_ours else each.reference_record for each in pairs]
        self._places = {record.seq: pair.actual_record.seq for record, pair in zip(own, pairs)}
        self._wrong = {
            record.seq for record, pair in zip(own, pairs) if not pair.same or pair.excuse == AFTER_A_FORK
        }
        self.answered = {*self._places, *left_out}
        self._is_all_answered = all(each.seq in self.answered for each in side.subjects)

    @functools.cached_property
    def _leading(self) -> set[int]:
        """The tensors that are paired, or that a paired one is computed from."""
        side, leading = self._side, set(self._places)
        if any(each.seq not in leading for each in side.subjects):
            for record in reversed(side.subjects):
                if record.seq in leading:
                    leading.update(each.seq for each in side.parents(record))
        return leading

    def _changes_its_input(self, record: Record) -> bool:
        """Whether a view, copy or cast gives other values, or another order."""
        side = self._side
        sources = [each for each in side.parents(record) if size_of(each) == size_of(record)]
        if side.kind(record) is Kind.REARRANGE:
            return bool(sources) and len(side.parents(record)) == 1
        if not sources or record.phase == "backward" or self._returns_to_its_input_type(record):
            return False
        source = sources[-1]
        if not (record.file and source.file and size_of(record) <= LOADABLE_ELEMENTS):
            return (record.min, record.max, record.inf) != (source.min, source.max, source.inf)
        first, second = (side.run.tensor(each).read().reshape(-1) for each in (record, source))
        return not np.array_equal(
            first, second, equal_nan=first.dtype.kind in "fc" and second.dtype.kind in "fc"
        )

    def _returns_to_its_input_type(self, record: Record) -> bool:
        """A float16 model whose kernels compute in float32 ends with such a cast."""
        is_float_cast = self._side.kind(record) is Kind.CAST and dtype_of(record).eps > 0
        return is_float_cast and record.dtype in self._input_types

    @functools.cached_property
    def _input_types(self) -> set[str | None]:
        return {each.dtype for each in self._side.subjects if each.op == "input"}

    def _holds_nothing_new(self, record: Record) -> bool:
        side, kind = self._side, self._side.kind(record)
        operator = side.operator(record)
        if operator and any(seq in self._leading for seq in operator.outputs):
            return True  # a by-product, such as a norm's mean
        if side.moves(record):
            return not self._is_strict or not self._changes_its_input(record)
        return kind in (Kind.CONSTANT, Kind.ALLOCATION) or size_of(record) == 0 or record.seq in self._control

    @functools.cached_property
    def _control(self) -> set[int]:
        """What leads only to single integers or truth values that the program takes out to branch on."""
        side, control = self._side, set()
        for record in reversed(side.subjects):
            if later := side.children(record):
                is_control = all(each.seq in control for each in later)
            else:
                is_control = size_of(record) <= 1 and not dtype_of(record).eps
            if is_control and record.seq not in side.run.graph.step_outputs:
                control.add(record.seq)
        return control

    @functools.cached_property
    def _reasons(self) -> dict[int, str]:
        """For each unpaired tensor of a run with a graph."""
        side, reasons = self._side, {}
        for record in (each for each in side.subjects if each.seq not in self._places):
            if record.seq in self._leading:
                reasons[record.seq] = LEADS_TO_A_PAIR
            elif record.error or self._holds_nothing_new(record):
                reasons[record.seq] = NOTHING_NEW
            elif not self._is_strict and record.seq not in side.in_the_model:
                reasons[record.seq] = OUTSIDE_THE_MODEL
            else:
                reasons[record.seq] = NO_COUNTERPART
        return reasons

    def unmatched(self) -> Iterator[Unmatched]:
        reasons = self._reasons if self._side.has_graph and self._other.has_graph else {}
        for record in self._side.subjects:
            if record.seq not in self._places:
                reason = (
                    self._left_out.get(record.seq) or record.error or reasons.get(record.seq, NO_COUNTERPART)
                )
                yield Unmatched(self._label, record, reason)

    def unread(self) -> list[tuple[str, str | None]]:
        return [(each.name, each.error) for each in self._side.subjects if each.error]

    def sees_past_unread(self) -> bool:
        """Whether every unreadable tensor is a kernel's workspace, or leads to one that was compared."""
        side = self._side
        for record in (each for each in side.subjects if each.error):
            operator = side.operator(record)
            if side.has_graph:
                is_seen = not self._leading.isdisjoint(operator.outputs if operator else ())
            else:
                is_seen = record is not side.subjects[-1] and (record.slot > 0 or record.call is None)
            if not is_seen:
                return False
        return True

    @functools.cached_property
    def _lone_steps(self) -> list[int]:
        """Those in which the model computed something, and none of it has a pair."""
        side, lone = self._side, []
        for step, records in side.steps.items():
            computed = [each for each in records if each.seq in side.in_the_model and not side.moves(each)]
            computed = [each for each in computed if each.scope] or computed
            if computed and not any(each.seq in self.answered for each in computed):
                lone.append(step)
        return lone

    def _place_of(self, record: Record) -> int:
        if self._label == "actual":
            return record.seq
        return max((place for seq, place in self._places.items() if seq < record.seq), default=-1) + 1

    def _absence(self, record: Record, what: str) -> Absence:
        if self._label == "actual":
            reason = Reason("extra", f"the reference has no such {what}", what)
        else:
            reason = Reason("missing", f"this {what} is missing from the actual run", what)
        return Absence(self._label, record, reason, self._place_of(record))

    def _unaccounted(self) -> Iterator[Record]:
        """Without those that follow from an error, or lie in a step that is absent as a whole."""
        side, spoilt = self._side, set(self._wrong)
        for record in side.subjects if NO_COUNTERPART in self._reasons.values() else ():
            if any(each.seq in spoilt for each in side.parents(record)):
                spoilt.add(record.seq)
                continue
            is_lone = self._reasons.get(record.seq) == NO_COUNTERPART and record.seq not in self._left_out
            if is_lone and record.step not in self._lone_steps:
                yield record

    @property
    def _other_saw_all(self) -> bool:
        return self._other.run.complete and not self._other.is_filtered

    def absences(self) -> list[Absence]:
        if not self._other_saw_all or self._is_all_answered:
            return []
        side, found = self._side, []
        if self._is_strict and self._lone_steps:
            step = self._lone_steps[0]
            records = side.steps[step]
            first = next((each for each in records if each.op == "input" or each.scope), records[0])
            # What prepares a step's input counts towards the step before.
            lead = [
                each
                for each in self._unaccounted()
                if each.step == step - 1 and each.seq in side.in_the_model
            ]
            return [self._absence(first, "step")._replace(place=self._place_of(lead[0] if lead else first))]
        if self._is_strict or self._ends_otherwise():
            found += [self._absence(record, "operator") for record, _ in zip(self._unaccounted(), range(1))]
        return found

    def _ends_otherwise(self) -> bool:
        """Whether this run's model goes on from the other's result, whatever the runtimes."""
        side, other = self._side, self._other
        if self._wrong or not (side.outputs and other.outputs):
            return False
        is_paired = [self._is_compared(each) for each in side.outputs if each.step not in self._lone_steps]
        return not all(is_paired) if self._label == "actual" else not any(is_paired)

    def _is_compared(self, output: Record) -> bool:
        while output.seq not in self._places and self._side.moves(output) and self._side.parents(output):
            output = self._side.parents(output)[-1]
        return output.seq in self.answered or not dtype_of(output).eps

    def doubts(self) -> list[str]:
        if self._is_strict or self._wrong or self._other.is_filtered or self._is_all_answered:
            return []
        label, other = self._label, "reference" if self._label == "actual" else "actual"
        if self._lone_steps:
            return [
                f"the {other} run has nothing like step {self._lone_steps[0]} of the {label} run; "
                "record only the steps that they share, with --step"
            ]
        if not self._side.outputs and (record := next(self._unaccounted(), None)) and label == "actual":
            return [f"nothing that the {label} run computes from '{record.name}' on has a counterpart"]
        return []
