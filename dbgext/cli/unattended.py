"""The half of `dbgext run` that runs inside the debugger."""

from __future__ import annotations

import argparse
import functools
import json
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dbgext.capture.environment import variables_of
from dbgext.capture.folders import rank_of
from dbgext.cli.attachment import Patience, announcement, is_endless
from dbgext.cli.events import receive, tell, tell_text
from dbgext.cli.lifeline import Lifeline
from dbgext.debugger.commands.registry import install
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.tensor_trace import make_tracer
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.locations import LocationBreakpoint
from dbgext.debugger.control.memory import ptrace_advice
from dbgext.debugger.probes.children import ChildWatch
from dbgext.debugger.probes.fpe import FpeTrap, TrapOptions
from dbgext.debugger.probes.fpu import DEFAULT_KINDS
from dbgext.native.callin import Answerer
from dbgext.native.rescue import undo_stop
from dbgext.report.trap import TrapReporter
from dbgext.runs.folder import is_run_folder
from dbgext.support.errors import DbgextError, one_line
from dbgext.support.procfs import descendants_of, has_ended, send_signal, state_of

_PROGRESS_SECONDS = 0.1
_MAX_STATUS = 10_000
_TURNS_TO_NOTICE = 10  # a debugger that cannot resume a dead process may not say so


class _Unattended:
    """One process, from attaching to letting go."""

    def __init__(self, session: Session, request: dict[str, Any]) -> None:
        """A child's request has `child`, which is "fork" or "exec", and a descriptor that holds it still."""
        self._session = session
        self._host = session.host
        self._arguments = argparse.Namespace(**request["arguments"])
        self._pid: int = request["pid"]
        self._birth: str | None = request.get("child")
        events, control, *self._holds = request["descriptors"]
        follower = request["follower"] if self._birth else receive(events).get("follower")
        self._follower = Answerer(*follower) if follower else None
        sender = {"child": self._pid} if self._birth else {}
        self._tell = functools.partial(tell, events, **sender)
        self._say: Callable[[str], None] = functools.partial(tell_text, events, **sender)
        self._next_report = 0.0
        session.detaches_when_done = self._arguments.pid is not None
        self._lifeline = Lifeline(self._pid, control, self._say)

    def _attach(self) -> None:
        needs_symbols = bool(self._arguments.script or self._arguments.at or self._arguments.step_at)
        is_held = self._arguments.pid is None and not self._birth
        try:
            self._host.attach_unattended(self._pid, lazy_symbols=not needs_symbols, is_held=is_held)
        except DbgextError as error:
            raise DbgextError(f"cannot attach to process {self._pid} ({error})", ptrace_advice()) from None

    def _has_no_counterpart(self) -> bool:
        """Of several processes in the run of --replace-from, only a rank can tell which one it is."""
        reference = self._arguments.replace_from
        if not (self._birth and reference) or is_run_folder(Path(reference)):
            return False
        return self._birth == "fork" or rank_of(variables_of(Debuggee(self._host))) is None

    def _check_locations(self) -> None:
        """Refuse to wait in a running process for something that it does not have."""

        def is_found(location: str) -> bool:
            breakpoint = LocationBreakpoint(self._session.lifecycle, location, lambda thread: False)
            try:
                return breakpoint.is_resolved
            finally:
                breakpoint.delete()

        traced, step = [each["location"] for each in self._arguments.at or ()], self._arguments.step_at
        for locations in filter(None, (traced, step and [step])):
            if not any(map(is_found, locations)):
                raise DbgextError(
                    f"process {self._pid} has no {' or '.join(locations)}",
                    "check the name; to wait for a library until Ctrl-C, give `--step 0:` and no --max-ops",
                )

    def _start_probes(self) -> None:
        session, arguments = self._session, self._arguments
        if self._has_no_counterpart():
            arguments.replace_from = None
        if arguments.trace != "none":
            tracer = session.trace = make_tracer(session, arguments, arguments.trace, self._say)
            tracer.progressed, tracer.stops_when_done = self._progressed, True
            tracer.is_child, tracer.children_are_followed = bool(self._birth), bool(self._follower)
            tracer.report = lambda text: self._tell(status=text[:_MAX_STATUS])
            if arguments.pid and not is_endless(arguments):
                self._check_locations()
            tracer.start()
            if arguments.pid:
                self._say(announcement(arguments))
                self._lifeline.is_overdue = Patience(arguments, tracer.feed).lost
        if self._follower:
            session.lifecycle.subscribe(ChildWatch(self._follower, self._say))
        if arguments.fpe:
            reporter = TrapReporter(self._say, shows_empty_table=not self._birth)
            session.trap = FpeTrap(session.lifecycle, session.activity, reporter)
            session.trap.start(TrapOptions(DEFAULT_KINDS, log=True, must_resume=True))
        recorder = session.trace and session.trace.recorder
        self._tell(ready=True, folder=recorder and str(recorder.recording.path))
        while self._holds:
            os.close(self._holds.pop())

    def _progressed(self) -> bool:
        tracer = self._session.trace
        if tracer and tracer.recorder and time.monotonic() >= self._next_report:
            self._next_report = time.monotonic() + _PROGRESS_SECONDS
            self._tell(progress=f"step {tracer.feed.step}, {tracer.recorder.recording.summary()}")
        return self._cut(self._lifeline.reason)

    def _cut(self, reason: str | None) -> bool:
        if reason and self._session.trace:
            self._session.trace.cut_short(reason)
        return bool(reason)

    def _has_work(self) -> bool:
        """Whether a trace or a sequence is unfinished. With neither, the program runs to its end."""
        session = self._session
        if session.sequence and not session.sequence.is_over:
            return not (session.trace and session.trace.has_finding and self._arguments.stop_on)
        if session.trace:
            return session.trace.is_on and not (
                session.sequence and self._waits_in_vain(session.trace.feed.found)
            )
        return bool(session.trap) or not (session.sequence and self._arguments.pid)

    def _waits_in_vain(self, runtimes: set[str]) -> bool:
        """Return whether the default limit of --pid counts the steps of a runtime that the process lacks."""
        arguments = self._arguments
        is_by_default = arguments.pid and arguments.has_default_limit
        return bool(is_by_default) and not (runtimes or arguments.at or arguments.step_at)

    def _run(self) -> None:
        host, turns_dead = self._host, 0
        with self._lifeline.program_running():
            if self._arguments.script:
                host.run_script(self._arguments.script)
            while host.is_live and self._has_work():
                if self._cut(self._lifeline.reason or ("dbgext failed" if host.failures else None)):
                    break
                if has_ended(self._pid) and (turns_dead := turns_dead + 1) > _TURNS_TO_NOTICE:
                    self._cut("the program ended unnoticed")
                    break
                host.resume()

    def _record(self) -> None:
        session, host, was_stopped = self._session, self._host, state_of(self._pid) == "T"
        self._attach()
        try:
            self._start_probes()
            self._run()
            unmet = session.sequence_failure()
        except BaseException as error:
            self._cut(f"dbgext failed ({getattr(error, 'cause', None) or one_line(error)})")
            raise
        finally:
            try:
                for probe in (session.trace, session.sequence, session.trap):
                    if probe is not None:
                        probe.stop()
            finally:
                self._let_go(was_stopped)
        if unmet:
            self._say(unmet)
        self._tell(
            done=True, failed=bool(unmet or host.failures or (session.trace and session.trace.refusal))
        )

    def _let_go(self, was_stopped: bool) -> None:
        finding = bool(self._session.trace and self._session.trace.has_finding)
        should_kill = finding and bool(self._arguments.stop_on) and self._arguments.pid is None
        is_alive = self._host.is_live and not has_ended(self._pid)
        for pid in [*descendants_of(self._pid), self._pid] if should_kill and is_alive else []:
            send_signal(pid, signal.SIGKILL)
        if is_alive and not should_kill:
            self._host.detach()
            if not was_stopped:
                undo_stop(self._pid)
        self._tell(finding=finding, kill=should_kill and is_alive, detached=is_alive and not should_kill)

    def record(self) -> None:
        try:
            self._record()
        except Exception as error:
            if self._birth and has_ended(self._pid):  # before it could run anything
                self._tell(gone=True)
            else:
                self._say(one_line(error))
                self._tell(done=True, failed=not self._holds)  # a child that was not followed is a gap
        self._lifeline.close()


def record(text: str) -> None:
    request = json.loads(bytes.fromhex(text))
    for descriptor in request["descriptors"]:
        os.set_inheritable(descriptor, False)
    _Unattended(install(), request).record()
