"""TensorExpression: an expression of the debugger with its view flags."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dbgext.host.values import Value
from dbgext.native.process import Process
from dbgext.native.stack import innermost_frame
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView
from dbgext.values import cxx
from dbgext.values.resolve import Pointer, ViewFlags, apply_flags, locate, view_as

Evaluate = Callable[[str], Value]


def check_frame(process: Process) -> None:
    """With a wrong frame address, every local variable would be read from the wrong place."""
    if (doubtful := process.host.doubtful_frame()) is None:
        return
    sp, cfa = doubtful
    frames = innermost_frame(process, process.host.current_thread()).outward()
    frame = next((each for each in frames if each.sp >= sp), None)
    caller = frame.caller() if frame and frame.sp == sp else None
    if caller and caller.sp != cfa:
        raise DbgextError(
            f"{process.host.name} has misplaced this frame's variables by {abs(caller.sp - cfa)} bytes",
            "give an address, or use GDB or LLDB 21",
        )


def _number(item: int | str, evaluate: Evaluate) -> int:
    if isinstance(item, int):
        return item
    value = evaluate(item)
    return (value.dereference() if value.type.kind == "reference" else value).integer()


class TensorExpression(NamedTuple):
    text: str
    flags: ViewFlags = ViewFlags()  # without the shape and the strides, which may hold expressions
    shape: tuple[int | str, ...] | None = None
    strides: tuple[int | str, ...] | None = None

    def resolved_flags(self, evaluate: Evaluate) -> ViewFlags:
        shape, strides = (
            None if items is None else tuple(_number(item, evaluate) for item in items)
            for items in (self.shape, self.strides)
        )
        return replace(self.flags, shape=shape, strides=strides)

    def find(self, process: Process, evaluate: Evaluate, flags: ViewFlags) -> TensorView | Pointer:
        if not re.fullmatch(r"\$\w+|0x\w+|\d+", self.text):
            check_frame(process)
        first, at, count = self.text.rpartition("@")
        if at and '"' not in count:  # LLDB has no @ operator, and GDB's fails above 64 KiB
            return cxx.repeated(evaluate(first), _number(count, evaluate))
        return locate(process, evaluate(self.text), flags)

    def view(self, process: Process, evaluate: Evaluate) -> TensorView:
        flags = self.resolved_flags(evaluate)
        return apply_flags(self.find(process, evaluate, flags), flags)

    @staticmethod
    def framework_view(process: Process, address: int, flags: ViewFlags) -> TensorView:
        return apply_flags(view_as(process, flags.runtime or "", address), flags)
