"""Which recorder `dbgext run` takes."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from dbgext.capture.sources.shim.build import build_preload
from dbgext.capture.sources.shim.session import open_session
from dbgext.capture.sources.shim.shims import shims
from dbgext.capture.sources.shim.survey import Survey
from dbgext.cli.debuggers import installed_debuggers
from dbgext.cli.events import say
from dbgext.native.runtimes import runtimes as known_runtimes
from dbgext.runs.record import RUN_INFO
from dbgext.support.errors import DbgextError

RECORDERS = ("auto", "debugger", "inprocess")
_DEBUGGER_FLAGS = {
    "pid": "--pid",
    "script": "-x",
    "fpe": "--fpe",
    "at": "--at",
    "step_at": "--step-at",
    "debugger": "--debugger",
}


def _flag_for_a_debugger(arguments: argparse.Namespace) -> str | None:
    if arguments.trace and arguments.trace not in shims():
        return f"--trace {arguments.trace}"
    return next((flag for name, flag in _DEBUGGER_FLAGS.items() if getattr(arguments, name)), None)


def _prepare(survey: Survey, only: str | None) -> None:
    """Compiles and checks what the program will need, while the debugger can still be taken instead."""
    from dbgext.capture.sources.shim.self_check import checked_shim  # needs NumPy

    if survey.obstacle:
        raise DbgextError(survey.obstacle, "use --recorder debugger")
    with open_session() as session:
        build_preload(session.folder)
        for runtime, library in survey.libraries.items():
            if only in (None, runtime):
                checked_shim(session, runtime, library, say)


def explain_afterwards(arguments: argparse.Namespace, folder: Path) -> None:
    """Only the finished run shows that a program whose files name no runtime needed no debugger."""
    if not getattr(arguments, "is_unforeseen", False):
        return
    files = [folder / RUN_INFO, *folder.glob(f"*/{RUN_INFO}")]
    infos = [json.loads(each.read_text()) for each in files if each.is_file()]
    used = {name for info in infos for name in info.get("runtimes", ())}
    if len(used) == 1 and used <= set(shims()):
        say(
            f"recorded with a debugger, since the command's files do not show that it uses {min(used)}; "
            "--recorder inprocess is far faster"
        )


def records_in_process(arguments: argparse.Namespace, program: list[str]) -> bool:
    """Says why, if a program that could be recorded from inside gets the debugger without being asked."""
    if arguments.recorder == "debugger":
        return False
    flag = _flag_for_a_debugger(arguments)
    if arguments.recorder == "inprocess":
        if flag:
            raise DbgextError(f"{flag} needs a debugger", "leave it out, or use --recorder debugger")
        _prepare(Survey(program), arguments.trace)
        return True
    survey = Survey(program)
    runtimes = {arguments.trace} if arguments.trace else survey.runtimes
    has_debugger = any(isinstance(each, str) for each in installed_debuggers().values())
    if not (runtimes & set(shims()) or arguments.pid or not (runtimes or flag or has_debugger)):
        arguments.is_unforeseen = not (runtimes or flag)
        return False
    try:
        if flag:
            raise DbgextError(f"{flag} needs one")
        is_bound = runtimes <= set(shims()) and any(
            known_runtimes()[each].needs_its_shim for each in runtimes
        )
        if len(runtimes) > 1 and not is_bound:  # only the debugger can put them all in one run
            raise DbgextError(f"the program may use both {' and '.join(sorted(runtimes)[:2])}")
        _prepare(survey, arguments.trace)
    except DbgextError as error:
        if has_debugger or runtimes:
            say(f"recording with a debugger, since {error.cause}")
        return False
    return True
