"""Spans: the time from a function's entry until it returns or is unwound."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from dbgext.errors import DbgextError
from dbgext.host.base import Ending, Thread
from dbgext.native.monitor import Monitor, Watcher
from dbgext.native.process import Process
from dbgext.native.returns import ReturnHooks
from dbgext.native.stack import innermost_frame
from dbgext.runtimes.operators import Call, Observer
from dbgext.runtimes.tracker import Tracker


class Span(Protocol):
    was_entered: bool

    @property
    def is_resolved(self) -> bool: ...

    def close(self) -> None: ...


class _FunctionSpan(Watcher):
    def __init__(
        self, monitor: Monitor, location: str, entered: Callable[[], None], left: Callable[[], None]
    ) -> None:
        self._monitor = monitor
        self._entered = entered
        self._left = left
        self._returns: ReturnHooks | None = None
        self.was_entered = False
        self._breakpoint = monitor.host.add_breakpoint(location, self._hit)
        monitor.subscribe(self)

    @property
    def is_resolved(self) -> bool:
        return self._breakpoint.is_resolved

    def program_started(self, process: Process) -> None:
        self._returns = ReturnHooks(self._monitor, process)
        self.was_entered = False

    def program_ended(self, ending: Ending) -> None:
        self._returns = None

    def _hit(self, thread: Thread) -> bool:
        if self._returns and self._monitor.process:
            self._returns.add(thread, innermost_frame(self._monitor.process, thread).caller(), self._leave)
            self.was_entered = True
            self._entered()
        return False

    def _leave(self, thread: Thread, returned: bool) -> bool:
        self._left()
        return False

    def close(self) -> None:
        self._breakpoint.delete()
        if self._returns:
            self._returns.close()
        self._monitor.unsubscribe(self)


class _ExecutorSpan(Observer):
    """A graph executor's run; in an eager runtime, each operator."""

    def __init__(self, monitor: Monitor, entered: Callable[[], None], left: Callable[[], None]) -> None:
        self._host = monitor.host
        self._entered = entered
        self._left = left
        self.was_entered = False
        self._tracker = Tracker(monitor, self)
        self._tracker.start()

    @property
    def is_resolved(self) -> bool:
        return bool(self._tracker.found)

    def run_entered(self) -> None:
        self.was_entered = True
        self._entered()

    def run_left(self) -> None:
        self._left()

    def operator_entered(self, thread: Thread, call: Call) -> bool:
        self.run_entered()
        return False

    def operator_left(self, thread: Thread, call: Call, returned: bool) -> bool:
        self._left()
        return False

    def refused(self, error: DbgextError) -> None:
        self._host.write(f"fpe-trap: {error}")

    def close(self) -> None:
        self._tracker.close()


def watch_span(
    monitor: Monitor, location: str, entered: Callable[[], None], left: Callable[[], None]
) -> Span:
    if location == "executor":
        return _ExecutorSpan(monitor, entered, left)
    return _FunctionSpan(monitor, location, entered, left)
