"""fpe-trap."""

from __future__ import annotations

import os

from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.probes import fpu
from dbgext.debugger.probes.fpe import FpeTrap, TrapOptions
from dbgext.report.trap import TrapReporter
from dbgext.support.errors import DbgextError


def _status(session: Session, trap: FpeTrap) -> str:
    if not trap.options.kinds:
        return "fpe-trap: off"
    text = f"fpe-trap: on for {','.join(fpu.kind_names(trap.options.kinds))}"
    if trap.options.during:
        text += f" during {trap.options.during}" + (" (not found yet)" if trap.is_pending else "")
    state = "armed" if trap.is_armed else "not armed now" if session.host.is_live else "waiting for a process"
    state = "using sticky flags" if trap.sticky else state
    return f"{text}; {state}; traps so far: {trap.count}"


def _skip(session: Session, trap: FpeTrap) -> None:
    current = trap.current_trap()
    if current is None:
        raise DbgextError("this thread is not stopped at one of dbgext's traps", "use `continue`")
    if not current.can_resume:
        raise DbgextError(
            f"the x87 instruction `{current.instruction.text}` cannot be repeated exactly",
            "run again with other KINDS or with --during",
        )
    session.host.resume()


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("fpe-trap").parse(words)
    if arguments.action != "on" and (
        arguments.kinds or arguments.during or arguments.ignore or arguments.log
    ):
        raise DbgextError(f"`{arguments.action}` takes no arguments", "give them to `fpe-trap on`")
    host = session.host
    reporter = TrapReporter(host.write, in_colour=os.isatty(1) and not os.environ.get("NO_COLOR"))
    trap = session.trap = session.trap or FpeTrap(session.lifecycle, session.activity, reporter)
    if arguments.action == "skip":
        _skip(session, trap)
        return
    if arguments.action == "on":
        trap.start(
            TrapOptions(
                arguments.kinds or fpu.DEFAULT_KINDS, arguments.during, tuple(arguments.ignore), arguments.log
            )
        )
    elif arguments.action == "off":
        trap.stop()
    host.write(_status(session, trap))
