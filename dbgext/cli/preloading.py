"""`dbgext run` with the in-process recorder: it starts the program and the hub, and waits for both."""

from __future__ import annotations

import argparse
import contextlib
import os
import shutil
import signal
from typing import NoReturn

from dbgext.capture.options import RecordOptions
from dbgext.capture.sources.shim import hub
from dbgext.capture.sources.shim.session import Session, open_session
from dbgext.cli.events import say, show_progress
from dbgext.cli.lifeline import ENDING_SIGNALS
from dbgext.cli.program import FAILED, HeldProgram, end_like, next_signal
from dbgext.cli.run_summary import FINDING, report
from dbgext.support.errors import one_line
from dbgext.support.log import logger

_AWAITED = {*ENDING_SIGNALS, signal.SIGCHLD}


def _become_hub(session: Session, made: hub.Hub, lifeline: int) -> NoReturn:
    """It has a session of its own and takes no signal, so it can close the runs whatever ends the rest."""
    outcome = hub.FAILED
    try:
        os.setsid()
        for stream in (0, 1):  # whoever is at their other ends must see the program close them
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        outcome, status, gaps = made.finish(made.serve(lifeline))
        report(made.folder, status, gaps)
    except Exception as error:
        logger(__name__).exception("the hub failed")
        say(one_line(error))
    finally:
        shutil.rmtree(session.folder, ignore_errors=True)
        os._exit(outcome)


def _wait_for(program: HeldProgram) -> int:
    while (status := program.poll()) is None:
        if (number := next_signal(_AWAITED)) and number != signal.SIGCHLD:
            program.pass_on(number)
    return status


def record_in_process(arguments: argparse.Namespace, command: list[str]) -> int:
    """Returns the exit status."""
    options = RecordOptions.from_flags(arguments)
    with open_session() as session:
        variables = session.variables()
        mask = {int(each) for each in signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)}
        program = HeldProgram(command, mask, variables)
        job = hub.Job(command, program.pid, options, arguments.trace, arguments.children, say, show_progress)
        made = hub.Hub(session, job)
        program.watch_group()
        program.release(True)
        theirs, ours = os.pipe()
        if not (hub_pid := os.fork()):
            os.close(ours)
            _become_hub(session, made, theirs)
        session.listener.close()
        os.close(theirs)
        status = _wait_for(program)
        program.close()
        with contextlib.suppress(BrokenPipeError):
            os.write(ours, str(status).encode())
        outcome = os.waitstatus_to_exitcode(os.waitpid(hub_pid, 0)[1])
    if outcome < 0:
        say(f"the recorder was killed by signal {-outcome}")
    if outcome < 0 or outcome & hub.FAILED:
        return FAILED
    return FINDING if outcome & hub.FOUND else end_like(status)
