"""Callbacks on a function's return, which stay right under recursion, threads, tail calls and exceptions."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.process import Module, Process
from dbgext.native.stack import Frame, convention_of
from dbgext.support.errors import DbgextError

OnLeave = Callable[[Thread, bool], bool]  # told whether the call returned or was unwound; True stops

_IDLE_SITES = 48  # each breakpoint makes every stop slower in GDB
_CXX_RUNTIMES = re.compile(r"libstdc\+\+|libc\+\+abi")


class _Call(NamedTuple):
    return_address: int
    caller_sp: int
    on_leave: OnLeave


class ReturnHooks:
    """One reused breakpoint for each return address. A call is matched by thread and stack pointer."""

    def __init__(self, lifecycle: Lifecycle, process: Process) -> None:
        self._lifecycle = lifecycle
        self._process = process
        self._open: dict[int, list[_Call]] = {}
        self._sites: dict[int, Breakpoint] = {}
        self._catchers: dict[Module, Breakpoint | None] = {}

    def add(self, thread: Thread, caller: Frame | None, on_leave: OnLeave) -> None:
        """Call `on_leave` when the thread gets back to `caller`, or is unwound past it."""
        if caller is None:
            raise DbgextError("cannot find where the function returns to", "its code has no unwind tables")
        calls = self._open.setdefault(thread.id, [])
        # A longjmp leaves calls behind. A tail call has both the same frame and the same return address.
        while calls and (calls[-1].caller_sp, calls[-1].return_address == caller.pc) < (caller.sp, True):
            calls.pop().on_leave(thread, False)
        calls.append(_Call(caller.pc, caller.sp, on_leave))
        site = self._sites.pop(caller.pc, None)
        if site is None or not self._lifecycle.holds(site):
            site = self._new_site(caller.pc)
        else:
            site.enable(True)
        self._sites[caller.pc] = site  # the most recently used come last

    def _new_site(self, address: int) -> Breakpoint:
        if len(self._sites) >= _IDLE_SITES:
            busy = {call.return_address for calls in self._open.values() for call in calls}
            if oldest := next((site for site in self._sites if site not in busy), None):
                self._lifecycle.remove(self._sites.pop(oldest))
        home = self._process.module_at(address)
        for module in self._process.modules:
            if module not in self._catchers and (module is home or _CXX_RUNTIMES.match(module.name)):
                self._watch_catches(module)
        return self._lifecycle.break_at(address, lambda thread: self._returned(thread, address))

    def _watch_catches(self, module: Module) -> None:
        try:
            address = module.find("__cxa_begin_catch")
        except DbgextError:
            address = None
        self._catchers[module] = self._lifecycle.break_at(address, self._caught) if address else None

    def _leave_up_to(self, thread: Thread, sp: int, address: int | None) -> bool:
        calls, stop = self._open.get(thread.id, []), False
        while calls and calls[-1].caller_sp <= sp:
            call = calls.pop()
            stop |= call.on_leave(thread, (call.caller_sp, call.return_address) == (sp, address))
        return stop

    def _returned(self, thread: Thread, address: int) -> bool:
        stop = self._leave_up_to(thread, thread.register("sp"), address)
        is_awaited = any(call.return_address == address for calls in self._open.values() for call in calls)
        if not (stop or is_awaited) and (site := self._sites.get(address)):
            site.enable(False)  # stepping over it would cost as much as another stop
        return stop

    def close_returned(self, thread: Thread) -> bool:
        """For another breakpoint at a return address, which the debugger may report before ours."""
        calls, pc = self._open.get(thread.id), thread.register("pc")
        return bool(calls and calls[-1].return_address == pc) and self._leave_up_to(
            thread, thread.register("sp"), pc
        )

    def _caught(self, thread: Thread) -> bool:
        catcher_sp = thread.register("sp") + convention_of(self._process).call_pushes
        return self._leave_up_to(thread, catcher_sp, None)

    def close(self) -> None:
        self._lifecycle.remove(*self._sites.values(), *filter(None, self._catchers.values()))
        self._open, self._sites, self._catchers = {}, {}, {}
