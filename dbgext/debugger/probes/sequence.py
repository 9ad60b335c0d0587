"""Breakpoint sequences: each step is armed once the one before has happened."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import Call, matches
from dbgext.capture.sink import OperatorSink
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.locations import LocationBreakpoint
from dbgext.debugger.control.returns import ReturnHooks
from dbgext.debugger.hooks.unhooked import call_at
from dbgext.debugger.host.base import Breakpoint, Ending, Thread, stopped
from dbgext.debugger.probes.following import OperatorFollower
from dbgext.debugger.probes.stops import OperatorStop
from dbgext.native.stack import innermost_frame
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError

_STEP = re.compile(
    r"(?P<target>.*?)(?<!\s)(?:\s+x(?P<count>\d{1,18}))?"
    r"(?:\s+if\s+(?P<condition>.*?)(?<!\s))?(?:\s+x(?P<late>\d{1,18}))?",
    re.DOTALL,
)
_THROWS = ("__cxa_throw", "__cxa_rethrow")


class Step(NamedTuple):
    target: str
    repeats: int
    condition: str | None
    text: str

    @property
    def needs_runtime(self) -> bool:
        return self.target == "executor" or self.target.startswith("op:")


def parse_step(text: str) -> Step:
    found = _STEP.fullmatch(text.strip())
    if found is None or found["target"] in ("", "op:") or found["target"].endswith(" if"):
        raise DbgextError(f"'{text}' is not a step", "write LOCATION, executor, op:PATTERN, throw or return")
    repeats = int(found["count"] or found["late"] or 1)
    if repeats == 0:
        raise DbgextError(f"the count in '{text}' is 0", "counts start at x1")
    return Step(found["target"], repeats, found["condition"], text.strip())


class Sequence(OperatorSink, LifecycleSubscriber):
    def __init__(
        self, lifecycle: Lifecycle, follower: OperatorFollower, steps: list[Step], say: Callable[[str], None]
    ) -> None:
        self._lifecycle = lifecycle
        self._say = say
        self.steps = steps
        self.position = 0
        self.hits = 0
        self._breakpoints: dict[int, list[Breakpoint]] = {}
        self._follower = follower
        self._returns: ReturnHooks | None = None
        self._awaited: Call | None = None
        self._has_ended = False

    def start(self) -> None:
        host = self._lifecycle.host
        if self.steps[0].target == "return" and not host.is_live:
            raise DbgextError("a first step of `return` needs a running function", "put a location before it")
        try:
            for number, step in enumerate(self.steps):
                if not step.needs_runtime and step.target != "return":
                    for location in _THROWS if step.target == "throw" else [step.target]:
                        self._add_breakpoint(number, location)
            self._lifecycle.subscribe(self)
            thread = host.current_thread() if host.is_live else None
            self._arm(thread, self._follower.call_entered_by(thread) if thread else None)
        except DbgextError:
            self.stop()
            raise

    def _add_breakpoint(self, number: int, location: str) -> None:
        def hit(thread: Thread) -> bool:
            return number == self.position and self._happened(thread)

        self._breakpoints.setdefault(number, []).append(LocationBreakpoint(self._lifecycle, location, hit))

    def stop(self) -> None:
        self.position = len(self.steps)
        self._arm(None)
        for breakpoints in self._breakpoints.values():
            for breakpoint in breakpoints:
                breakpoint.delete()
        if self._returns:
            self._returns.close()
        self._lifecycle.unsubscribe(self)

    @property
    def _step(self) -> Step | None:
        return self.steps[self.position] if self.position < len(self.steps) else None

    def waiting_for(self) -> str | None:
        if (step := self._step) is None:
            return None
        breakpoints = self._breakpoints.get(self.position, [])
        is_unknown = breakpoints and not any(each.is_resolved for each in breakpoints)
        is_unknown = is_unknown or (step.needs_runtime and not self._follower.has_runtime)
        detail = "not found yet" if is_unknown else f"seen {self.hits} of {step.repeats} times"
        return f"step {self.position + 1} of {len(self.steps)}, `{step.text}` ({detail})"

    def _arm(self, thread: Thread | None, call: Call | None = None) -> None:
        for number, breakpoints in self._breakpoints.items():
            for breakpoint in breakpoints:
                breakpoint.enable(number == self.position)
        step, self._awaited = self._step, None
        if step and step.target == "return":
            self._awaited = call
            if thread and not call:
                self._await_return(thread)
        needs_operators = self._awaited or any(each.needs_runtime for each in self.steps[self.position :])
        self._follower.listen(self if needs_operators else None)

    def _await_return(self, thread: Thread) -> None:
        position, process = self.position, self._lifecycle.process
        if not (self._returns and process):
            return
        call, entry = call_at(self._lifecycle, process, thread), thread.register("pc")
        if operator := OperatorStop(process, thread, call, None) if call else None:
            operator.note_inputs()

        def left(thread: Thread, returned: bool) -> bool:
            if position == self.position and returned and operator:
                self._follower.hold_returned(thread, operator, entry)
            if position == self.position and not returned:
                self._say(f"an exception ended the function that step {position + 1} waited for")
            return position == self.position and returned and self._happened(thread)

        self._returns.add(thread, innermost_frame(process, thread).caller(), left)

    def _holds(self, thread: Thread, condition: str | None) -> bool:
        return condition is None or thread.evaluate(f"(int)(({condition}) != 0)").integer() != 0

    def _happened(self, thread: Thread, call: Call | None = None) -> bool:
        step = self.steps[self.position]
        try:
            self.hits += self._holds(thread, step.condition)
        except DbgextError as error:
            self._say(f"stopped at step {self.position + 1}, whose condition failed: {error}")
            return True
        if self.hits < step.repeats:
            if step.target == "return":
                self._awaited = None
                self._await_return(thread)
            return False
        if call and step.target != "return":
            self._follower.hold(thread, call)
        self.position, self.hits = self.position + 1, 0
        self._arm(thread, call)
        if self._step is None:
            operator = (
                f" in operator {call.op}" + (f" of {call.origin.scope}" if call.origin.scope else "")
                if call
                else ""
            )
            source = f", called at {call.origin.source}" if call and call.origin.source else ""
            self._say(f"reached `{step.text}`{operator}{source}")
        return self._step is None

    def program_started(self, process: Debuggee) -> None:
        self._returns = ReturnHooks(self._lifecycle, process)
        if self._has_ended:
            self._has_ended = False
            self._arm(None)

    def program_ended(self, ending: Ending) -> None:
        if ending.kind != "exec":
            if waiting := self.waiting_for():
                self._say(f"the program ended before {waiting.replace(' yet', '')}")
            self.position = self.hits = 0
            self._has_ended = True

    def step_began(self, thread: ThreadState) -> bool:
        return self._step is not None and self._step.target == "executor" and self._happened(stopped(thread))

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        target = self._step.target if self._step else ""
        return (
            target.startswith("op:")
            and matches(target[3:], call.op, call.origin.scope)
            and self._happened(stopped(thread), call)
        )

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        return call is self._awaited and returned and self._happened(stopped(thread))

    def refused(self, error: DbgextError) -> None:
        self._say(str(error))
