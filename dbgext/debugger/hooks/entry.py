"""Entry: a thread that has just begun an --at call, and Given: the tensors that the call gets."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from dbgext.capture.calls import Operand, operand
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.footprint import Footprint, footprint_of
from dbgext.debugger.footprints.numbers import CannotFollow
from dbgext.debugger.footprints.walk import Extent
from dbgext.debugger.hooks.returned import Returned
from dbgext.debugger.host.base import Thread
from dbgext.debugger.host.values import Scope
from dbgext.debugger.values.devices import CopiedView
from dbgext.native.stack import Frame
from dbgext.tensor.view import TensorView

_RED_ZONE = 128  # bytes below the stack pointer that a function may use

Finder = tuple["str | None", Callable[[], TensorView]]  # with the variable's name


class Entry(NamedTuple):
    process: Debuggee
    thread: Thread
    caller: Frame | None
    scope: Scope
    inlined: Extent | None = None

    @property
    def frame(self) -> range:
        """The stack of the real function."""
        return range(self.thread.register("sp") - _RED_ZONE, self.caller.sp if self.caller else 0)

    @property
    def is_optimised(self) -> bool:
        """Whether a parameter has no place in memory, or a wrong one."""
        return any(
            value.address is None and value.type.kind != "reference" for _, value in self.scope.parameters()
        )

    def footprint(self, steps: int) -> Footprint:
        """Raises CannotFollow. That is remembered, since it may take long to find out."""
        cache, key = self.process.cache, ("cannot follow", self.thread.register("pc"), steps)
        if key not in cache:
            try:
                return footprint_of(self.process, self.thread, self.caller, self.inlined, steps)
            except CannotFollow as error:
                cache[key] = error.cause
        raise CannotFollow(cache[key])


class Given(NamedTuple):
    inputs: list[Operand]
    outputs: list[Finder]  # for when the call has returned
    addresses: list[int]  # of all those that are known on entry
    returned: Returned | None


def operands(finders: Sequence[Finder]) -> list[Operand]:
    found = []
    for slot, (name, find) in enumerate(finders):
        made = operand(slot, find)
        memory = made.view.memory if isinstance(made.view, CopiedView) else None
        found.append(made._replace(parameter=name, variable=name, memory=memory))
    return found
