"""Keeping every thread's traps as they should be, whatever the program does to them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable

from dbgext.host.base import Breakpoint, Thread
from dbgext.host.ptrace import seized
from dbgext.native.lifecycle import Lifecycle
from dbgext.native.process import Module, Process
from dbgext.native.returns import ReturnHooks
from dbgext.native.stack import Frame, argument, innermost_frame
from dbgext.probes import fpu
from dbgext.support.errors import DbgextError

_C_LIBRARY = re.compile(r"lib[cm][.-]|ld-musl")
_CHANGES_TRAPS = ("fesetenv", "fesetmode", "feenableexcept", "fedisableexcept")


class Arming:
    """The traps of one process."""

    def __init__(self, lifecycle: Lifecycle, process: Process, is_busy: Callable[[Thread], bool]) -> None:
        self._lifecycle = lifecycle
        self._process = process
        self._is_busy = is_busy
        self._returns = ReturnHooks(lifecycle, process)
        self._hooks: list[Breakpoint] = []
        self._own: dict[int, fpu.Unmasked] = {}  # what the program itself has asked for, by thread
        self.kinds = 0  # those that are armed now
        self.muted: set[int] = set()

    @property
    def was_ever_armed(self) -> bool:
        return bool(self._own)

    def close(self) -> None:
        self._lifecycle.remove(*self._hooks)
        self._returns.close()

    def own(self, thread: fpu.Registers) -> fpu.Unmasked:
        """A thread born while armed inherited our traps, on top of what its creator had."""
        return self._own.get(thread.id) or next(iter(self._own.values()))

    def set(self, kinds: int) -> None:
        if kinds or self.kinds:
            self._process.host.with_all_threads(functools.partial(self._set, kinds))

    def _set(self, kinds: int, threads: list[Thread]) -> None:
        if not self.kinds:
            self._own = {thread.id: fpu.unmasked(thread) for thread in threads}
        self.kinds, self.muted = kinds, set()
        for thread in threads:
            if not self._is_busy(thread):
                self.apply(thread)

    def apply(self, thread: Thread) -> None:
        if self._own:
            fpu.unmask(thread, self.own(thread).plus(0 if thread.id in self.muted else self.kinds))

    def check(self, thread: Thread) -> None:
        """Writing MXCSR takes one instruction, which no hook can see."""
        if self.kinds and thread.id not in self.muted and fpu.unmasked(thread).sse & self.kinds != self.kinds:
            self.apply(thread)

    def mute(self, thread: Thread, until: Frame | None) -> None:
        """Until the thread gets back to that frame, or `unmute`."""
        self.muted.add(thread.id)
        if until is not None:
            self._returns.add(thread, until, self._rearm)

    def unmute(self, thread: Thread) -> None:
        if self.muted == {thread.id}:
            self._rearm(thread, True)
        elif self.muted:
            self.set(self.kinds)

    def _rearm(self, thread: Thread, returned: bool) -> bool:
        self.muted.discard(thread.id)
        self.apply(thread)
        return False

    def _rearm_on_return(self, thread: Thread) -> None:
        self._returns.add(thread, innermost_frame(self._process, thread).caller(), self._rearm)

    def module_loaded(self, module: Module) -> None:
        if _C_LIBRARY.match(module.name):
            if address := module.find("_Fork") or module.find("fork"):
                self._hooks.append(self._lifecycle.break_at(address, self._forking))
            for name in _CHANGES_TRAPS:
                if address := module.find(name):
                    self._hooks.append(
                        self._lifecycle.break_at(address, functools.partial(self._changing, name))
                    )

    def _forking(self, thread: Thread) -> bool:
        """The child would inherit the traps but not the debugger, and die of them."""
        if self.kinds:
            self._rearm_on_return(thread)
            fpu.unmask(thread, self.own(thread))
        return False

    def _changing(self, function: str, thread: Thread) -> bool:
        if self._own:
            own, given = self.own(thread), argument(self._process, thread, 0) & fpu.ALL
            if function == "feenableexcept":
                self._own[thread.id] = own.plus(given)
            elif function == "fedisableexcept":
                self._own[thread.id] = fpu.Unmasked(own.sse & ~given, own.x87 & ~given)
            if self.kinds or function != "fesetenv":
                self._rearm_on_return(thread)
        return False

    def disarm_detached(self) -> None:
        """The last resort, for a way of detaching that gave no warning."""
        if self.kinds and self._process.is_local:
            with contextlib.suppress(OSError):
                for thread_id in map(int, os.listdir(f"/proc/{self._process.pid}/task")):
                    with contextlib.suppress(DbgextError), seized(thread_id) as thread:
                        fpu.unmask(thread, self.own(thread))
