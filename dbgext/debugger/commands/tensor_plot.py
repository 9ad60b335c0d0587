"""tensor-plot."""

from __future__ import annotations

import os

from dbgext.debugger.commands.operands import live_tensor, tensor_expression
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.report.plot import plot_text, save_plot
from dbgext.support.errors import DbgextError


def execute(session: Session, words: list[str]) -> None:
    arguments = parser_for("tensor-plot").parse(words)
    if arguments.file and not arguments.file.lower().endswith(".png"):
        raise DbgextError(f"'{arguments.file}' does not end in .png", "name a .png file")
    tensor = live_tensor(session, Debuggee(session.host), tensor_expression(arguments.tensor, arguments))
    if arguments.file:
        save_plot(os.path.expanduser(arguments.file), tensor, arguments.tensor)
    session.host.write(f"wrote {arguments.file}" if arguments.file else plot_text(tensor, arguments.tensor))
