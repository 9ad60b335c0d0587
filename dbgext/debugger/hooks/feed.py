"""OperatorFeed: hooks each runtime as its library loads, and passes its operators to a sink."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable

from dbgext.capture.calls import Call
from dbgext.capture.feed import FunctionFeed, OnReturn
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.returns import OnLeave, ReturnHooks
from dbgext.debugger.host.base import Breakpoint, Ending, OnHit, Thread, stopped
from dbgext.native.process import Module
from dbgext.native.runtimes import PLUG_INS, runtimes
from dbgext.native.stack import Frame, innermost_frame, places_from
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger


class RuntimeHooks:
    """One runtime's breakpoints in one process."""

    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        self.feed = feed
        self.process = process
        self.sink = feed.sink

    def install(self, module: Module) -> None:
        """Called for each of the runtime's libraries. Raises DbgextError for an unsupported build."""

    def other_module_loaded(self, module: Module) -> None:
        pass

    def hook(self, module: Module, symbol: str, on_hit: OnHit) -> list[Breakpoint]:
        """Break at each function whose mangled name matches, apart from the cold parts of functions."""
        found = module.matching(symbol)
        return [self.feed.break_at(at, on_hit) for at in {s.address for s in found if "cold" not in s.name}]

    def unsupported(self, runtime: str, version: str | None, lacking: str) -> DbgextError:
        return DbgextError(
            f"{runtime} {version or '(unknown release)'} cannot be traced: it has no {lacking}",
            "see docs/runtimes.md for supported releases, or hook a function with --at",
        )


class OperatorFeed(FunctionFeed, LifecycleSubscriber):
    def __init__(self, lifecycle: Lifecycle, sink: OperatorSink, runtime: str | None = None) -> None:
        """With no runtime named, it follows each one that the program loads."""
        super().__init__(sink)
        self.lifecycle = lifecycle
        self.runtime = runtime
        self.found: set[str] = set()
        self.hooks: dict[str, RuntimeHooks] = {}
        self._breakpoints: list[Breakpoint] = []
        self._returns: ReturnHooks | None = None
        self._after_exec = False

    def start(self) -> None:
        self.lifecycle.subscribe(self)

    def close(self) -> None:
        self._is_closed = True
        self.lifecycle.remove(*self._breakpoints)
        if self._returns:
            self._returns.close()
        self.lifecycle.unsubscribe(self)

    def program_started(self, process: Debuggee) -> None:
        if not self._after_exec:
            self.start_counting()
            self.found = set()
        self.hooks, self._breakpoints = {}, []
        self._returns = ReturnHooks(self.lifecycle, process)

    def program_ended(self, ending: Ending) -> None:
        self._after_exec = ending.kind == "exec"

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        for name, runtime in runtimes().items():
            try:
                if self.runtime in (None, name) and runtime.is_traced_in(module):
                    if process.architecture != "x86_64":
                        if module.is_program:  # it may still be followed with --at
                            continue
                        raise DbgextError(f"{name} can be traced only on x86-64", "hook a function with --at")
                    if name not in self.hooks:
                        hooks = importlib.import_module(f"{PLUG_INS}.{name}.hooks").Hooks(self, process)
                        self.hooks[name] = hooks
                        self.found.add(name)
                        for earlier in process.modules[: process.modules.index(module)]:
                            hooks.other_module_loaded(earlier)
                    logger(__name__).info("hooking %s in %s", name, module.path)
                    self.hooks[name].install(module)
                elif name in self.hooks:
                    self.hooks[name].other_module_loaded(module)
            except DbgextError as error:
                self.sink.refused(error)

    def guarded(self, action: Callable[..., bool]) -> Callable[..., bool]:
        """A hook that fails costs one operator, which is counted; it does not stop the program."""

        def run(*arguments: object) -> bool:
            try:
                return not self._is_closed and action(*arguments)
            except Exception as error:
                logger(__name__).exception("a hook failed")
                self.sink.missed(f"a hook failed: {getattr(error, 'cause', None) or one_line(error)}")
                return False

        return run

    def break_at(self, address: int, on_hit: OnHit) -> Breakpoint:
        self._breakpoints.append(self.lifecycle.break_at(address, self.guarded(on_hit)))
        return self._breakpoints[-1]

    def caller(self, thread: ThreadState) -> Frame | None:
        assert self.lifecycle.process
        return innermost_frame(self.lifecycle.process, thread).caller()

    def on_leave(self, thread: Thread, caller: Frame | None, action: OnLeave) -> None:
        if self._returns and not self._is_closed:
            self._returns.add(thread, caller, self.guarded(action))

    def callers(self, thread: ThreadState) -> Iterable[int]:
        return places_from(self.caller(thread))

    def on_return(self, thread: ThreadState, action: OnReturn) -> None:
        self.on_leave(stopped(thread), self.caller(thread), action)

    def close_returned(self, thread: Thread) -> bool:
        """Report the calls that have returned to where the thread is now."""
        return self._returns is not None and self._returns.close_returned(thread)

    def follow(self, thread: Thread, call: Call, caller: Frame | None) -> bool:
        """Report a call that ends when the thread gets back to `caller`."""
        self.on_leave(thread, caller, lambda thread, returned: self.leave(thread, call, returned))
        return self.enter(thread, call)
