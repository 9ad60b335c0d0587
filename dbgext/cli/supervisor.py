"""The half of `dbgext run` that stays outside: it starts the program and its debugger, and waits for both."""

from __future__ import annotations

import argparse
import json
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from typing import IO

from dbgext.cli.debuggers import python_session
from dbgext.cli.events import channel, listen, say, show_progress
from dbgext.cli.lifeline import ENDING_SIGNALS, HUNG, patience
from dbgext.cli.program import FAILED, HeldProgram, end_like
from dbgext.native.rescue import remove_breakpoints, undo_stop
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import has_ended, state_of

_FINDING = 66
_AWAITED = {*ENDING_SIGNALS, signal.SIGCHLD}


def start_debugger(
    name: str, arguments: argparse.Namespace, pid: int, pipes: tuple[int, int], log: IO[bytes]
) -> subprocess.Popen[bytes]:
    """It inherits our blocked signals: on any of them it would die, or pass it to the program."""
    request = json.dumps({"pid": pid, "pipes": pipes, "arguments": vars(arguments)}).encode().hex()
    call = f"__import__('importlib').import_module('dbgext.cli.unattended').record('{request}')"
    return subprocess.Popen(
        python_session(name, call),
        stdin=subprocess.DEVNULL,
        stdout=2 if arguments.script or os.environ.get("DBGEXT_TRACEBACK") else log,
        stderr=subprocess.STDOUT,
        pass_fds=pipes,
        start_new_session=True,  # Ctrl-C is for the program
        preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD}),
    )


class _Events(threading.Thread):
    """What the half inside the debugger reports."""

    def __init__(self, end: socket.socket, program: HeldProgram | None) -> None:
        super().__init__()
        self._end = end
        self._program = program
        self.is_done = self.has_failed = self.has_finding = False

    def run(self) -> None:
        try:
            for event in listen(self._end):
                if event.get("ready") and self._program:
                    self._program.release(True)
                if "progress" in event:
                    show_progress(event["progress"])
                say(event.get("say", ""))
                self.is_done |= event.get("done", False)
                self.has_failed |= event.get("failed", False)
                self.has_finding |= event.get("finding", False)
        finally:
            if self._program:
                self._program.release(False)


def _wait(
    pid: int, program: HeldProgram | None, debugger: subprocess.Popen[bytes], control: IO[bytes]
) -> int:
    """Returns the program's status. Signals go to a program that we started, and otherwise mean `detach`."""
    deadline = None
    while True:
        if debugger.returncode is None and debugger.poll():  # it died, and may have left its breakpoints
            remove_breakpoints(pid)
        status = program.poll() if program else 0
        if status is not None and debugger.returncode is not None:
            return status
        if deadline is None and (control.closed or has_ended(pid)):
            deadline = time.monotonic() + 1.5 * patience()  # the debugger's own watchdog comes first
            if state_of(debugger.pid) == "T":
                debugger.send_signal(signal.SIGCONT)
        if deadline is not None and time.monotonic() > deadline and debugger.returncode is None:
            remove_breakpoints(pid)
            undo_stop(pid)
            debugger.kill()
        received = signal.sigtimedwait(_AWAITED, 0.5)
        if received and received.si_signo in ENDING_SIGNALS:
            program.pass_on(received.si_signo) if program else control.close()


def supervise(name: str, arguments: argparse.Namespace, command: list[str]) -> int:
    """Record a command, or else the process of --pid, with the debugger `name`. Returns the exit status."""
    mask = {int(each) for each in signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)}
    program = HeldProgram(command, mask) if command else None
    pid = program.pid if program else arguments.pid
    (ours, theirs), (control_out, control_in) = channel(), os.pipe()
    with tempfile.TemporaryFile() as log, open(control_in, "wb") as control, ours:
        with theirs:
            debugger = start_debugger(name, arguments, pid, (theirs.fileno(), control_out), log)
        if program:
            program.watch_group()
        events = _Events(ours, program)
        events.start()
        status = _wait(pid, program, debugger, control)
        if program:
            program.close()
        ours.shutdown(socket.SHUT_RD)  # something that the debugger started may still hold the other end
        events.join()
        log.seek(0)
        output = log.read().decode(errors="replace").strip().splitlines()
    if not events.is_done and debugger.returncode != HUNG:
        raise DbgextError(
            f"{name} ended unexpectedly ({output[-1] if output else 'no output'})", "see `dbgext doctor`"
        )
    for line in output if events.has_failed else []:
        if line.startswith("dbgext: "):
            say(line.removeprefix("dbgext: "))
    if events.has_failed or not (events.is_done or status):
        return FAILED
    return _FINDING if events.has_finding else end_like(status)
