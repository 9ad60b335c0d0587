"""Installing the commands into the running debugger."""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING

from dbgext.commands import help
from dbgext.commands.session import Session
from dbgext.host.base import Command, Function
from dbgext.host.detect import make_host
from dbgext.host.values import Value
from dbgext.support.dependencies import install_finder
from dbgext.support.errors import DbgextError, one_line

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

# Each is a module of this package with `execute(session, words)`, imported on first use.
_COMMANDS = {
    "tensor-print": (help.TENSOR_PRINT, help.VIEW_FLAGS),
    "tensor-dump": (help.TENSOR_DUMP, (*help.VIEW_FLAGS, "--name", "--all")),
    "tensor-type": (
        help.TENSOR_TYPE,
        ("--data", "--shape", "--strides", "--byte-strides", "--dtype", "--layout"),
    ),
    "tensor-diff": (help.TENSOR_DIFF, (*help.VIEW_FLAGS, "--atol", "--rtol", "--check")),
    "tensor-plot": (help.TENSOR_PLOT, help.VIEW_FLAGS),
    "tensor-load": (help.TENSOR_LOAD, (*help.VIEW_FLAGS, "--pattern", "--cast")),
    "tensor-watch": (help.TENSOR_WATCH, (*help.VIEW_FLAGS, "--nonfinite", "off")),
    "tensor-trace": (help.TENSOR_TRACE, help.TRACE_WORDS),
    "break-seq": (help.BREAK_SEQ, ("off", "status", "executor", "throw", "return", "then")),
    "fpe-trap": (help.FPE_TRAP, ("on", "off", "status", "skip", "--during", "--ignore", "--log")),
}

_session: Session | None = None


def _execute(session: Session, name: str, line: str) -> None:
    from dbgext.commands.words import split_words

    if line.strip() in ("-h", "--help"):
        session.host.write(_COMMANDS[name][0])
    else:
        importlib.import_module(f"dbgext.commands.{name.replace('-', '_')}").execute(
            session, split_words(line)
        )


def _call(session: Session, name: str, arguments: list[Value | str]) -> float:
    from dbgext.commands.functions import call

    return call(session, name, arguments)


def _words(name: str) -> tuple[str, ...]:
    from dbgext.values.libraries import traced_runtimes

    return (*_COMMANDS[name][1], *(traced_runtimes() if name == "tensor-trace" else ()))


def _is_tensor_type(name: str) -> bool:
    from dbgext.values.resolve import is_always_tensor

    return is_always_tensor(name)


def _summarise(session: Session, value: Value) -> str:
    try:
        from dbgext.commands.tensor_print import summarise

        return summarise(session, value)
    except Exception as error:
        return f"<{one_line(DbgextError(error.cause) if isinstance(error, DbgextError) else error)}>"


def types_changed() -> None:
    if _session is not None:
        _session.host.set_summary(_is_tensor_type, functools.partial(_summarise, _session))


def install(lldb_debugger: object | None = None) -> Session:
    """Does nothing the second time, so that probes which are armed stay armed."""
    global _session
    if _session is None:
        host = make_host(lldb_debugger)
        install_finder()
        session = Session(host)
        for name, (text, _) in _COMMANDS.items():
            run = functools.partial(_execute, session, name)
            host.add_command(Command(name, text, run, functools.partial(_words, name)))
        for name, text in help.FUNCTIONS.items():
            host.add_function(Function(name, text, functools.partial(_call, session, name)))
        _session = session
        types_changed()
    return _session


def read(tensor: str) -> Array:
    """The values of an expression and its view flags, such as `read("p --shape 3,4")`, as a NumPy array."""
    if _session is None:
        raise DbgextError("dbgext.read works inside a debugger", "load dbgext.py there first")
    from dbgext.commands.operands import live_tensor, parse_tensor
    from dbgext.native.process import Process

    return live_tensor(Process(_session.host), parse_tensor(tensor)).read()
