"""Running a program many times, traced or not, each with a time limit and a log."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Optional

from dbgext.api.comparing import options_from
from dbgext.support.errors import DbgextError, printable
from dbgext.support.reading import open_input
from dbgext.support.this_python import START_DBGEXT
from dbgext.verdict.options import Options

SKIPPED = 125  # also what `dbgext run` exits with when it fails itself
Settings = Mapping[str, Optional[str]]  # environment variables; None unsets one

_GRACE_SECONDS = 2
_LOG_TAIL_BYTES = 4096
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "FLAGS_paddle_num_threads")
_TRACE_FLAGS = {
    "--trace": "RUNTIME",
    "--recorder": "NAME",
    "--debugger": "NAME",
    "--inputs": None,
    "--stats-only": None,
    "--budget": "SIZE",
    "--op": "PATTERN",
    "--step": "N|A:B",
    "--max-ops": "N",
    "--depth": "N",
    "--step-at": "LOCATION",
    "--at": "LOCATION",
    "--at-file": "FILE",
    "--name": "EXPR",
    "--in": "TENSOR",
    "--out": "TENSOR",
}


class _PassedToRun(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, flag: str | None = None) -> None:
        namespace.trace_flags = [*namespace.trace_flags, flag if self.nargs == 0 else f"{flag}={value}"]


def add_trial_flags(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", help=f"the folder for logs and runs (default: dbgext-{command}-N)")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for each run (default: 600)")
    add("--json", action="store_true", help="print JSON in place of the summary")
    add = parser.add_argument_group("as for dbgext diff").add_argument
    for flag in ("--atol", "--rtol", "--cosine"):
        add(flag, type=float, metavar=flag[2].upper())
    add = parser.add_argument_group("as for dbgext run").add_argument
    for flag, metavar in _TRACE_FLAGS.items():
        nargs = None if metavar else 0
        add(flag, action=_PassedToRun, dest="trace_flags", default=[], metavar=metavar, nargs=nargs)
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def checked_program(arguments: argparse.Namespace) -> list[str]:
    program: list[str] = arguments.program[1:] if arguments.program[:1] == ["--"] else arguments.program
    if not program:
        raise DbgextError("there is no program to run", "end the command with `-- PROGRAM ARGS...`")
    if shutil.which(program[0]) is None:
        raise DbgextError(
            f"{program[0]} is not an executable program", "check the path, or name its interpreter"
        )
    if not 0 < arguments.timeout < math.inf:
        raise DbgextError(f"--timeout cannot be {arguments.timeout:g}", "give a number of seconds above 0")
    return program


def tolerance_of(arguments: argparse.Namespace) -> Options:
    options = options_from(arguments.atol, arguments.rtol, arguments.cosine, None, None)
    # The first bit that changes is of interest.
    return dataclasses.replace(options, is_by_operator=True, measures_all=True)


def thread_settings(count: int) -> dict[str, str]:
    """Left to themselves, MKL and OpenMP may use no more threads than there are cores."""
    return {**dict.fromkeys(_THREAD_VARIABLES, str(count)), "MKL_DYNAMIC": "FALSE", "OMP_DYNAMIC": "FALSE"}


def say(text: str) -> None:
    print(f"dbgext: {printable(text)}", file=sys.stderr, flush=True)


def log_tail(path: Path) -> list[str]:
    try:
        with open_input(path) as log:
            log.seek(max(0, path.stat().st_size - _LOG_TAIL_BYTES))
            return [line[:300] for line in log.read().decode(errors="replace").splitlines() if line.strip()]
    except DbgextError:
        return []  # deleted since the search was interrupted


class Execution(NamedTuple):
    status: int | None  # negative for a signal, and None if the time ran out
    log: Path
    run: Path  # exists only if it was traced

    @property
    def ending(self) -> str:
        if self.status is None:
            return "ran out of time"
        if self.status < 0:
            return f"killed by signal {-self.status} ({signal.strsignal(-self.status)})"
        return f"exit status {self.status}"

    @property
    def last_words(self) -> str:
        lines = log_tail(self.log)
        return lines[-1].removeprefix("dbgext: ") if lines else "no output"

    def discard_run(self) -> None:
        shutil.rmtree(self.run, ignore_errors=True)


@contextlib.contextmanager
def _ending_as_interrupt() -> Iterator[None]:
    """A trial has its own process group, so it would outlive us if these killed us outright."""
    numbers = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)


def _end_group(process: subprocess.Popen[bytes]) -> None:
    try:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(_GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Runner:
    def __init__(self, folder: Path, arguments: argparse.Namespace) -> None:
        self._folder = folder
        self._timeout: float = arguments.timeout
        self._trace_flags: list[str] = arguments.trace_flags
        self._number = 1

    def _next_log(self) -> Path:
        while (log := self._folder / f"{self._number:03d}.log").exists():
            self._number += 1
        return log

    def execute(self, program: Sequence[str], settings: Settings, is_traced: bool) -> Execution:
        log = self._next_log()
        run = log.with_suffix(".run")
        tracer = [
            sys.executable,
            "-c",
            START_DBGEXT,
            "run",
            f"--output={run.absolute()}",
            *self._trace_flags,
            "--",
        ]
        variables = {name: value for name, value in {**os.environ, **settings}.items() if value is not None}
        with open(log, "xb") as output, _ending_as_interrupt():
            process = subprocess.Popen(
                [*tracer, *program] if is_traced else program,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=variables,
                start_new_session=True,  # so that its children can be ended with it
            )
            try:
                return Execution(process.wait(self._timeout), log, run)
            except subprocess.TimeoutExpired:
                return Execution(None, log, run)
            finally:
                if process.returncode is None:
                    _end_group(process)
