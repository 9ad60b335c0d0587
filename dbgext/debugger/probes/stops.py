"""OperatorStop: the operator that the program is stopped in, with its tensors by name."""

from __future__ import annotations

import enum
import zlib
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.debugger.values.devices import OnDevice
from dbgext.native.process import Process
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_CHUNK = 1 << 18


class Moment(enum.Enum):
    ENTRY = "about to run"
    INSIDE = "running"
    RETURN = "returned"


class Use(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()  # or watch: it is the place that matters, not the values


class Named(NamedTuple):
    names: tuple[str, ...]  # the first is the one to show
    role: str  # "input" or "output"
    operand: Operand


class Position(NamedTuple):
    """Where a call is in a run."""

    step: int
    occurrence: int  # how many calls of this step had the same operator and scope before it


def own_names(found: Operand) -> list[str]:
    """What the model calls the tensor, as opposed to the parameter that it is passed as."""
    return list(dict.fromkeys(filter(None, (found.weight_name, found.alias, found.name))))


def _named(inputs: list[Operand], outputs: list[Operand]) -> list[Named]:
    named, taken = [], set[str]()
    for role, prefix, operands in (("input", "in", inputs), ("output", "out", outputs)):
        totals, seen = Counter(each.parameter for each in operands), Counter[str]()
        for each in operands:
            parameter = each.parameter
            if parameter and totals[parameter] > 1:  # a list of tensors
                seen[parameter] += 1
                parameter = f"{parameter}[{seen[parameter] - 1}]"
            wanted = [parameter, f"{prefix}{each.slot}", *own_names(each)]
            names = [name for name in dict.fromkeys(wanted) if name and name.lower() not in taken]
            taken.update(name.lower() for name in names)
            named.append(Named(tuple(names or [f"{prefix}{each.slot}"]), role, each))
    return named


def _operands(find: Callable[[], list[Operand]]) -> list[Operand]:
    try:
        return find()
    except DbgextError as error:
        return [Operand(0, None, error=error.cause)]


class OperatorStop:
    """Made on entry, since only then can the inputs be found."""

    def __init__(self, process: Process, thread: ThreadState, call: Call, position: Position | None) -> None:
        self._process = process
        self.call = call
        self.position = position  # None if the program was not followed from its start
        self.moment = Moment.ENTRY
        self._inputs = _operands(call.inputs)
        self._outputs = _operands(call.outputs) if call.has_outputs_on_entry else []
        self._checksums: list[int | None] = []
        self._mark(thread)

    def _mark(self, thread: ThreadState) -> None:
        self.hit = thread
        self._place = (thread.register("pc"), thread.register("sp"))

    def is_still_at(self, thread: ThreadState) -> bool:
        return thread.id == self.hit.id and (thread.register("pc"), thread.register("sp")) == self._place

    def _checksum(self, view: TensorView | None) -> int | None:
        if view is None:
            return None
        total, (low, high) = 0, view.byte_range()
        try:
            for start in range(low, high, _CHUNK):
                total = zlib.crc32(self._process.memory.read(start, min(_CHUNK, high - start)), total)
        except DbgextError:
            return None
        return total

    def note_inputs(self) -> None:
        """An operator may overwrite or free its inputs, and only their bytes can tell later."""
        self._checksums = [self._checksum(each.view) for each in self._inputs]

    def returned(self, thread: ThreadState) -> None:
        self.moment = Moment.RETURN
        self._outputs = _operands(self.call.outputs)
        self._mark(thread)

    @property
    def tensors(self) -> list[Named]:
        return _named(self._inputs, self._outputs)

    def find(self, name: str) -> Named | None:
        tensors = self.tensors
        return next((each for each in tensors if name.lower() in map(str.lower, each.names)), None)

    def _check_input(self, named: Named, use: Use) -> None:
        name, found = named.names[0], named.operand
        if self.moment is Moment.RETURN and use is Use.WRITE and not found.is_weight:
            raise DbgextError(f"`{name}` may have been freed", "use it before the operator returns")
        number = next(number for number, each in enumerate(self._inputs) if each is found)
        if self._checksums and self._checksums[number] != self._checksum(found.view):
            raise DbgextError(
                f"`{name}` was overwritten or freed after the operator began", "read it at the `op:` stop"
            )

    def view(self, named: Named, use: Use = Use.READ) -> TensorView:
        name, view = named.names[0], named.operand.view
        is_there = self.moment is (Moment.ENTRY if named.role == "input" else Moment.RETURN)
        if is_there and isinstance(named.operand.failure, OnDevice):
            raise named.operand.failure
        if view is None:
            raise DbgextError(f"`{name}` cannot be read: {named.operand.error or 'it has no values'}")
        if named.role == "input" and self.moment is not Moment.ENTRY:
            self._check_input(named, use)
        if use is Use.READ and named.operand.uninitialized:
            raise DbgextError(f"`{name}` was allocated but never written")
        if use is Use.READ and named.role == "output" and self.moment is Moment.ENTRY:
            raise DbgextError(f"`{name}` is not written yet", "type `break-seq return` and `continue`")
        if named.role == "output" and self.moment is Moment.INSIDE:
            return replace(view, note="; ".join(filter(None, (view.note, "perhaps not all written yet"))))
        return view
