"""The error for a type that no adapter knows."""

from __future__ import annotations

from collections.abc import Iterable

from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.proposals import proposal
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_MAX_LISTED = 12
_LIBRARIES = ("std::", "Eigen::", "arma::", "xt::", "alloc::", "core::")


class UnknownType(DbgextError):
    def __init__(self, value: Value, memory: Memory, described: Iterable[str]) -> None:
        name, fields = cxx.class_name(value.type)[:120], cxx.all_fields(value.type)
        listed = (
            f" (its members are {', '.join(field.name for field in fields[:_MAX_LISTED])})" if fields else ""
        )
        hint = "give its data pointer with --shape and --dtype"
        if near := next((each for each in described if name.endswith(f"::{each}")), None):
            hint = f"describe it by its whole name, not as {near}"
        elif cxx.struct_layout(value.type):
            hint = "write p[0]@N for a pointer p to N of them, or x@1 for a variable x"
        elif fields and not name.startswith(_LIBRARIES):
            by_hand = "name the member that holds its values, with --shape, or see `help tensor-type`"
            hint = proposal(name, value, memory) or by_hand
        super().__init__(f"{name} is not a known tensor type{listed}", hint)
