"""Spans: the time from a function's entry until it returns or is unwound."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.locations import LocationBreakpoint
from dbgext.debugger.control.returns import ReturnHooks
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Ending, Thread
from dbgext.native.stack import Frame, innermost_frame
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError


class Span(Protocol):
    was_entered: bool

    @property
    def is_resolved(self) -> bool: ...

    def join(self) -> None:
        """Count the calls that are already under way."""

    def close(self) -> None: ...


class _FunctionSpan(LifecycleSubscriber):
    def __init__(
        self, lifecycle: Lifecycle, location: str, entered: Callable[[], None], left: Callable[[], None]
    ) -> None:
        self._lifecycle = lifecycle
        self._entered = entered
        self._left = left
        self._returns: ReturnHooks | None = None
        self.was_entered = False
        self._breakpoint = LocationBreakpoint(lifecycle, location, self._hit)
        lifecycle.subscribe(self)

    @property
    def is_resolved(self) -> bool:
        return self._breakpoint.is_resolved

    def program_started(self, process: Debuggee) -> None:
        self._returns = ReturnHooks(self._lifecycle, process)
        self.was_entered = False

    def program_ended(self, ending: Ending) -> None:
        self._returns = None

    def join(self) -> None:
        if self._lifecycle.process and self.is_resolved:
            self._lifecycle.host.with_all_threads(functools.partial(self._join, self._lifecycle.process))

    def _join(self, process: Debuggee, threads: list[Thread]) -> None:
        functions = {process.function_at(address) for address in self._breakpoint.addresses} - {None}
        for thread in threads:
            frames = innermost_frame(process, thread).outward()
            inside = [frame for frame in frames if process.function_at(frame.place) in functions]
            if inside:
                self._enter(thread, inside[-1].caller())

    def _hit(self, thread: Thread) -> bool:
        if self._lifecycle.process:
            self._enter(thread, innermost_frame(self._lifecycle.process, thread).caller())
        return False

    def _enter(self, thread: Thread, caller: Frame | None) -> None:
        if self._returns:
            self._returns.add(thread, caller, self._leave)
            self.was_entered = True
            self._entered()

    def _leave(self, thread: Thread, returned: bool) -> bool:
        self._left()
        return False

    def close(self) -> None:
        self._breakpoint.delete()
        if self._returns:
            self._returns.close()
        self._lifecycle.unsubscribe(self)


class _ExecutorSpan(OperatorSink):
    """A graph executor's run; in an eager runtime, each operator."""

    def __init__(self, lifecycle: Lifecycle, entered: Callable[[], None], left: Callable[[], None]) -> None:
        self._host = lifecycle.host
        self._entered = entered
        self._left = left
        self.was_entered = False
        self._feed = OperatorFeed(lifecycle, self)
        self._feed.start()

    @property
    def is_resolved(self) -> bool:
        return bool(self._feed.found)

    def join(self) -> None:
        """A run under way is armed from its next operator on."""

    def run_entered(self) -> None:
        self.was_entered = True
        self._entered()

    def run_left(self) -> None:
        self._left()

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        self.run_entered()
        return False

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        self._left()
        return False

    def refused(self, error: DbgextError) -> None:
        self._host.write(f"fpe-trap: {error}")

    def close(self) -> None:
        self._feed.close()


def watch_span(
    lifecycle: Lifecycle, location: str, entered: Callable[[], None], left: Callable[[], None]
) -> Span:
    if location == "executor":
        return _ExecutorSpan(lifecycle, entered, left)
    return _FunctionSpan(lifecycle, location, entered, left)
