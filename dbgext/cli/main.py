"""The `dbgext` command."""

from __future__ import annotations

import argparse
import atexit
import contextlib
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from dbgext import __version__
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.log import logger

_OBJECTS_BETWEEN_COLLECTIONS = 100_000  # a long run is millions of objects, and none of them is garbage


class _Command(NamedTuple):
    """`module` has `configure(parser)` and `execute(arguments) -> exit status`, and may `prepare(words)`."""

    module: str
    summary: str
    trouble_status: int = 2


_COMMANDS = {
    "gdb": _Command("debuggers", "start GDB with dbgext loaded; the arguments are GDB's"),
    "lldb": _Command("debuggers", "start LLDB with dbgext loaded; the arguments are LLDB's"),
    "cuda-gdb": _Command("debuggers", "start cuda-gdb with dbgext loaded; the arguments are its own"),
    "run": _Command("run", "record every operator of a program", 125),
    "show": _Command("show", "list a run, or print one file"),
    "diff": _Command("diff", "compare two runs or files and name the first wrong operator"),
    "check": _Command("check", "recompute each operator of one run exactly, and name the first wrong one"),
    "bisect": _Command("bisect", "find the pass, operator or setting that is to blame"),
    "repeat": _Command("repeat", "name the first operator that varies from run to run"),
    "where": _Command("where", "print the source lines behind a dump or an operator"),
    "quant": _Command("quant", "say whether INT8 scales fit the data, and rank layers by their error"),
    "export": _Command("export", "write one operator's inputs and outputs for a unit test"),
    "init": _Command("init", "print the line for ~/.gdbinit or ~/.lldbinit"),
    "setup": _Command("setup", "provide NumPy for each debugger's own Python"),
    "doctor": _Command("doctor", "say what works here and how to mend the rest"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise DbgextError(message, f"see `{self.prog} --help`")


def _usage() -> str:
    lines = [f"  {name:10}{command.summary}" for name, command in _COMMANDS.items()]
    return "\n".join(["usage: dbgext COMMAND [ARGS...]", "", *lines, "", "Each command takes --help."])


def _execute(name: str, words: Sequence[str]) -> int:
    command = _COMMANDS[name]
    logger(__name__).info("dbgext %s: %s %s", __version__, name, list(words))
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python would search them all as it ends
    module = importlib.import_module(f"dbgext.cli.{command.module}")
    if command.module == "debuggers":
        module.start(name, words)
    parser = _Parser(
        prog=f"dbgext {name}",
        description=module.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.configure(parser)
    status: int = module.execute(parser.parse_args(getattr(module, "prepare", list)(words)))
    sys.stdout.flush()
    return status


def _fill_closed_streams() -> None:
    """Or our own files would take their numbers. These close on exec, so a program finds what we found."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "w" if number else "r"))


def main(argv: Sequence[str] | None = None) -> int:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the terminal's encoding
    name, *words = (sys.argv[1:] if argv is None else argv) or ["--help"]
    if name in ("-h", "--help", "help", "--version"):
        print(f"dbgext {__version__}" if name == "--version" else _usage())
        return 0
    if name not in _COMMANDS:
        print(f"dbgext: unknown command {name!r}; see `dbgext --help`", file=sys.stderr)
        return 2
    try:
        return _execute(name, words)
    except BrokenPipeError:  # as in `dbgext show RUN | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (Exception, KeyboardInterrupt) as error:
        if os.environ.get("DBGEXT_TRACEBACK"):
            raise
        with contextlib.suppress(OSError):  # the error may be that the log cannot be opened
            logger(__name__).exception("%s failed", name)
        print(f"dbgext: {one_line(error)}", file=sys.stderr)
        return 130 if isinstance(error, KeyboardInterrupt) else _COMMANDS[name].trouble_status
