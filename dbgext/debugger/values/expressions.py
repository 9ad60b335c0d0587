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
from dbgext.debugger.values.formulas import CALLS_AN_ACCESSOR, NotAFormula, formula, number_in
from dbgext.debugger.values.registers import is_vector_register, register_view
from dbgext.debugger.values.resolve import (
    Pointer,
    ViewFlags,
    apply_flags,
    items_view,
    locate,
    numbers_at,
    view_as,
)
from dbgext.native.stack import innermost_frame
from dbgext.support.errors import ON_DEVICE, DbgextError
from dbgext.support.lists import literal_or_text, split_outside_brackets
from dbgext.tensor.scales import Numbers
from dbgext.tensor.view import MAX_RANK, TensorView

Evaluate = Callable[[str], Value]
_SCOPED_NAME = re.compile(r"(?<![\w.>])[A-Za-z_]\w*(::[A-Za-z_]\w*)+")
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


def value_of(text: str, evaluate: Evaluate) -> Value:
    """Evaluate an expression with no call into the program. What the debugger cannot do so, dbgext may."""
    refusal = None
    if not CALLS_AN_ACCESSOR.search(text):
        try:
            return evaluate(text)
        except DbgextError as error:
            refusal = error
    try:
        return formula(text, with_casts=True)(evaluate)
    except NotAFormula:
        if refusal:
            raise refusal from None
    return evaluate(text)


def number_of(given: float | str, evaluate: Evaluate) -> float:
    """Return the finite number that an expression gives."""
    number = number_in(value_of(given, evaluate)) if isinstance(given, str) else given
    if number is None or not math.isfinite(number):
        raise DbgextError(f"'{given}' is not a finite number", "give one, or an expression for one")
    return number


def integer_of(given: int | str, evaluate: Evaluate) -> int:
    number = number_of(given, evaluate)
    if not isinstance(number, int):
        raise DbgextError(f"'{given}' is {number:g}, which is not an integer", "cast it, as in (int)x")
    return number


def _numbers(host: Host, item: int | str, evaluate: Evaluate) -> list[int]:
    """One integer, or all those of a container."""
    if isinstance(item, int):
        return [item]
    if repeated := _repeated(host, item, evaluate):
        items: cxx.Items | None = repeated
    else:
        value = cxx.referent(value_of(item, evaluate))
        # A register that holds a size may have a pointer's type.
        if value.type.kind in ("int", "uint", "enum", "bool") or (
            value.type.kind == "pointer" and "$" in item
        ):
            return [value.integer()]
        items = cxx.items_of(value)
    if items is None or items.element.kind not in ("int", "uint") or items.length > MAX_RANK:
        raise DbgextError(
            f"'{item}' is not an integer or a short list of them",
            "name each size, as in n,dims[1] or dims[0]@2",
        )
    first, length, element = items
    return [host.value_at(first + n * element.size, element).integer() for n in range(length)]


def _repeated(host: Host, text: str, evaluate: Evaluate) -> cxx.Items | None:
    """Return the items of `first@count`. LLDB has no such operator, and GDB's fails above 64 KiB."""
    left, at, count = text.rpartition("@")
    if not at or '"' in count or _ENDS_A_CAST.match(count):
        return None
    first = cxx.referent(value_of(left, evaluate))
    if first.address is None:
        raise DbgextError("the left side of @ is not in memory", "write it as p[0]@N")
    return cxx.Items(first.address, math.prod(_numbers(host, count, evaluate)), first.type)


def _index_item(text: str, evaluate: Evaluate) -> int | slice | None:
    """None stands for `...`. Two colons between names are a scope if that exists, and otherwise a step's."""

    def bracketed(name: re.Match[str]) -> str:
        try:
            evaluate(name[0])
        except DbgextError:
            return name[0]
        return f"({name[0]})"

    if text == "...":
        return None
    parts = split_outside_brackets(_SCOPED_NAME.sub(bracketed, text), ":")
    bounds = [integer_of(literal_or_text(part), evaluate) if part else None for part in parts]
    if len(bounds) > 3 or bounds[2:] == [0]:
        raise DbgextError(f"'{text}' is not an index", "write it as in NumPy, such as 0,:,2:5")
    return slice(*bounds) if len(bounds) > 1 else bounds[0]


def _factors(host: Host, flag: str, given: TensorExpression, evaluate: Evaluate) -> Numbers:
    """Return the scale or zero point that an expression gives, or where several lie."""
    try:
        process, flags = Debuggee(host), given.resolved_flags(host, evaluate)
        if "@" in given.text or is_vector_register(process, given.text):
            return numbers_at(process, given.find(process, evaluate, flags), flags)
        value = cxx.referent(value_of(given.text, evaluate))
        if not host.is_live and value.address and (view := cxx.container_view(value)):
            return numbers_at(process, view, flags)  # a debugger misreads what a core leaves to a file
        number = None if flags.places_data or flags.runtime else number_in(value)
        # C rounds 1/127 down to 0, and nobody who types such a scale means that.
        divides = "/" in re.sub(r"\[.*?\]", "", given.text)
        if flag == "--scale" and divides and (isinstance(number, int) or number == 0):
            raise DbgextError(f"this division gives {number:g}", "divide floats, as in 1.0/127")
        return numbers_at(process, locate(process, value, flags), flags) if number is None else number
    except DbgextError as error:
        advice = "dump them, and multiply in NumPy" if error.code == ON_DEVICE else error.hint
        raise DbgextError(f"{flag} {given.text}: {error.cause}", advice) from None


class TensorExpression(NamedTuple):
    text: str
    flags: ViewFlags = ViewFlags()  # without those below, which may hold expressions
    shape: tuple[int | str, ...] | None = None
    strides: tuple[int | str, ...] | None = None
    group: tuple[int | str, ...] | None = None
    axis: int | str | None = None
    part: tuple[str, ...] | None = None  # the items of --slice
    scale: float | TensorExpression | None = None
    zero_point: float | TensorExpression | None = None

    def resolved_flags(self, host: Host, evaluate: Evaluate) -> ViewFlags:
        shape, strides, group = (
            None if items is None else tuple(n for item in items for n in _numbers(host, item, evaluate))
            for items in (self.shape, self.strides, self.group)
        )
        scale, zero_point = (
            _factors(host, flag, given, evaluate) if isinstance(given, TensorExpression) else given
            for flag, given in (("--scale", self.scale), ("--zero-point", self.zero_point))
        )
        return replace(
            self.flags,
            shape=shape,
            strides=strides,
            group=group,
            axis=None if self.axis is None else integer_of(self.axis, evaluate),
            index=None if self.part is None else tuple(_index_item(each, evaluate) for each in self.part),
            scale=scale,
            zero_point=zero_point,
        )

    def find(self, process: Debuggee, evaluate: Evaluate, flags: ViewFlags) -> TensorView | Pointer:
        if is_vector_register(process, self.text):
            return register_view(process, self.text, flags.dtype)
        if not re.fullmatch(r"\$\w+|0x\w+|\d+", self.text):
            check_frame(process)
        if items := _repeated(process.host, self.text, evaluate):
            return items_view(process, items, "array", flags)
        value = value_of(self.text, evaluate)
        is_array = (
            self.text.startswith("&") and value.type.kind == "pointer" and value.type.target.kind == "array"
        )
        return locate(process, value.dereference() if is_array and not flags.shape else value, flags)

    @staticmethod
    def framework_view(process: Debuggee, address: int, flags: ViewFlags) -> TensorView:
        return apply_flags(view_as(process, flags.runtime or "", address), flags)
