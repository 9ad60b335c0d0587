"""Keeping every thread's traps as they should be, whatever the program does to them."""

from __future__ import annotations

import contextlib
import functools
import re
import signal
from collections.abc import Callable

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.control.returns import ReturnHooks
from dbgext.debugger.host.base import Breakpoint, OnHit, Thread
from dbgext.debugger.host.ptrace import seized
from dbgext.debugger.probes import fpu
from dbgext.native.process import Module
from dbgext.native.stack import Frame, argument, innermost_frame
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import has_ended, signals_of, threads_of

_C_LIBRARY = re.compile(r"lib(c|m|pthread)[.-]|ld-musl")
_CHANGES_TRAPS = ("fesetenv", "fesetmode", "feenableexcept", "fedisableexcept")


class Arming:
    """The traps of one process."""

    def __init__(
        self,
        lifecycle: Lifecycle,
        process: Debuggee,
        is_busy: Callable[[Thread], bool],
        say: Callable[[str], None],
    ) -> None:
        self._lifecycle = lifecycle
        self._process = process
        self._is_busy = is_busy
        self._returns = ReturnHooks(lifecycle, process)
        self._hooks: list[Breakpoint] = []
        self._own: dict[int, fpu.Unmasked] = {}  # what the program itself has asked for, by thread
        self.kinds = 0  # those that are armed now
        self.x87_kinds = fpu.ALL  # those of them that x87 may trap too
        self.muted: set[int] = set()
        self._say_once = functools.cache(say)
        self._mask_hooks: list[Breakpoint] = []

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
        self._watch_masks()
        for thread in threads:
            if not self._is_busy(thread):
                self.apply(thread)

    def apply(self, thread: Thread) -> None:
        if self._own:
            kinds, own = 0 if thread.id in self.muted else self.kinds, self.own(thread)
            if kinds and self._would_lose_its_handling(thread):
                kinds = self._spare()
            fpu.unmask(thread, fpu.Unmasked(own.sse | kinds, own.x87 | kinds & self.x87_kinds))

    def _has_sigfpe(self, thread_id: int, field: str) -> bool:
        return self._process.is_local and signal.SIGFPE in signals_of(thread_id, field)

    def _would_lose_its_handling(self, thread: Thread) -> bool:
        """Linux resets SIGFPE to its default at a trap that is blocked or ignored, before any stop."""
        is_caught = self._has_sigfpe(thread.id, "SigCgt")
        return self._has_sigfpe(thread.id, "SigBlk" if is_caught else "SigIgn")

    def _spare(self) -> int:
        self._say_once("a thread that blocks or ignores SIGFPE is not armed: a trap would reset the handler")
        return 0

    def _watch_masks(self) -> None:
        is_at_stake = bool(self.kinds) and self._has_sigfpe(self._process.pid, "SigCgt")
        for hook in self._mask_hooks:
            hook.enable(is_at_stake)

    def _masking(self, thread: Thread) -> bool:
        how, signals = (argument(self._process, thread, number) for number in range(2))
        with contextlib.suppress(DbgextError):  # no set was given
            is_named = self._process.memory.pointer(signals) >> signal.SIGFPE - 1 & 1
            if is_named and how != signal.SIG_UNBLOCK:
                fpu.unmask(thread, self.own(thread).plus(self._spare()))
            elif self._has_sigfpe(thread.id, "SigBlk"):
                self._rearm_on_return(thread)
        return False

    def _setting_handler(self, thread: Thread) -> bool:
        def done(thread: Thread, returned: bool) -> bool:
            self._process.host.with_all_threads(lambda threads: self._set(self.kinds, threads))
            return False

        number, action = (argument(self._process, thread, number) for number in range(2))
        if self.kinds and action and number & 0xFFFFFFFF == signal.SIGFPE:
            self._returns.add(thread, innermost_frame(self._process, thread).caller(), done)
        return False

    def _exiting(self, thread: Thread) -> bool:
        if unseen := fpu.x87_flags(thread) & self.kinds & ~self.x87_kinds:
            names = " and ".join(fpu.kind_names(unseen))
            self._say_once(f"long double code raised {names}; `fpe-trap on` in a debugger shows where")
        return False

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
            self._hook(module, "_Fork" if module.find("_Fork") else "fork", self._forking)
            self._hook(module, "sigaction", self._setting_handler)
            self._hook(module, "exit", self._exiting)
            for name in ("pthread_sigmask", "sigprocmask"):
                self._mask_hooks += self._hook(module, name, self._masking)
            self._watch_masks()
            for name in _CHANGES_TRAPS:
                self._hook(module, name, functools.partial(self._changing, name))

    def _hook(self, module: Module, function: str, on_hit: OnHit) -> list[Breakpoint]:
        address = module.find(function)
        hooks = [self._lifecycle.break_at(address, on_hit)] if address else []
        self._hooks += hooks
        return hooks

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
        if self.kinds and self._process.is_local and not has_ended(self._process.pid):
            for thread_id in threads_of(self._process.pid):
                with contextlib.suppress(DbgextError, OSError), seized(thread_id) as thread:
                    fpu.unmask(thread, self.own(thread))
