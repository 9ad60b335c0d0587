"""The half of `dbgext run` that runs inside the debugger."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import select
import signal
import time
from typing import Any

from dbgext.commands.registry import install
from dbgext.commands.tensor_trace import make_tracer
from dbgext.native.memory import ptrace_advice
from dbgext.probes.fpe import FpeTrap, TrapOptions
from dbgext.probes.fpu import DEFAULT_KINDS
from dbgext.report.trap import TrapReporter
from dbgext.support.errors import DbgextError, one_line

_PROGRESS_SECONDS = 0.1


class _Shell:
    """The pipes to the `dbgext run` process."""

    def __init__(self, events: int, control: int) -> None:
        self._events = events
        self._control = control

    def tell(self, **event: Any) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._events, json.dumps(event).encode() + b"\n")

    @property
    def wants_out(self) -> bool:
        """It closes the pipe when interrupted, and so does its death."""
        return bool(select.select([self._control], [], [], 0)[0])


def _record(shell: _Shell, arguments: argparse.Namespace, pid: int) -> None:
    session = install()
    host = session.host
    needs_symbols = bool(arguments.script or arguments.at or arguments.step_at)
    try:
        host.attach_unattended(pid, lazy_symbols=not needs_symbols)
    except DbgextError as error:
        raise DbgextError(f"cannot attach to process {pid} ({error})", ptrace_advice()) from None
    tracer = None
    next_report = 0.0

    def progressed() -> bool:
        nonlocal next_report
        if time.monotonic() < next_report or not (tracer and tracer.recorder):
            return False
        next_report = time.monotonic() + _PROGRESS_SECONDS
        shell.tell(progress=f"step {tracer.feed.step}, {tracer.recorder.recording.count} tensors")
        return shell.wants_out

    try:
        if arguments.trace != "none":
            tracer = session.trace = make_tracer(
                session, arguments, arguments.trace, lambda t: shell.tell(say=t)
            )
            tracer.progressed, tracer.stops_when_done = progressed, True
            tracer.start()
        if arguments.fpe:
            session.trap = FpeTrap(
                session.lifecycle, session.activity, TrapReporter(lambda t: shell.tell(say=t))
            )
            session.trap.start(TrapOptions(DEFAULT_KINDS, log=True))
        shell.tell(ready=True)
        if arguments.script:
            host.run_script(arguments.script)
        while host.is_live and (tracer is None or tracer.is_on) and not (shell.wants_out or host.failures):
            host.resume()
    finally:
        for probe in (session.trace, session.sequence, session.trap):
            if probe is not None:
                probe.stop()
        finding = bool(session.trace and session.trace.has_finding)
        if host.is_live and finding and arguments.stop_on and arguments.pid is None:
            os.kill(pid, signal.SIGKILL)
        elif host.is_live:
            host.detach()
    shell.tell(done=True, finding=finding, failed=bool(host.failures or (tracer and tracer.refusal)))


def record(request: str) -> None:
    settings = json.loads(bytes.fromhex(request))
    for descriptor in settings["pipes"]:
        os.set_inheritable(descriptor, False)
    shell = _Shell(*settings["pipes"])
    try:
        _record(shell, argparse.Namespace(**settings["arguments"]), settings["pid"])
    except Exception as error:
        shell.tell(say=one_line(error), done=True, failed=True)
