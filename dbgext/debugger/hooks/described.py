"""An operator as the user describes it with --at, and its name and arguments at a stop."""

from __future__ import annotations

import contextlib
import struct
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Scope, Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.expressions import TensorExpression
from dbgext.support.errors import DbgextError


class CustomOperator(NamedTuple):
    location: str
    name: str | None
    inputs: list[TensorExpression]
    outputs: list[TensorExpression]

    @property
    def is_proposed(self) -> bool:
        """Whether dbgext finds its tensors."""
        return not (self.inputs or self.outputs)


def _shortest(single: float) -> float:
    """1e-05 for the float32 that is nearest to it."""
    spellings = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    with contextlib.suppress(OverflowError):
        return next(
            (each for each in spellings if struct.pack("f", each) == struct.pack("f", single)), single
        )
    return single


def _scalar(process: Debuggee, value: Value) -> object:
    """None for anything else, and for an address, which differs from run to run."""
    kind = value.type.kind
    if kind == "float":
        return _shortest(value.real()) if value.type.size == 4 else value.real()
    if kind == "enum":
        return cxx.text_of(process, value)
    if kind == "bool":
        return bool(value.integer())
    if kind in ("int", "uint") and not any(name.endswith("intptr_t") for name in value.type.names):
        return value.integer()
    return None


def scalar_parameters(process: Debuggee, scope: Scope) -> dict[str, object]:
    found = {}
    for name, value in scope.parameters():
        with contextlib.suppress(DbgextError):  # it was optimised out
            if (scalar := _scalar(process, value)) is not None:
                found[name] = scalar
    return found
