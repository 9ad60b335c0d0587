"""TensorExpression: an expression of the debugger with its view flags."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Host
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.resolve import Pointer, ViewFlags, apply_flags, locate, view_as
from dbgext.native.stack import innermost_frame
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import MAX_RANK, TensorView

Evaluate = Callable[[str], Value]
_ENDS_A_CAST = re.compile(r"[a-z_]+\b[^()]*(\(\*\)[^()]*)?\)")  # what follows the @ of (@shared float*)


def check_frame(process: Debuggee) -> None:
    """With a wrong frame address, every local variable would be read from the wrong place."""
    if (doubtful := process.host.doubtful_frame()) is None:
        return
    sp, cfa = doubtful
    frames = innermost_frame(process, process.host.current_thread()).outward()
    frame = next((each for each in frames if each.sp >= sp), None)
    caller = frame.caller() if frame and frame.sp == sp else None
    if caller and caller.sp != cfa:
        raise DbgextError(
            f"{process.host.name} has misplaced this frame's variables",
            "give an address, or use GDB or LLDB 21",
        )


def _owner(text: str, accessor: str, evaluate: Evaluate) -> Value | None:
    """The `v` of `v.size()` or `v->size()`."""
    found = re.fullmatch(rf"([\w.\[\]>:-]+)(\.|->){accessor}\(\)", text)
    if found is None:
        return None
    value = evaluate(found[1])
    if found[2] == "->":
        value = cxx.without_wrapper(value)
    return value.dereference() if value.type.kind in ("reference", "pointer") else value


def value_of(text: str, evaluate: Evaluate) -> Value:
    """A container stands for its `data()`, and a smart pointer for its `get()`. Both are often inlined."""
    if (owner := _owner(text, "data", evaluate)) and cxx.items_of(owner):
        return owner
    if (owner := _owner(text, "get", evaluate)) and cxx.is_smart_pointer(owner.type):
        return owner
    return evaluate(text)


def _numbers(host: Host, item: int | str, evaluate: Evaluate) -> list[int]:
    """One integer, or all those of a container."""
    if isinstance(item, int):
        return [item]
    if (owner := _owner(item, "size", evaluate)) and (items := cxx.items_of(owner)):
        return [items.length]
    value = evaluate(item)
    value = value.dereference() if value.type.kind == "reference" else value
    if value.type.kind in ("int", "uint", "enum", "bool", "pointer"):
        return [value.integer()]
    items = cxx.items_of(value)
    if items is None or items.element.kind not in ("int", "uint") or items.length > MAX_RANK:
        raise DbgextError(
            f"'{item}' is not an integer or a short list of them", "name each size, as in n,dims[1]"
        )
    first, length, element = items
    return [host.value_at(first + n * element.size, element).integer() for n in range(length)]


class TensorExpression(NamedTuple):
    text: str
    flags: ViewFlags = ViewFlags()  # without the shape and the strides, which may hold expressions
    shape: tuple[int | str, ...] | None = None
    strides: tuple[int | str, ...] | None = None

    def resolved_flags(self, host: Host, evaluate: Evaluate) -> ViewFlags:
        shape, strides = (
            None if items is None else tuple(n for item in items for n in _numbers(host, item, evaluate))
            for items in (self.shape, self.strides)
        )
        return replace(self.flags, shape=shape, strides=strides)

    def find(self, process: Debuggee, evaluate: Evaluate, flags: ViewFlags) -> TensorView | Pointer:
        if not re.fullmatch(r"\$\w+|0x\w+|\d+", self.text):
            check_frame(process)
        first, at, count = self.text.rpartition("@")
        # LLDB has no @ operator, and GDB's fails above 64 KiB.
        if at and '"' not in count and not _ENDS_A_CAST.match(count):
            return cxx.repeated(evaluate(first), math.prod(_numbers(process.host, count, evaluate)))
        return locate(process, value_of(self.text, evaluate), flags)

    @staticmethod
    def framework_view(process: Debuggee, address: int, flags: ViewFlags) -> TensorView:
        return apply_flags(view_as(process, flags.runtime or "", address), flags)
