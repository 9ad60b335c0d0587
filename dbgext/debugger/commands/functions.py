"""$tensor_nan and the other functions for expressions and conditions."""

from __future__ import annotations

import math

from dbgext.debugger.commands.operands import parse_tensor, view_of
from dbgext.debugger.commands.session import Session
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value
from dbgext.debugger.values.resolve import apply_flags, locate, readable
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView, shape_text


def _view(session: Session, process: Debuggee, tensor: Value | str, flags: str) -> TensorView:
    if isinstance(tensor, str):
        return view_of(session, process, parse_tensor(f"{tensor} {flags}"))
    resolved = parse_tensor(f"_ {flags}").resolved_flags(process.host, process.host.evaluate)
    return apply_flags(locate(process, tensor, resolved), resolved)


def call(session: Session, name: str, arguments: list[Value | str]) -> float:
    count = 2 if name == "tensor_dim" else 1
    flags = arguments.pop() if len(arguments) == count + 1 else ""
    if (
        len(arguments) != count
        or not isinstance(flags, str)
        or (isinstance(axis := arguments[-1], str) and count > 1)
    ):
        raise DbgextError("these are not its arguments", f"see `help function {name}`")
    process = Debuggee(session.host)
    view = _view(session, process, arguments[0], flags)
    if name == "tensor_size":
        return view.size
    if name == "tensor_dim":
        assert not isinstance(axis, str)
        if not -len(view.shape) <= axis.integer() < len(view.shape):
            raise DbgextError(f"shape {shape_text(view.shape)} has no axis {axis.integer()}", "count from 0")
        return view.shape[axis.integer()]
    from dbgext.tensor.stats import statistics_of

    result: float | None = getattr(statistics_of(readable(process, view)), name.removeprefix("tensor_"))
    return math.nan if result is None else result
