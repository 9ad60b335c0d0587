"""tensor-watch."""

from __future__ import annotations

import math

from dbgext.debugger.commands.operands import live_tensor, tensor_expression
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.base import Thread
from dbgext.debugger.probes.stops import Use
from dbgext.debugger.probes.trap_details import sites_of
from dbgext.report.tensor import number_text
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import shape_text

_HARDWARE_BYTES = 8


def execute(session: Session, words: list[str]) -> None:
    host = session.host
    if words == ["off"]:
        while session.watches:
            session.watches.pop().delete()
        host.write("tensor-watch: off")
        return
    arguments = parser_for("tensor-watch").parse(words)
    process = Debuggee(host)
    if not host.is_live:
        raise DbgextError("a core file cannot run", "start the program with `run`")
    tensor = live_tensor(session, process, tensor_expression(arguments.tensor, arguments), Use.WRITE)
    if tensor.size != 1:
        raise DbgextError(f"{shape_text(tensor.shape)} is not one element", "pick one, as with --slice 0,3,5")
    low, high = tensor.view.sliced([0] * len(tensor.shape)).byte_range()
    if high - low > _HARDWARE_BYTES:
        raise DbgextError(
            f"a {tensor.dtype} element is too wide for a watchpoint", "watch a part with --dtype"
        )
    previous = tensor.read().copy()

    def written(thread: Thread) -> bool:
        nonlocal previous
        old, previous = previous, tensor.read().copy()
        # A packed byte holds a neighbour too.
        if old.tobytes() == previous.tobytes() or (
            arguments.nonfinite and math.isfinite(abs(previous.item()))
        ):
            return False
        site = sites_of(process, thread, thread.register("pc") - 1)[0]  # it stops after the write
        host.write(f"tensor-watch: {number_text(old.item())} became {number_text(previous.item())} in {site}")
        return True

    session.watches.append(host.add_watchpoint(low, high - low, written))
    host.write(f"tensor-watch: watching {low:#x}, now {number_text(previous.item())}")
