"""Breakpoint sequences: each step is armed once the one before has happened."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from dbgext.capture.calls import Call, matches
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.locations import LocationBreakpoint
from dbgext.debugger.control.returns import ReturnHooks
from dbgext.debugger.hooks.unhooked import call_at
from dbgext.debugger.host.base import Breakpoint, Ending, StopCommands, Thread, stopped
from dbgext.debugger.probes.exceptions import RAISE, THROW, describe_thrown, is_new_throw, operator_on_stack
from dbgext.debugger.probes.following import OperatorFollower
from dbgext.debugger.probes.sequence_plan import Plan, Step
from dbgext.debugger.probes.stops import OperatorStop
from dbgext.native.stack import innermost_frame
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError


@dataclass(eq=False)
class _Pass:
    """One way through the steps."""

    thread: int | None = None  # None while any will do
    position: int = 0
    hits: int = 0
    goal: int | None = None  # the step's count, once it has been evaluated
    operator: OperatorStop | None = None  # that of its latest `op:` step
    awaited: Call | None = None  # the operator whose return is its step
    was_passed_by: bool = False  # another thread has got to its step


def _count(thread: Thread, expression: str) -> int:
    count = int(expression) if expression.isdecimal() else thread.evaluate(f"(long)({expression})").integer()
    if count < 1:
        raise DbgextError(f"{expression} is {count}", "counts start at 1")
    return count


def _operator_text(call: Call | None) -> str:
    if call is None:
        return ""
    scope = f" of {call.origin.scope}" if call.origin.scope else ""
    return f" in operator {call.op}{scope}" + (
        f", called at {call.origin.source}" if call.origin.source else ""
    )


class Sequence(OperatorSink, LifecycleSubscriber):
    """The first step counts its hits in all threads, and hands a pass to the thread that completes it."""

    def __init__(
        self, lifecycle: Lifecycle, follower: OperatorFollower, plan: Plan, say: Callable[[str], None]
    ) -> None:
        self._lifecycle = lifecycle
        self._follower = follower
        self._plan, self._steps = plan, plan.steps
        self._say = say
        self._breakpoints: dict[str, list[Breakpoint]] = {}  # by target, so that one hit is one event
        self._armed: set[str] | None = None
        self._returns: ReturnHooks | None = None
        self._has_ended = self._was_reached = False
        self.stays_when_over = False  # even if its commands end with `continue`
        self._failure: str | None = None  # why a run of the program did not do what was asked
        self._command_failure: str | None = None
        self._start_over()

    def _start_over(self) -> None:
        self._first, self._passes = _Pass(), list[_Pass]()
        self._stops = 0
        self._most_stops = None if self._plan.repeats else 1
        self._abandoned: int | None = None  # the position of the last pass whose thread ended

    def start(self) -> None:
        host = self._lifecycle.host
        if self._steps[0].target == "return" and not host.is_live:
            raise DbgextError("a first step of `return` needs a running function", "put a location before it")
        try:
            for target in dict.fromkeys(step.target for step in self._steps if step.has_breakpoint):
                self._breakpoints[target] = []
                for location in (THROW, RAISE) if target == "throw" else (target,):
                    hit = functools.partial(self._hit, target, location)
                    self._breakpoints[target].append(LocationBreakpoint(self._lifecycle, location, hit))
            self._lifecycle.subscribe(self)
            if self._steps[0].target == "return":
                thread = host.current_thread()
                self._passes.append(_Pass(thread.id))
                self._await_return(self._passes[0], thread, self._follower.call_entered_by(thread))
            self._arm()
        except DbgextError:
            self.stop()
            raise

    def stop(self) -> None:
        self._passes, self._most_stops = [], self._stops
        self._follower.listen(None)
        for breakpoints in self._breakpoints.values():
            for breakpoint in breakpoints:
                breakpoint.delete()
        if self._returns:
            self._returns.close()
        self._lifecycle.unsubscribe(self)

    @property
    def is_over(self) -> bool:
        return self._stops == self._most_stops

    def _step_text(self, position: int) -> str:
        return f"step {position + 1} of {len(self._steps)}, `{self._steps[position].text}`"

    def _waiting_for(self, unknown: str) -> str:
        furthest = max(self._passes, key=lambda each: (each.position, each.hits), default=self._first)
        step = self._steps[furthest.position]
        breakpoints = self._breakpoints.get(step.target, [])
        is_unknown = breakpoints and not any(each.is_resolved for each in breakpoints)
        is_unknown = is_unknown or (step.needs_runtime and not self._follower.has_runtime)
        details = [
            unknown if is_unknown else f"seen {furthest.hits} of {furthest.goal or step.repeats} times"
        ]
        if furthest.was_passed_by:
            details.append(f"other threads got there, but it stays in {furthest.thread} without --any-thread")
        if furthest is self._first and self._abandoned is not None:
            details.append(f"it started over when a thread ended before {self._step_text(self._abandoned)}")
        stop = f"stop {self._stops + 1}: " if self._stops else ""
        return f"{stop}{self._step_text(furthest.position)} ({'; '.join(details)})"

    def status(self) -> str:
        if self.is_over:
            return f"all {len(self._steps)} steps have happened" + f" {self._stops} times" * (self._stops > 1)
        return f"waiting for {self._waiting_for('not found yet')}"

    def unmet(self, is_given_up: bool = False) -> str | None:
        """Return why a script must fail. One that `is_given_up` need not wait for the program's end."""
        if self._command_failure or self._was_reached:
            return self._command_failure
        return self._failure or (None if is_given_up else f"it was still {self.status()}")

    def _arm(self) -> None:
        """Keep just the breakpoints that the next steps need."""
        process = self._lifecycle.process
        positions = {each.position for each in self._passes}
        # Only the main thread is sure to last, and no other one need begin a pass while it has its own.
        lasting = (None, None if self._plan.repeats or not process else process.pid)
        if not any(each.thread in lasting for each in self._passes):
            positions.add(0)
        targets = set() if self.is_over else {self._steps[position].target for position in positions}
        if targets != self._armed:
            self._armed = targets
            for target, breakpoints in self._breakpoints.items():
                for breakpoint in breakpoints:
                    breakpoint.enable(target in targets)
        needs_operators = "throw" in targets or any(step.needs_runtime for step in self._steps)
        needs_operators |= any(each.awaited for each in self._passes)
        self._follower.listen(self if needs_operators and not self.is_over else None)

    def _await_return(self, waiting: _Pass, thread: Thread, call: Call | None) -> None:
        waiting.awaited, process = call, self._lifecycle.process
        if call or not (self._returns and process):
            return
        call, entry = call_at(self._lifecycle, process, thread), thread.register("pc")
        if operator := OperatorStop(process, thread, call, None) if call else None:
            operator.note_inputs()

        def left(thread: Thread, returned: bool) -> bool:
            if waiting in self._passes and returned and operator:
                self._follower.hold_returned(thread, operator, entry)
                waiting.operator = operator
            return waiting in self._passes and self._left(waiting, thread, returned)

        self._returns.add(thread, innermost_frame(process, thread).caller(), left)

    def _left(self, waiting: _Pass, thread: Thread, returned: bool) -> bool:
        if returned:
            return self._happened(waiting, thread)
        self._say(f"an exception ended the function that step {waiting.position + 1} waited for")
        if self._plan.repeats:
            self._passes.remove(waiting)
            self._arm()
        return False

    def _may_begin(self, thread: Thread) -> bool:
        if self._steps[0].target == "return" or any(
            each.thread in (None, thread.id) for each in self._passes
        ):
            return False
        for each in list(self._passes):
            if each.thread is not None and not self._lifecycle.host.has_thread(each.thread):
                self._passes.remove(each)
                if self._abandoned is None and not self._plan.repeats:
                    step = self._step_text(each.position)
                    self._say(f"thread {each.thread} ended before {step}, so the sequence starts over")
                self._abandoned = each.position
        return self._plan.repeats or not self._passes

    def _pass_for(self, thread: Thread, fits: Callable[[Step], bool]) -> _Pass | None:
        """Return the pass for which a thread's event is the next step."""
        if self.is_over:
            return None
        waiting = [each for each in self._passes if fits(self._steps[each.position])]
        own = [each for each in waiting if each.thread in (None, thread.id)]
        own += [each for each in waiting if self._follower.works_for(thread.id, each.thread)]
        if own:
            return own[0]
        for each in waiting:
            each.was_passed_by = True
        return self._first if fits(self._steps[0]) and self._may_begin(thread) else None

    def _hit(self, target: str, location: str, thread: Thread) -> bool:
        process = self._lifecycle.process
        is_throw = target == "throw"
        if is_throw and location == RAISE and process and not is_new_throw(process, thread):
            return False
        waiting = self._pass_for(thread, lambda step: step.target == target)
        return waiting is not None and self._happened(waiting, thread, thrower=location if is_throw else None)

    def _completes_step(self, waiting: _Pass, thread: Thread) -> bool:
        step = self._steps[waiting.position]
        try:
            part = "condition"
            if step.condition and not thread.evaluate(f"(int)(({step.condition}) != 0)").integer():
                return False
            part = "count"
            waiting.goal = waiting.goal or _count(thread, step.repeats)
            if self._plan.times and self._most_stops is None:
                self._most_stops = _count(thread, self._plan.times)
        except DbgextError as error:
            raise DbgextError(
                f"stopped at step {waiting.position + 1}, whose {part} failed: {error}"
            ) from None
        waiting.hits += 1
        return waiting.hits >= waiting.goal

    def _happened(
        self, waiting: _Pass, thread: Thread, call: Call | None = None, thrower: str | None = None
    ) -> bool:
        step = self._steps[waiting.position]
        try:
            if not self._completes_step(waiting, thread):
                if step.target == "return":
                    self._await_return(waiting, thread, None)
                return False
        except DbgextError as error:
            self._say(str(error))
            return True
        if waiting is self._first:
            self._first, waiting.thread = _Pass(), None if self._plan.any_thread else thread.id
            self._passes.append(waiting)
        if call:
            waiting.operator = self._follower.hold(thread, call)
        waiting.position, waiting.hits, waiting.goal = waiting.position + 1, 0, None
        waiting.awaited, waiting.was_passed_by = None, False
        if is_last := waiting.position == len(self._steps):
            self._passes.remove(waiting)
            self._follower.hold_only(waiting.operator)
            self._reached(thread, call, thrower)
        elif self._steps[waiting.position].target == "return":
            self._await_return(waiting, thread, call)
        self._arm()
        return is_last

    def _reached(self, thread: Thread, call: Call | None, thrower: str | None) -> None:
        plan, process = self._plan, self._lifecycle.process
        self._stops += 1
        self._was_reached |= self.is_over or not plan.times
        if self.is_over:
            self._passes = []
        if thrower and process:
            call = self._follower.running_in(thread.id) or operator_on_stack(process, thread)
        number = f" (stop {self._stops})" if plan.repeats else ""
        self._say(f"reached `{self._steps[-1].text}`{number}{_operator_text(call)}")
        if thrower and process:
            self._say(f"it throws {describe_thrown(process, thread, thrower)}")
        if plan.commands or plan.goes_on:
            goes_on = plan.goes_on and not (self.is_over and self.stays_when_over)
            commands = StopCommands(plan.commands_at(self._stops), goes_on, self._command_failed)
            self._lifecycle.host.run_at_stop(commands)

    def _command_failed(self, command: str, error: DbgextError) -> None:
        self._command_failure = f"`{command}` failed: {error}"
        self._say(self._command_failure)

    def program_started(self, process: Debuggee) -> None:
        self._returns = ReturnHooks(self._lifecycle, process)
        if self._has_ended:
            self._has_ended = False
            self._arm()

    def program_ended(self, ending: Ending) -> None:
        if ending.kind == "exec":
            return
        if not self.is_over and (self._plan.times or not self._stops):
            self._failure = f"the program ended before {self._waiting_for('not found')}"
            self._say(self._failure)
        self._start_over()
        self._has_ended = True

    def step_began(self, thread: ThreadState) -> bool:
        waiting = self._pass_for(stopped(thread), lambda step: step.target == "executor")
        return waiting is not None and self._happened(waiting, stopped(thread))

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        def fits(step: Step) -> bool:
            return step.target.startswith("op:") and matches(step.target[3:], call.op, call.origin.scope)

        waiting = self._pass_for(stopped(thread), fits)
        return waiting is not None and self._happened(waiting, stopped(thread), call)

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        waiting = next((each for each in self._passes if each.awaited is call), None)
        if waiting and returned and waiting.operator:
            self._follower.hold_returned(stopped(thread), waiting.operator)
        return waiting is not None and self._left(waiting, stopped(thread), returned)

    def refused(self, error: DbgextError) -> None:
        self._say(str(error))
