"""Record every operator of a program, unattended.

The exit status is the program's, 66 on a finding, or 125 if dbgext itself fails.

Examples:
  dbgext run -o good -- python infer.py
  dbgext run --stop-on nan --fpe -- python train.py
  dbgext run --stats-only --step 10:12 --pid 4242
  torchrun --nproc-per-node 2 --no-python dbgext run -o job -- python train.py
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from typing import IO

from dbgext.cli.debuggers import NAMES, become, installed_debuggers, python_session
from dbgext.commands.trace_options import add_trace_flags, attach_view_flags, check_trace_flags
from dbgext.support.errors import DbgextError, printable
from dbgext.values.libraries import traced_runtimes

_FINDING, _FAILED = 66, 125
_ATTACHED_STEPS = (0, 4)  # the rest of the step under way, and three whole ones
_PR_SET_PTRACER, _ANY_PROCESS = 0x59616D61, -1
_SENT_BY_THE_TERMINAL = 0x80  # SI_KERNEL: the program is in our process group and has it already
_PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_LAUNCHERS = {
    "torchrun": "torchrun ... --no-python",
    "mpirun": "mpirun ...",
    "mpiexec": "mpiexec ...",
    "srun": "srun ...",
}

prepare = attach_view_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "dbgext run [options] (-- PROGRAM ARGS... | --pid N)"
    parser.add_argument(
        "--trace", choices=(*traced_runtimes(), "none"), help="only this runtime (default: any found)"
    )
    parser.add_argument("--pid", type=int, help="attach to this process, record three steps and detach")
    parser.add_argument("--debugger", choices=NAMES, help="default: gdb if it is installed")
    parser.add_argument(
        "--fpe", action="store_true", help="log floating-point traps, and judge each by its operator"
    )
    parser.add_argument("-x", dest="script", metavar="SCRIPT", help="debugger commands to run first")
    add_trace_flags(parser)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _check(arguments: argparse.Namespace, program: list[str]) -> None:
    check_trace_flags(arguments, arguments.trace)
    if bool(program) == (arguments.pid is not None):
        raise DbgextError("it takes either a program or --pid", "as in `dbgext run -- python infer.py`")
    if program and (launcher := _LAUNCHERS.get(os.path.basename(program[0]))):
        raise DbgextError(
            f"{program[0]} starts the ranks as other processes",
            f"run `{launcher} dbgext run -o DIR -- PROGRAM`",
        )
    if program and shutil.which(program[0]) is None:
        raise DbgextError(
            f"{program[0]} is not an executable program", "check the path, or name its interpreter"
        )
    if arguments.pid is not None and not os.path.exists(f"/proc/{arguments.pid}"):
        raise DbgextError(f"there is no process {arguments.pid}", "check the id")
    if arguments.script and not os.path.isfile(arguments.script):
        raise DbgextError(f"{arguments.script} does not exist", "check the path")


def _start_held(program: list[str], signal_mask: set[int]) -> tuple[int, int]:
    """Start the program as our own child, so that its input, output, environment and status need no relay.

    It waits for a byte on the returned pipe, by when the debugger has attached.
    """
    wait, release = os.pipe()
    pid = os.fork()
    if pid:
        os.close(wait)
        return pid, release
    try:
        os.close(release)
        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_ANY_PROCESS), 0, 0, 0)
        if os.read(wait, 1):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(0), 0, 0, 0)
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
            become(program)
    except OSError as error:
        print(f"dbgext: cannot run {program[0]}: {error.strerror}", file=sys.stderr, flush=True)
    finally:
        os._exit(_FAILED)


class _Events(threading.Thread):
    """What the half inside the debugger reports."""

    def __init__(self, pipe: int, release: int | None) -> None:
        super().__init__()
        self._pipe = pipe
        self._release = release
        self.is_done = self.has_failed = self.has_finding = False

    def run(self) -> None:
        erase = "\r\x1b[K" if sys.stderr.isatty() else ""
        with open(self._pipe) as lines:
            for event in map(json.loads, lines):
                if event.get("ready") and self._release is not None:
                    os.write(self._release, b"!")
                if erase and "progress" in event:
                    # The cursor goes back, so that the program's own next line replaces this one.
                    print(f"{erase}dbgext: {event['progress']}\r", end="", file=sys.stderr, flush=True)
                for line in event.get("say", "").splitlines():
                    print(f"{erase}dbgext: {printable(line)}", file=sys.stderr, flush=True)
                self.is_done |= event.get("done", False)
                self.has_failed |= event.get("failed", False)
                self.has_finding |= event.get("finding", False)
        if self._release is not None:
            os.close(self._release)


def _wait_for_program(pid: int) -> int:
    while True:
        finished, status = os.waitpid(pid, os.WNOHANG)
        if finished:
            return os.waitstatus_to_exitcode(status)
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD and received.si_code != _SENT_BY_THE_TERMINAL:
            os.kill(pid, received.si_signo)


def _wait_for_detach(debugger: subprocess.Popen[bytes], pid: int, control: IO[bytes]) -> int:
    """On an interrupt, have the debugger take out its breakpoints and let the process go."""
    while debugger.poll() is None:
        if (
            signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD}).si_signo != signal.SIGCHLD
            and not control.closed
        ):
            control.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                debugger.wait(0.5)
            if debugger.poll() is None:  # the process is idle, so the debugger needs a reason to wake
                os.kill(pid, signal.SIGURG)
    return 0


def _end_like(status: int) -> int:
    """Die of the signal that killed the program, so that a launcher sees the same."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    return status


def execute(arguments: argparse.Namespace) -> int:
    program = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    _check(arguments, program)
    if not program and not (arguments.step or arguments.max_ops):
        arguments.step = _ATTACHED_STEPS
    name = arguments.debugger or next(
        (n for n, at in installed_debuggers().items() if isinstance(at, str)), "gdb"
    )
    python_session(name, "")  # fails now if the debugger is missing
    mask = {int(each) for each in signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})}
    pid, release = _start_held(program, mask) if program else (arguments.pid, None)
    (events_out, events_in), (control_out, control_in) = os.pipe(), os.pipe()
    request = json.dumps({"pid": pid, "pipes": [events_in, control_out], "arguments": vars(arguments)})
    call = (
        f"__import__('importlib').import_module('dbgext.cli.unattended').record('{request.encode().hex()}')"
    )
    with tempfile.TemporaryFile() as log, open(control_in, "wb") as control:
        debugger = subprocess.Popen(
            python_session(name, call),
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr if arguments.script or os.environ.get("DBGEXT_TRACEBACK") else log,
            stderr=subprocess.STDOUT,
            pass_fds=(events_in, control_out),
            start_new_session=True,  # Ctrl-C is for the program
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
        )
        os.close(events_in)
        events = _Events(events_out, release)
        events.start()
        status = _wait_for_program(pid) if program else _wait_for_detach(debugger, pid, control)
        debugger.wait()
        events.join()
        log.seek(0)
        output = log.read().decode(errors="replace").strip().splitlines()
    if not events.is_done:
        raise DbgextError(
            f"{name} ended unexpectedly ({output[-1] if output else 'no output'})", "see `dbgext doctor`"
        )
    for line in output if events.has_failed else []:
        if line.startswith("dbgext: "):
            print(line, file=sys.stderr)
    return _FAILED if events.has_failed else _FINDING if events.has_finding else _end_like(status)
