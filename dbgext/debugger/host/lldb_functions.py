"""LLDB's breakpoints on functions, with their prologues skipped by dbgext.

LLDB adds one part's prologue to the entry of another when a function has a cold part. That may lie inside an
instruction, which the breakpoint then changes. So LLDB is asked only for entries, which are always safe.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import lldb

from dbgext.debugger.host.base import Breakpoint, OnHit, Thread
from dbgext.debugger.host.lldb_breakpoints import LldbBreakpoint, prologue_bytes
from dbgext.debugger.host.lldb_values import is_cold
from dbgext.support.demangle import short_name

_SKIPS_PROLOGUES = "target.skip-prologue"


def create_at_entries(target: Any, name: str, *search: Any) -> Any:
    """A breakpoint at the first instruction of each function and inlined call of a name."""
    instance = target.GetDebugger().GetInstanceName()
    before = lldb.SBDebugger.GetInternalVariableValue(_SKIPS_PROLOGUES, instance).GetStringAtIndex(0)
    lldb.SBDebugger.SetInternalVariable(_SKIPS_PROLOGUES, "false", instance)
    try:
        return target.BreakpointCreateByName(name, *search)
    finally:
        lldb.SBDebugger.SetInternalVariable(_SKIPS_PROLOGUES, before, instance)


def _base_name(function: str) -> str:
    return short_name(function).rpartition("::")[2]


def _is_inlined_call(address: Any, name: str) -> bool:
    block = address.GetBlock().GetContainingInlinedBlock()
    while block.IsValid() and _base_name(block.GetInlinedName() or "") != _base_name(name):
        block = block.GetParent().GetContainingInlinedBlock()
    return bool(block.IsValid())


class _Stop(NamedTuple):
    """Where the program stops for one entry."""

    address: int | None  # None for a cold part, since reaching that is not another call
    substitute: Breakpoint | None = None  # if that is not at the entry


class FunctionBreakpoint(LldbBreakpoint):
    def __init__(
        self,
        name: str,
        handle: Any,
        on_hit: OnHit,
        registry: dict[int, LldbBreakpoint],
        adopt: Callable[[Any, OnHit], Breakpoint],
    ) -> None:
        super().__init__(handle, self._entered, registry)
        self._name = name
        self._on_call = on_hit
        self._adopt = adopt
        self._stops: dict[tuple[int, int, int], _Stop] = {}  # by process, location and its address
        self._left_out: set[int] = set()
        self.settle()

    def _stop_for(self, location: Any) -> _Stop:
        entry, address = location.GetAddress(), location.GetLoadAddress()
        length = prologue_bytes(self.handle.GetTarget(), entry)
        is_no_call = is_cold(entry) and ".cold" not in self._name
        if not (length or is_no_call) or _is_inlined_call(entry, self._name):
            return _Stop(address)
        if is_no_call:
            return _Stop(None)
        handle = self.handle.GetTarget().BreakpointCreateByAddress(address + length)
        return _Stop(address + length, self._adopt(handle, self._on_call))

    def settle(self) -> None:
        """Moves the stop for each new entry past its prologue, and forgets the entries that have gone."""
        process = self.handle.GetTarget().GetProcess().GetUniqueID()
        locations = {(process, each.GetID(), each.GetLoadAddress()): each for each in self.handle}
        for key in self._stops.keys() - locations.keys():
            if substitute := self._stops.pop(key).substitute:
                substitute.delete()
        for key, location in locations.items():
            if key not in self._stops:
                is_loaded = key[2] != lldb.LLDB_INVALID_ADDRESS
                self._stops[key] = self._stop_for(location) if is_loaded else _Stop(key[2])
                self._switch(key)

    def _switch(self, key: tuple[int, int, int]) -> None:
        (_, location, entry), stop = key, self._stops[key]
        # LLDB plants a location that is enabled even if its breakpoint is not, and each pass costs a stop.
        is_wanted = stop.address not in self._left_out and self.handle.IsEnabled()
        self.handle.FindLocationByID(location).SetEnabled(is_wanted and stop.address == entry)
        if stop.substitute:
            stop.substitute.enable(is_wanted)

    def _entered(self, thread: Thread) -> bool:
        pc = thread.register("pc")
        if all(entry != pc for _, _, entry in self._stops):
            self.settle()
        is_own = any(entry == stop.address == pc for (_, _, entry), stop in self._stops.items())
        return is_own and self._on_call(thread)

    @property
    def addresses(self) -> list[int]:
        self.settle()
        found = (stop.address for stop in self._stops.values())
        return [each for each in found if each is not None and each != lldb.LLDB_INVALID_ADDRESS]

    def leave_out(self, addresses: Collection[int]) -> None:
        self.settle()
        self._left_out = set(addresses)
        for key in self._stops:
            self._switch(key)

    def enable(self, enabled: bool) -> None:
        super().enable(enabled)
        self.leave_out(self._left_out)

    def delete(self) -> None:
        for stop in self._stops.values():
            if stop.substitute:
                stop.substitute.delete()
        self._stops = {}
        super().delete()
