"""OperatorFeed: hooks each runtime as its library loads, and passes its operators to a sink."""

from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.returns import OnLeave, ReturnHooks
from dbgext.debugger.host.base import Breakpoint, Ending, OnHit, Thread
from dbgext.debugger.values.adapter import Adapter
from dbgext.debugger.values.libraries import PLUG_INS, adapters
from dbgext.native.process import Module, Process
from dbgext.native.stack import Frame, innermost_frame
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger


def _holds(process: Process, module: Module, adapter: Adapter) -> bool:
    if adapter.traced_in and re.match(adapter.traced_in, module.name):
        return True
    if adapter.is_linked_into and module.is_program and process.host.architecture == "x86_64":
        with contextlib.suppress(DbgextError):
            return adapter.is_linked_into(module)
    return False


class RuntimeHooks:
    """One runtime's breakpoints in one process."""

    def __init__(self, feed: OperatorFeed, process: Process) -> None:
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


class OperatorFeed(LifecycleSubscriber):
    def __init__(self, lifecycle: Lifecycle, sink: OperatorSink, runtime: str | None = None) -> None:
        """With no runtime named, it follows each one that the program loads."""
        self.lifecycle = lifecycle
        self.sink = sink
        self.runtime = runtime
        self.steps_given = False  # the user marks the steps, so the runtime's own idea of them is ignored
        self.hooks: dict[str, RuntimeHooks] = {}
        self._breakpoints: list[Breakpoint] = []
        self._returns: ReturnHooks | None = None
        self._after_exec = False
        self._is_closed = False
        self._reset()

    def _reset(self) -> None:
        self.step = 0
        self.calls = 0
        self.open_calls = 0
        self.found: set[str] = set()
        self.joined_late = False
        self._has_stepped = False

    def start(self) -> None:
        self.lifecycle.subscribe(self)

    def close(self) -> None:
        self._is_closed = True
        self.lifecycle.remove(*self._breakpoints)
        if self._returns:
            self._returns.close()
        self.lifecycle.unsubscribe(self)

    def program_started(self, process: Process) -> None:
        if not self._after_exec:
            self._reset()
        self.hooks, self._breakpoints = {}, []
        self._returns = ReturnHooks(self.lifecycle, process)

    def program_ended(self, ending: Ending) -> None:
        self._after_exec = ending.kind == "exec"

    def module_loaded(self, process: Process, module: Module) -> None:
        for name, adapter in adapters().items():
            try:
                if self.runtime in (None, name) and _holds(process, module, adapter):
                    if process.host.architecture != "x86_64":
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

    def caller(self, thread: Thread) -> Frame | None:
        assert self.lifecycle.process
        return innermost_frame(self.lifecycle.process, thread).caller()

    def on_leave(self, thread: Thread, caller: Frame | None, action: OnLeave) -> None:
        if self._returns and not self._is_closed:
            self._returns.add(thread, caller, self.guarded(action))

    def close_returned(self, thread: Thread) -> bool:
        """Report the calls that have returned to where the thread is now."""
        return self._returns is not None and self._returns.close_returned(thread)

    def begin_step(self, thread: Thread, by_user: bool = False) -> bool:
        """What comes before the first run belongs to step 0, unless it is the rest of a run under way."""
        if self.steps_given and not by_user:
            return False
        self.step += self._has_stepped or self.joined_late
        self._has_stepped = True
        return self.sink.step_began(thread)

    def follow_run(self, thread: Thread, ended: Callable[[], None]) -> None:
        def left(thread: Thread, returned: bool) -> bool:
            ended()
            self.sink.run_left()
            return False

        self.on_leave(thread, self.caller(thread), left)
        self.sink.run_entered()

    def take_number(self) -> int:
        """Return the number of the next call."""
        self.calls += 1
        return self.calls - 1

    def enter(self, thread: Thread, call: Call, step: int | None = None) -> bool:
        """`step` is that of the call's own run, where several threads may be running the model."""
        if self._is_closed:
            return False
        call.step, call.number = self.step if step is None or self.steps_given else step, self.take_number()
        self.open_calls += 1
        return self.sink.operator_entered(thread, call)

    def leave(self, thread: Thread, call: Call, returned: bool = True) -> bool:
        self.open_calls -= 1
        return not self._is_closed and self.sink.operator_left(thread, call, returned)

    def follow(self, thread: Thread, call: Call, caller: Frame | None) -> bool:
        """Report a call that ends when the thread gets back to `caller`."""
        self.on_leave(thread, caller, lambda thread, returned: self.leave(thread, call, returned))
        return self.enter(thread, call)
