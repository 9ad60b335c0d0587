"""The expressions of tensor-type, whose names are the members of one object."""

from __future__ import annotations

import re
from collections.abc import Callable

from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.computed import computed_number
from dbgext.debugger.values.formulas import as_pointer, formula, item_of, member_of, number_in
from dbgext.support.demangle import template_arguments, template_numbers
from dbgext.support.errors import DbgextError

MAX_LISTED = 4096  # a list of sizes that is longer than this is garbage


def named_in(this: Value, name: str) -> Value:
    """Return a member, `this`, or for `$2` the second template argument."""
    if not re.fullmatch(r"\$\d", name):
        return this if name == "this" else member_of(this, name)
    type_name, position = this.type.names[-1], int(name[1])
    for number in template_numbers(f"<{''.join(template_arguments(type_name)[position - 1 : position])}>"):
        return computed_number(number)
    raise DbgextError(f"template argument {position} of {type_name[:100]} is no number", "count them from 1")


def member_formula(text: str) -> Callable[[Value], Value]:
    compiled = formula(text)
    return lambda this: compiled(lambda name: named_in(this, name))


def _listed(text: str) -> Callable[[Value], list[Value]]:
    first, at, count = text.partition("@")
    whole = member_formula(re.sub(r"^\s*\*|\[0\]\s*$", "", first) if at else text)
    counted = member_formula(count) if at else None

    def items(this: Value) -> list[Value]:
        value = whole(this)
        if (pointer := as_pointer(value)) is None:
            return [value]
        length = number_in(counted(this)) if counted else pointer.length
        if not isinstance(length, int):
            raise DbgextError("a pointer has no length", "write p[0]@N, where N is an integer")
        if not 0 <= length <= MAX_LISTED:
            raise DbgextError(f"a list of {length} sizes is not plausible", "it may not be constructed yet")
        return [item_of(pointer, number) for number in range(length)]

    return items


def list_formula(text: str) -> Callable[[Value], tuple[int, ...]]:
    """Compile a comma list of integers, containers and `p[0]@N`."""
    parts = [_listed(part) for part in text.split(",")]

    def evaluate(this: Value) -> tuple[int, ...]:
        values = [cxx.referent(each) for part in parts for each in part(this)]
        if not all(isinstance(number_in(each), int) for each in values):
            raise DbgextError(f"'{text}' is not a list of integers", "name the members that hold them")
        return tuple(each.integer() for each in values)

    return evaluate
