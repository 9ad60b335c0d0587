"""Births: where the NaNs and Infs of each record came from, followed along the run's edges."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dbgext.capture.calls import Call
from dbgext.capture.held import Input
from dbgext.runs.kinds import Kind
from dbgext.runs.nonfinite import BY_ELEMENT, MOVES, asks_for
from dbgext.runs.record import Record
from dbgext.support.errors import UnreadableMemory
from dbgext.tensor.source import Tensor

if TYPE_CHECKING:
    from dbgext.tensor.stats import Statistics

_MOST_RECORDS = 1 << 15


class Cause(enum.IntEnum):
    """Where several meet in one tensor, the gravest stands for them all."""

    ASKED = 0  # a mask or a placeholder
    PASSED_OVER = 1
    SCALED = 2  # an overflow of the kind that a loss scaler provokes and discards
    CAME_IN = 3
    SPREAD = 4  # a placeholder went into a computation
    MADE = 5


@dataclass(eq=False)
class Birth:
    cause: Cause
    record: Record | None  # None for a mask that no operator made
    new: str | None = None  # which values were made, if others beside them were inherited
    extreme: Record | None = None  # where the values that overflowed came close to their limit

    @property
    def is_a_fault(self) -> bool:
        return self.cause >= Cause.CAME_IN

    @property
    def is_expected(self) -> bool:
        return self.cause in (Cause.PASSED_OVER, Cause.SCALED)


def count(measured: Record | Statistics, kind: str) -> int:
    return (measured.nan if kind == "nan" else measured.inf) or 0


def is_a_mask(measured: Record | Statistics, kind: str) -> bool:
    return kind == "inf" and measured.inf == measured.negative_inf


def _gravest(births: Iterable[Birth]) -> Birth | None:
    return max(births, key=lambda birth: birth.cause, default=None)


def _are_read(call: Call, inputs: list[Input]) -> list[Input]:
    """Without the buffer that the operator only overwrites."""
    has_source = call.kind in (Kind.COPY, Kind.CAST) and any(
        each.operand.parameter == "src" for each in inputs
    )
    unread = "self" if has_source else "out"
    return [each for each in inputs if not (each.operand.uninitialized or each.operand.parameter == unread)]


def _new_elements(output: Tensor, kind: str, carriers: list[Input]) -> str | None:
    from dbgext.tensor.nonfinite import beside_inherited

    sources = [each.still_there() for each in carriers]
    try:
        return beside_inherited(output, kind, [each for each in sources if each]) if all(sources) else None
    except UnreadableMemory:  # it was measured on a GPU
        return None


def _has_a_new_sign(record: Record, carriers: list[Input]) -> bool:
    found = [each.statistics for each in carriers]
    if record.negative_inf and not any(each.negative_inf for each in found):
        return True
    return not is_a_mask(record, "inf") and all(is_a_mask(each, "inf") for each in found)


def _is_written_on_request(call: Call, inputs: list[Input], record: Record, size: int, kind: str) -> bool:
    """For an operator that had no such value in its inputs, or among its arguments."""
    if call.kind is Kind.CONSTANT:
        return count(record, kind) == size  # an `arange` that overflows does so only in part
    converts = any(
        each.tensor.dtype.kind == "float" and each.tensor.dtype.name != record.dtype for each in inputs
    )
    return call.kind in (Kind.GATHER, Kind.REARRANGE) and is_a_mask(record, kind) and not converts


class Births:
    def __init__(self) -> None:
        self._known: OrderedDict[tuple[int, str], Birth] = OrderedDict()  # by seq and kind

    def note(self, record: Record, kind: str, birth: Birth) -> None:
        self._known[record.seq, kind] = birth
        if len(self._known) > _MOST_RECORDS:
            self._known.popitem(last=False)

    def among(self, producers: tuple[int, ...], kind: str) -> Birth | None:
        keys = [(seq, kind) for seq in producers if (seq, kind) in self._known]
        for key in keys:
            self._known.move_to_end(key)
        return _gravest(self._known[key] for key in keys)

    def behind_nan(self, call: Call, inputs: list[Input], output: Tensor) -> Birth | None:
        """That of the earliest Inf that nobody asked for, if the NaNs of an output may come of it."""
        infinite = [each for each in _are_read(call, inputs) if each.statistics.inf]
        births = (self.among(each.producers, "inf") for each in infinite)
        made = [
            (each.record.seq, each) for each in births if each and each.record and each.cause is Cause.MADE
        ]
        if not made or (call.kind in BY_ELEMENT and _new_elements(output, "nan", infinite)):
            return None
        return min(made, key=lambda each: each[0])[1]

    def _of_input(self, given: Input, kind: str, record: Record) -> Birth:
        birth = self.among(given.producers, kind)
        if birth and not (
            birth.cause is Cause.SCALED and given.operand.is_weight
        ):  # the scaler let it through
            return birth
        if given.operand.is_foreign and given.tensor.size == 1:  # a Python number
            return Birth(Cause.ASKED, record)
        return Birth(Cause.ASKED, None) if is_a_mask(given.statistics, kind) else Birth(Cause.CAME_IN, record)

    def of_output(
        self, call: Call, inputs: list[Input], record: Record, output: Tensor, kind: str
    ) -> Birth | None:
        """For a record that has such values. A birth whose `record` is this one is new."""
        if call.op.startswith(("lift_fresh", "set_.")):  # data from Python or from a file
            is_literal = call.kind is Kind.CONSTANT and (kind == "inf" or output.size == 1)
            return Birth(Cause.ASKED if is_literal or is_a_mask(record, kind) else Cause.CAME_IN, record)
        if call.is_view and call.kind is not Kind.CAST:  # unknown values are judged where they are used
            return _gravest(filter(None, (self.among(each.producers, kind) for each in inputs[:1])))
        keeps_garbage = any(each.operand.uninitialized for each in inputs[:1])
        if call.kind is Kind.GATHER and call.op.partition(".")[0].endswith("_") and keeps_garbage:
            return None  # what it did not write is garbage
        inputs = _are_read(call, inputs)
        carriers = [each for each in inputs if count(each.statistics, kind)]
        births = [self._of_input(each, kind, record) for each in carriers]
        for each in inputs if kind == "nan" else ():  # what comes of an expected Inf is expected too
            if each.statistics.inf and (birth := self._of_input(each, "inf", record)).is_expected:
                carriers.append(each)
                births.append(birth)
        moves = call.kind in MOVES
        if (moves or call.kind in BY_ELEMENT) and asks_for(kind, call.arguments):
            return _gravest([*([] if call.kind is Kind.CONSTANT else births), Birth(Cause.ASKED, record)])
        inherited = _gravest(births)
        if inherited is None:
            is_asked = _is_written_on_request(call, inputs, record, output.size, kind)
            return Birth(Cause.ASKED if is_asked else Cause.MADE, record)
        if inherited.is_a_fault:
            return inherited
        if call.kind in BY_ELEMENT and (new := _new_elements(output, kind, carriers)):
            return Birth(Cause.MADE, record, new)
        if moves or inherited.is_expected:
            return inherited
        if kind == "nan":
            stays_in_place = call.kind in BY_ELEMENT and call.origin.phase != "backward"
            return inherited if stays_in_place else Birth(Cause.SPREAD, record)
        is_new = call.kind not in BY_ELEMENT and _has_a_new_sign(record, carriers)
        return Birth(Cause.MADE, record) if is_new else inherited
