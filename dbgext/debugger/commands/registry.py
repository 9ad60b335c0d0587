"""Installing the commands into the running debugger."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

from dbgext.debugger.commands import help
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import COMMANDS, help_text
from dbgext.debugger.commands.words import deferred, split_words
from dbgext.debugger.host.base import Command, Completion, Function, Source
from dbgext.debugger.host.detect import make_host
from dbgext.debugger.host.parts import Formatter
from dbgext.debugger.host.values import Value
from dbgext.support.dependencies import install_finder
from dbgext.support.errors import DbgextError

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

# For a debugger that completes one kind of thing in all of a command's words.
_MAIN_SOURCES = {
    **dict.fromkeys(("tensor-diff", "tensor-load", "tensor-trace"), Source.FILES),
    **dict.fromkeys(("break-seq", "fpe-trap"), Source.LOCATIONS),
    **dict.fromkeys(("tensor-type", "dbgext"), Source.NONE),
}

_session: Session | None = None


def _execute(session: Session, name: str, line: str) -> None:
    if line.strip() in ("-h", "--help"):
        session.host.write(help_text(name))
    else:
        importlib.import_module(f"dbgext.debugger.commands.{name.replace('-', '_')}").execute(
            session, [line] if COMMANDS[name].takes_line else split_words(line)
        )


def _call(session: Session, name: str, arguments: list[Value | str]) -> float:
    from dbgext.debugger.commands.functions import call

    return call(session, name, arguments)


def _complete(session: Session, name: str, line: str) -> Completion:
    from dbgext.debugger.commands.completion import complete

    return complete(session, name, line)


def types_changed() -> None:
    if _session is not None:
        summarise, expand = (
            functools.partial(deferred("debugger.commands.formatting", name), _session)
            for name in ("summarise", "expand")
        )
        _session.host.set_formatter(
            Formatter(
                deferred("debugger.values.resolve", "is_always_tensor"),
                deferred("debugger.values.resolve", "base_of"),
                summarise,
                expand,
            )
        )


def install(lldb_debugger: object | None = None) -> Session:
    """Does nothing the second time, so that probes which are armed stay armed."""
    global _session
    if _session is None:
        host = make_host(lldb_debugger)
        install_finder()
        session = Session(host)
        for name in COMMANDS:
            run = functools.partial(_execute, session, name)
            complete = functools.partial(_complete, session, name)
            source = _MAIN_SOURCES.get(name, Source.EXPRESSIONS)
            host.add_command(Command(name, help_text(name), run, complete, source))
        for name, text in help.FUNCTIONS.items():
            host.add_function(Function(name, text, functools.partial(_call, session, name)))
        _session = session
        types_changed()
    return _session


def read(tensor: str) -> Array:
    """The values of an expression and its view flags, such as `read("p --shape 3,4")`, as a NumPy array."""
    if _session is None:
        raise DbgextError("dbgext.read works inside a debugger", "load dbgext.py there first")
    from dbgext.debugger.commands.operands import live_tensor, parse_tensor
    from dbgext.debugger.control.debuggee import Debuggee

    return live_tensor(_session, Debuggee(_session.host), parse_tensor(tensor)).read()
