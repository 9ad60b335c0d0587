"""StepResults: the tensors that an eager model's outermost module returns.

CPython calls a module from the native function in its class's `tp_call` slot, so a return hook there sees
the result. Every inner module returns to the same address, at the cost of a stop. So once a model has
repeated itself, the hook waits until the step reaches its last operator, or takes another way.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from dbgext.capture.calls import Operand
from dbgext.capture.sources.python.eager import Modules, ModuleStyle
from dbgext.capture.sources.python.origins import symbol_names
from dbgext.capture.sources.python.returned import outputs_in
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import stopped
from dbgext.native.python import Python, PythonFrame
from dbgext.native.stack import Frame, innermost_frame
from dbgext.native.threads import ThreadState

_REPEATS_TO_TRUST = 3
_MOST_OPERATORS = 100_000  # in a step that is remembered
_MOST_MODELS = 64
_MOST_FRAMES_TO_THE_SLOT, _SLOT_FUNCTION_BYTES = 8, 2048


@dataclass
class _Step:
    model: Hashable
    number: int
    expected: list[str]  # its operators, if they can be foreseen
    operators: list[str] = field(default_factory=list)
    is_hooked: bool = False


class StepResults:
    def __init__(
        self, feed: OperatorFeed, python: Python, as_operand: Callable[[int, str, int], Operand | None]
    ) -> None:
        self._feed = feed
        self._python = python
        self._as_operand = as_operand
        self._steps: dict[int, _Step] = {}  # by thread
        self._habits: dict[
            Hashable, tuple[list[str], int]
        ] = {}  # a model's last operators, and their repeats

    def began(self, thread: ThreadState, model: Hashable) -> None:
        """`model` stands for a module and the way in which it is called."""
        if unseen := self._steps.get(thread.id):  # it ended sooner than it used to
            self._habits.pop(unseen.model, None)
            self._feed.sink.missed("what a model returned was not seen")
        operators, repeats = self._habits.get(model, ([], 0))
        self._steps[thread.id] = _Step(
            model, self._feed.step, operators if repeats >= _REPEATS_TO_TRUST else []
        )

    def operator(self, thread: ThreadState, op: str, stack: list[PythonFrame], call: PythonFrame) -> None:
        """Before each top-level operator of a step. `call` is the outermost module's frame."""
        step = self._steps.get(thread.id)
        if step is None:
            return
        place = len(step.operators)
        if place < _MOST_OPERATORS:
            step.operators.append(op)
        if step.is_hooked or (place + 1 < len(step.expected) and step.expected[place] == op):
            return
        step.is_hooked = True
        if frame := self._receiver(thread, stack, call):
            self._feed.on_leave(
                stopped(thread), frame, lambda thread, returned: self._ended(thread, step, returned)
            )

    def _native_callers(
        self, thread: ThreadState, stack: list[PythonFrame], frame: PythonFrame
    ) -> Iterator[Frame]:
        """Those beyond the interpreter's loop that runs a frame, if C called that frame."""
        process = self._feed.lifecycle.process
        assert process
        innermost = innermost_frame(process, thread)
        if inside := self._python.native_place(thread, stack, frame):
            frames = innermost.outward() if inside > innermost.sp else []
            return itertools.dropwhile(lambda each: each.sp <= inside, frames)
        listed = list(innermost.outward())  # before 3.11, each Python frame has a native one
        loops = [n for n, name in enumerate(symbol_names(process, listed)) if "EvalFrameDefault" in name]
        return iter(listed[loops[stack.index(frame)] + 1 :] if len(loops) == len(stack) else [])

    def _receiver(self, thread: ThreadState, stack: list[PythonFrame], call: PythonFrame) -> Frame | None:
        """The native frame that gets the module's result."""
        slot = self._python.objects.call_slot(self._python.local(call, 0))
        callers = itertools.islice(self._native_callers(thread, stack, call), _MOST_FRAMES_TO_THE_SLOT)
        if near := [frame for frame in callers if 0 < frame.pc - slot < _SLOT_FUNCTION_BYTES]:
            return min(near, key=lambda frame: frame.pc)
        # `model.__call__(x)` passes no slot, but hands `*args` on through C. Far more calls return there.
        inner = stack[: stack.index(call)]
        return next(self._native_callers(thread, stack, inner[-1]), None) if inner else None

    def _ended(self, thread: ThreadState, step: _Step, returned: bool) -> bool:
        if self._steps.get(thread.id) is step:
            del self._steps[thread.id]
        if len(self._habits) >= _MOST_MODELS:
            self._habits.pop(next(iter(self._habits)))
        operators, repeats = self._habits.pop(step.model, ([], 0))
        self._habits[step.model] = step.operators, repeats + 1 if operators == step.operators else 1
        if returned and (result := thread.register("rax")):
            self._feed.sink.results_seen(
                thread, step.number, outputs_in(self._python.objects, result, self._as_operand)
            )
        return False


def hooked_modules(feed: OperatorFeed, python: Python, style: ModuleStyle) -> Modules:
    """Return the program's modules, with a hook for what each step returns."""
    return Modules(feed, python, style, StepResults(feed, python, style.as_operand))
