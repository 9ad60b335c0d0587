"""OperatorFollower: keeps track of the operator that a stop belongs to, for as long as that is true."""

from __future__ import annotations

from collections import Counter

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.hooks.unhooked import call_at
from dbgext.debugger.host.base import Breakpoint, Ending, Thread
from dbgext.debugger.probes.stops import Moment, OperatorStop, Position
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError


class OperatorFollower(OperatorSink, LifecycleSubscriber):
    """One feed serves one sequence after another, so that steps go on counting and open calls stay known.

    The feed stays on at a stop. Its breakpoints are what holds back a runtime's other threads there.
    """

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._feed: OperatorFeed | None = None
        self._listener: OperatorSink | None = None
        self._held: OperatorStop | None = None
        self._guard: Breakpoint | None = None
        self._is_subscribed = False
        self._counts: Counter[tuple[str, str | None]] | None = None  # in this step; None after a late start
        self._step = 0
        self._forget_threads()

    def _forget_threads(self) -> None:
        self._running: dict[int, Call] = {}  # by thread
        self._starters: set[int] = set()  # threads that have begun a step
        self._workers: set[int] = set()  # those that have run operators of a graph, or of a backward pass
        self._open_runs = 0

    def running_in(self, thread_id: int) -> Call | None:
        return self._running.get(thread_id)

    def works_for(self, thread_id: int, other: int | None) -> bool:
        """Whether a thread is one of the runtime's own, to which the other may have handed its operators."""
        return thread_id in self._workers - self._starters and other in self._starters | self._workers

    @property
    def has_runtime(self) -> bool:
        return bool(self._feed and self._feed.found)

    def listen(self, listener: OperatorSink | None) -> None:
        self._listener = listener
        self._settle()

    def _settle(self) -> None:
        """Keep just the breakpoints that are needed now."""
        needs_feed = bool(self._listener or (self._held and not self._guard))
        if self._feed and not needs_feed:
            self._feed.close()
            self._feed = None
            self._forget_threads()
        if self._is_subscribed != bool(needs_feed or self._held):
            self._is_subscribed = not self._is_subscribed
            (self._lifecycle.subscribe if self._is_subscribed else self._lifecycle.unsubscribe)(self)
        if needs_feed and not self._feed:
            self._feed = OperatorFeed(self._lifecycle, self)
            self._feed.start()
            self._counts = None if self._feed.found else Counter()

    def _hold(self, stop: OperatorStop | None, guard: Breakpoint | None = None) -> None:
        self._lifecycle.remove(*filter(None, [self._guard]))
        self._held, self._guard = stop, guard
        self._settle()

    def hold(self, thread: Thread, call: Call) -> OperatorStop:
        """Keep the call that is being entered now."""
        assert self._lifecycle.process
        position = Position(call.step, self._counts[call.op, call.origin.scope] - 1) if self._counts else None
        stop = OperatorStop(self._lifecycle.process, thread, call, position)
        stop.note_inputs()
        self._hold(stop)
        return stop

    def hold_only(self, stop: OperatorStop | None) -> None:
        """Go back to an operator if it still runs, since another thread's may have been held since."""
        if stop and stop is not self._held:
            self._hold(stop if self._running.get(stop.call.thread) is stop.call else None)

    def hold_returned(self, thread: Thread, stop: OperatorStop, entry: int | None = None) -> None:
        """Keep an operator that returns now. One that no feed follows lasts until another passes `entry`."""

        def passed(thread: Thread) -> bool:
            self._hold(None)
            return False

        if stop.moment is not Moment.RETURN:
            stop.returned(thread)
        self._hold(stop, self._lifecycle.break_at(entry, passed) if entry else None)

    def call_entered_by(self, thread: Thread) -> Call | None:
        """The held call, if the thread is still at its start."""
        held = self._held
        return held.call if held and held.moment is Moment.ENTRY and held.is_still_at(thread) else None

    def _has_moved(self, stop: OperatorStop) -> bool:
        host, places = self._lifecycle.host, list[bool]()
        if stop.is_still_at(host.current_thread()):
            return False
        if host.current_thread().id != stop.hit.id:
            host.with_all_threads(lambda threads: places.extend(map(stop.is_still_at, threads)))
        return not any(places)

    def current(self, process: Debuggee) -> OperatorStop | None:
        if process.host.is_in_kernel:
            return None
        held = self._held if self._lifecycle.process and self._lifecycle.process.pid == process.pid else None
        if held and held.moment is not Moment.INSIDE:
            if not self._has_moved(held):
                return held
            if held.moment is Moment.ENTRY:
                held.moment = Moment.INSIDE
            else:
                self._hold(held := None)
        thread = process.host.current_thread()
        call = call_at(self._lifecycle, process, thread)
        return OperatorStop(process, thread, call, None) if call else held

    def program_started(self, process: Debuggee) -> None:
        self._counts = Counter()
        self._forget_threads()

    def program_ended(self, ending: Ending) -> None:
        self._hold(None)

    def _went_on(self, thread: ThreadState, call: Call | None) -> None:
        """One hit may end an operator and begin the next, and other threads may hit at the same stop."""
        held = self._held
        is_over = held and held.moment is Moment.RETURN and thread is not held.hit
        if held and is_over and (call is None or call.thread == held.call.thread):
            self._hold(None)

    def run_entered(self) -> None:
        self._open_runs += 1

    def run_left(self) -> None:
        self._open_runs = max(self._open_runs - 1, 0)

    def step_began(self, thread: ThreadState) -> bool:
        self._starters.add(thread.id)
        self._went_on(thread, None)
        return bool(self._listener and self._listener.step_began(thread))

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        self._went_on(thread, call)
        self._running[thread.id] = call
        if self._open_runs or call.origin.phase == "backward":
            self._workers.add(thread.id)
        if self._counts is not None:
            if call.step != self._step:
                self._counts, self._step = Counter(), call.step
            self._counts[call.op, call.origin.scope] += 1
        return bool(self._listener and self._listener.operator_entered(thread, call))

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        self._went_on(thread, call)
        if self._running.get(call.thread) is call:
            del self._running[call.thread]
        if self._held and call is self._held.call:
            self._held.returned(thread) if returned else self._hold(None)
        return bool(self._listener and self._listener.operator_left(thread, call, returned))

    def refused(self, error: DbgextError) -> None:
        if self._listener:
            self._listener.refused(error)
