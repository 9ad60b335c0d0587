"""The half of `dbgext run` that runs inside the debugger."""

from __future__ import annotations

import argparse
import functools
import json
import os
import signal
import time

from dbgext.cli.events import tell, tell_text
from dbgext.cli.lifeline import Lifeline
from dbgext.commands.registry import install
from dbgext.commands.session import Session
from dbgext.commands.tensor_trace import make_tracer
from dbgext.native.memory import ptrace_advice
from dbgext.native.rescue import undo_stop
from dbgext.probes.fpe import FpeTrap, TrapOptions
from dbgext.probes.fpu import DEFAULT_KINDS
from dbgext.report.trap import TrapReporter
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.procfs import has_ended, send_signal, state_of

_PROGRESS_SECONDS = 0.1
_TURNS_TO_NOTICE = 10  # a debugger that cannot resume a dead process may not say so


class _Unattended:
    """One process, from attaching to letting go."""

    def __init__(self, session: Session, arguments: argparse.Namespace, pid: int, pipes: list[int]) -> None:
        self._session = session
        self._host = session.host
        self._arguments = arguments
        self._pid = pid
        self._events, control = pipes
        self._say = functools.partial(tell_text, self._events)
        self._next_report = 0.0
        self.lifeline = Lifeline(pid, control, self._say)

    def _attach(self) -> None:
        needs_symbols = bool(self._arguments.script or self._arguments.at or self._arguments.step_at)
        try:
            self._host.attach_unattended(self._pid, lazy_symbols=not needs_symbols)
        except DbgextError as error:
            raise DbgextError(f"cannot attach to process {self._pid} ({error})", ptrace_advice()) from None

    def _start_probes(self) -> None:
        session, arguments = self._session, self._arguments
        if arguments.trace != "none":
            tracer = session.trace = make_tracer(session, arguments, arguments.trace, self._say)
            tracer.progressed, tracer.stops_when_done = self._progressed, True
            tracer.start()
        if arguments.fpe:
            session.trap = FpeTrap(session.lifecycle, session.activity, TrapReporter(self._say))
            session.trap.start(TrapOptions(DEFAULT_KINDS, log=True, must_resume=True))

    def _progressed(self) -> bool:
        tracer = self._session.trace
        if tracer and tracer.recorder and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_SECONDS
            tell(self._events, progress=f"step {tracer.feed.step}, {tracer.recorder.recording.count} tensors")
        return self._cut(self.lifeline.reason)

    def _cut(self, reason: str | None) -> bool:
        if reason and self._session.trace:
            self._session.trace.cut_short(reason)
        return bool(reason)

    def _run(self) -> None:
        host, tracer, turns_dead = self._host, self._session.trace, 0
        with self.lifeline.program_running():
            if self._arguments.script:
                host.run_script(self._arguments.script)
            while host.is_live and (tracer is None or tracer.is_on):
                if self._cut(self.lifeline.reason or ("dbgext failed" if host.failures else None)):
                    break
                if has_ended(self._pid) and (turns_dead := turns_dead + 1) > _TURNS_TO_NOTICE:
                    self._cut("the program ended unnoticed")
                    break
                host.resume()

    def record(self) -> None:
        session, host, was_stopped = self._session, self._host, state_of(self._pid) == "T"
        self._attach()
        try:
            self._start_probes()
            tell(self._events, ready=True)
            self._run()
        except BaseException as error:
            self._cut(f"dbgext failed ({getattr(error, 'cause', None) or one_line(error)})")
            raise
        finally:
            try:
                for probe in (session.trace, session.sequence, session.trap):
                    if probe is not None:
                        probe.stop()
            finally:
                finding = self._let_go(was_stopped)
        failed = bool(host.failures or (session.trace and session.trace.refusal))
        tell(self._events, done=True, finding=finding, failed=failed)

    def _let_go(self, was_stopped: bool) -> bool:
        """Returns whether there was a finding."""
        finding = bool(self._session.trace and self._session.trace.has_finding)
        if self._host.is_live and finding and self._arguments.stop_on and self._arguments.pid is None:
            send_signal(self._pid, signal.SIGKILL)
        elif self._host.is_live and not has_ended(self._pid):
            self._host.detach()
            if not was_stopped:
                undo_stop(self._pid)
        return finding


def record(request: str) -> None:
    settings = json.loads(bytes.fromhex(request))
    for descriptor in settings["pipes"]:
        os.set_inheritable(descriptor, False)
    arguments = argparse.Namespace(**settings["arguments"])
    unattended = _Unattended(install(), arguments, settings["pid"], settings["pipes"])
    try:
        unattended.record()
    except Exception as error:
        tell(settings["pipes"][0], say=one_line(error), done=True, failed=True)
    unattended.lifeline.close()
