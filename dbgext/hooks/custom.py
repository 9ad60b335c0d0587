"""Any other executor: the user names a function, and expressions for its tensors."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.hooks.feed import OperatorFeed
from dbgext.hooks.origins import Origins
from dbgext.host.base import Thread, is_source_line
from dbgext.host.values import Value
from dbgext.native.process import Process
from dbgext.record.calls import Call, Operand, operand
from dbgext.support.demangle import short_name
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView
from dbgext.values import cxx
from dbgext.values.expressions import TensorExpression
from dbgext.values.resolve import apply_flags, locate


class CustomOperator(NamedTuple):
    location: str
    name: str | None
    inputs: list[TensorExpression]
    outputs: list[TensorExpression]


def _container(value: Value) -> Value | None:
    """The object that an expression leads to, if the function could still resize or reallocate it."""
    while True:
        if cxx.is_smart_pointer(value.type):
            value = cxx.pointer_inside(value) or value
        if value.type.kind not in ("reference", "pointer") or value.type.target.kind != "struct":
            return value if value.type.kind == "struct" and value.address else None
        value = value.dereference()


class CustomHook:
    def __init__(self, feed: OperatorFeed, operator: CustomOperator) -> None:
        self._feed = feed
        self._operator = operator
        self._depths: dict[int, int] = {}
        self._origins: tuple[Process, Origins] | None = None
        self.breakpoint = feed.lifecycle.host.add_breakpoint(operator.location, feed.guarded(self._hit))

    def _output(
        self, process: Process, thread: Thread, frame: range, tensor: TensorExpression
    ) -> Callable[[], TensorView]:
        """Resolve now what will be gone on return, and leave the rest until then."""
        flags = tensor.resolved_flags(thread.evaluate)
        value = None if "@" in tensor.text else thread.evaluate(tensor.text)
        if value is not None and flags.runtime and value.type.kind in ("pointer", "int", "uint"):
            return functools.partial(tensor.framework_view, process, value.integer(), flags)
        held = _container(value) if value is not None else None
        if held is not None and held.address not in frame:
            again = functools.partial(process.host.value_at, cxx.address_of(held), held.type)
            return lambda: apply_flags(locate(process, again(), flags), flags)
        view = tensor.view(process, thread.evaluate)
        return lambda: view

    def _is_inlined(self, process: Process, pc: int) -> bool:
        functions = [short_name(place.function or "") for place in process.places(pc)]
        if is_source_line(self._operator.location):
            return len(functions) > 1
        wanted = short_name(self._operator.location)
        return not functions[-1].endswith(wanted) and any(each.endswith(wanted) for each in functions)

    def _hit(self, thread: Thread) -> bool:
        feed, operator, process = self._feed, self._operator, self._feed.lifecycle.process
        assert process
        pc, caller = thread.register("pc"), feed.caller(thread)
        if self._origins is None or self._origins[0] is not process:
            self._origins, self._depths = (process, Origins(process, feed.sink)), {}
        if ("custom", pc) not in process.cache:
            process.cache["custom", pc] = (self._is_inlined(process, pc), process.function_at(pc) or "")
        is_inlined, function = process.cache["custom", pc]
        if re.search(r"\.cold\b", function):  # the same call, which has come to a rarely used part
            return False
        if is_inlined:
            raise DbgextError(f"{operator.location} was inlined there, so it has no return to wait for")
        depth = self._depths.get(thread.id, 0)
        if depth > feed.sink.max_depth:
            return False
        call = Call(
            short_name(function) or operator.location,
            thread.id,
            self._origins[1].of(thread, caller),
            depth=depth,
        )
        if operator.name:
            call.name = call.op = cxx.text_of(process, thread.evaluate(operator.name))
        call.inputs = lambda: [
            operand(slot, functools.partial(tensor.view, process, thread.evaluate))
            for slot, tensor in enumerate(operator.inputs)
        ]
        own_frame = range(thread.register("sp") - 128, caller.sp if caller else 0)
        finders: list[Callable[[], Operand]] = []
        for slot, tensor in enumerate(operator.outputs):
            try:
                finders.append(
                    functools.partial(operand, slot, self._output(process, thread, own_frame, tensor))
                )
            except DbgextError as error:
                finders.append(functools.partial(Operand, slot, None, error=error.cause))
        call.outputs = lambda: [find() for find in finders]

        def left(thread: Thread, returned: bool) -> bool:
            self._depths[call.thread] = depth
            return feed.leave(thread, call, returned)

        feed.on_leave(thread, caller, left)
        self._depths[thread.id] = depth + 1
        return feed.enter(thread, call)
