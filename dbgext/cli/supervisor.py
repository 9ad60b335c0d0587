"""The half of `dbgext run` that stays outside: it starts the program and its debugger, and waits for both."""

from __future__ import annotations

import argparse
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any

from dbgext.cli.debuggers import start_unattended
from dbgext.cli.events import channel, listen, say, show_progress, tell
from dbgext.cli.follower import FollowerProcess
from dbgext.cli.lifeline import ENDING_SIGNALS, HUNG, patience
from dbgext.cli.program import FAILED, HeldProgram, end_like, next_signal
from dbgext.cli.recorder_choice import explain_afterwards
from dbgext.cli.run_summary import FINDING, report
from dbgext.native.rescue import remove_breakpoints, undo_stop
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import has_ended, state_of

_AWAITED = {*ENDING_SIGNALS, signal.SIGCHLD}
_STRAGGLER_SECONDS = 3  # for children that outlive the program


class _Events(threading.Thread):
    """What the debuggers and the follower report. A child's debugger adds its process's id as `child`."""

    def __init__(
        self, end: socket.socket, program: HeldProgram | None, follower: FollowerProcess | None
    ) -> None:
        super().__init__()
        self._end = end
        self._program = program
        self._follower = follower
        self._unready: dict[int, str] = {}
        self.children: set[int] = set()  # those that have a debugger now
        self.folder: Path | None = None
        self.status = ""  # what the first process has recorded
        self.gaps: list[Gap] = []
        self.is_done = self.has_failed = self.has_finding = False

    def run(self) -> None:
        for event in listen(self._end):
            child = event.get("child")
            if "progress" in event:
                show_progress(event["progress"])
            if "say" in event:
                say(f"process {child}: {event['say']}" if child else event["say"])
            self.has_failed |= event.get("failed", False)
            self.has_finding |= event.get("finding", False)
            if event.get("kill") and self._program:
                self._program.kill_with_children()
            self._of_a_child(child, event) if child else self._of_the_program(event)

    def _of_the_program(self, event: dict[str, Any]) -> None:
        if event.get("ready"):
            self.folder = Path(event["folder"]) if event["folder"] else None
            if self._follower:
                self._follower.begin(event["folder"])
            if self._program:
                self._program.release(True)
        if "gap" in event:
            self.gaps.append(Gap(event["gap"], GapCode.UNFOLLOWED))
        self.status += event.get("status", "")
        self.is_done |= event.get("done", False)
        if event.get("detached"):  # the program may run on for hours
            say(self.status)
            self.status = ""

    def _of_a_child(self, pid: int, event: dict[str, Any]) -> None:
        if "joined" in event:
            self.children.add(pid)
            self._unready[pid] = event["joined"]
        if event.get("ready") or event.get("gone"):
            self._unready.pop(pid, None)
        if event.get("left"):
            self.children.discard(pid)
            if name := self._unready.pop(pid, None):
                self.gaps.append(
                    Gap(f"{name} could not be followed: its debugger failed", GapCode.UNFOLLOWED)
                )


def _wait(
    pid: int, program: HeldProgram | None, debugger: subprocess.Popen[bytes], control: IO[bytes]
) -> int:
    """Returns the program's status. Signals go to a program that we started, and otherwise mean `detach`."""
    deadline = None
    while True:
        if debugger.returncode is None and debugger.poll() is not None:
            if debugger.returncode:  # it may have left its breakpoints
                remove_breakpoints(pid)
            if program:
                program.release(False)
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
        if (number := next_signal(_AWAITED)) and number != signal.SIGCHLD:
            program.pass_on(number) if program else control.close()


def supervise(name: str, arguments: argparse.Namespace, command: list[str]) -> int:
    """Record a command, or else the process of --pid, with the debugger `name`. Returns the exit status."""
    mask = {int(each) for each in signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)}
    program = HeldProgram(command, mask) if command else None
    pid, follower = program.pid if program else arguments.pid, None
    (ours, theirs), (control_out, control_in) = channel(), os.pipe()
    with tempfile.TemporaryFile() as log, open(control_in, "wb") as control, ours:
        with theirs:
            pipes = theirs.fileno(), control_out
            debugger = start_unattended(name, {"pid": pid, "arguments": vars(arguments)}, pipes, log)
            if program and arguments.children and arguments.trace != "none":
                follower = FollowerProcess(name, arguments, pid, pipes)
        tell(ours.fileno(), follower=follower and follower.answerer)
        if program:
            program.watch_group()
        events = _Events(ours, program, follower)
        events.start()
        status = _wait(pid, program, debugger, control)
        deadline = time.monotonic() + _STRAGGLER_SECONDS
        while events.children and time.monotonic() < deadline:
            time.sleep(0.02)
        control.close()
        if follower and not follower.wait():
            events.gaps.append(Gap("the helper that follows child processes died", GapCode.UNFOLLOWED))
        if program:
            program.close()
        ours.shutdown(socket.SHUT_RD)  # something that the debugger started may still hold the other end
        events.join()
        log.seek(0)
        output = log.read().decode(errors="replace").strip().splitlines()
    report(events.folder, events.status, events.gaps)
    if events.folder:
        explain_afterwards(arguments, events.folder)
    if not events.is_done and debugger.returncode != HUNG:
        raise DbgextError(
            f"{name} ended unexpectedly ({output[-1] if output else 'no output'})", "see `dbgext doctor`"
        )
    for line in output if events.has_failed else []:
        if line.startswith("dbgext: "):
            say(line.removeprefix("dbgext: "))
    if events.has_failed or not (events.is_done or status):
        return FAILED
    return FINDING if events.has_finding else end_like(status)
