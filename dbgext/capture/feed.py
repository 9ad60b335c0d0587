"""CallFeed: counts a source's steps and calls, and passes them to a sink."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from dbgext.capture.calls import Call
from dbgext.capture.sink import OperatorSink
from dbgext.native.threads import ThreadState

OnReturn = Callable[[ThreadState, bool], bool]  # told whether the function returned or was unwound


class CallFeed:
    """Whatever returns a bool stops the program with True, if its source can do that."""

    def __init__(self, sink: OperatorSink) -> None:
        self.sink = sink
        self.steps_given = False  # the user marks the steps, so the runtime's own idea of them is ignored
        self._is_closed = False
        self.start_counting()

    def start_counting(self) -> None:
        self.step = self.calls = self.open_calls = 0
        self.steps_begun = 0
        self.joined_late = False

    def begin_step(self, thread: ThreadState, by_user: bool = False) -> bool:
        """Begin a step. What ran before the first belongs to it, unless that was a run under way."""
        if self.steps_given and not by_user:
            return False
        self.step += bool(self.steps_begun) or self.joined_late
        self.steps_begun += 1
        return self.sink.step_began(thread)

    def take_number(self) -> int:
        """Return the number of the next call."""
        self.calls += 1
        return self.calls - 1

    def enter(self, thread: ThreadState, call: Call, step: int | None = None) -> bool:
        """Report a call. `step` is that of its own run, where several threads may be running the model."""
        if self._is_closed:
            return False
        call.step, call.number = self.step if step is None or self.steps_given else step, self.take_number()
        self.open_calls += 1
        return self.sink.operator_entered(thread, call)

    def leave(self, thread: ThreadState, call: Call, returned: bool = True) -> bool:
        self.open_calls -= 1
        return not self._is_closed and self.sink.operator_left(thread, call, returned)


class FunctionFeed(CallFeed, ABC):
    """For a source that sees a runtime's functions begin and return. Each `thread` is entering one."""

    @abstractmethod
    def callers(self, thread: ThreadState) -> Iterable[int]:
        """Return an address in each of the function's callers, the innermost first."""

    @abstractmethod
    def on_return(self, thread: ThreadState, action: OnReturn) -> None: ...

    def follow_run(self, thread: ThreadState, ended: Callable[[], None]) -> None:
        """Tell the sink that the function runs a graph, and when it ends."""

        def left(thread: ThreadState, returned: bool) -> bool:
            ended()
            self.sink.run_left()
            return False

        self.on_return(thread, left)
        self.sink.run_entered()
