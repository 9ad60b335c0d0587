"""Hub: gives each process that runs an operator a writer of its own."""

from __future__ import annotations

import dataclasses
import importlib
import os
import select
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn

from dbgext.capture.activity import Activity
from dbgext.capture.folders import child_folder, first_folder, rank_of
from dbgext.capture.options import RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.capture.sources.shim.channel import ProgramGone
from dbgext.capture.sources.shim.self_check import checked_shim
from dbgext.capture.sources.shim.session import Greeting, Session, runtimes_in
from dbgext.capture.sources.shim.writer import Assignment, Writer
from dbgext.capture.unknown_programs import why_nothing_ran
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import one_line
from dbgext.support.log import logger
from dbgext.support.procfs import descendants_of, has_ended, send_signal

FAILED, FOUND = 1, 2  # bits of the exit status of a writer, and of the hub
_STRAGGLER_SECONDS = 3  # for children that outlive the program
_TICK_SECONDS = 0.01


class Job(NamedTuple):
    command: list[str]
    pid: int
    options: RecordOptions
    runtime: str | None  # the only one that was asked for
    has_children: bool  # they are recorded too
    say: Callable[[str], None]
    show_progress: Callable[[str], None]


class Hub:
    def __init__(self, session: Session, job: Job) -> None:
        """Claims the run's folder."""
        self._session, self._job = session, job
        self._rank = rank_of(os.environ)
        self.folder = first_folder(job.options.folder, self._rank, job.options.overwrite).absolute()
        self._writers: dict[int, int] = {}  # the id of each writer's process, by its own
        self._taken: set[Path] = set()
        self._heard = {job.pid}  # the processes whose own runs say how they ended
        self._unheard: list[str] = []  # the others that may run operators after the recording
        self._outcome = 0
        self._status_file = session.folder / "status"
        self._empty_run(job.options).recording.finish([Gap("no operator has run yet", GapCode.UNFINISHED)])
        self._options = dataclasses.replace(job.options, overwrite=True)

    def _empty_run(self, options: RecordOptions, **more: object) -> Recorder:
        info = {
            "command": self._job.command,
            "debugger": None,
            "recorder": "inprocess",
            "runtimes": [],
            **more,
        }
        info.update(self._rank._asdict() if self._rank else {})
        return Recorder(self.folder, options, info, Activity(), self._job.say)

    def _folder_for(self, pid: int) -> Path:
        """A process comes twice if it calls exec, or runs two runtimes."""
        folder = self.folder if pid == self._job.pid else child_folder(self.folder, pid)
        while folder in self._taken:
            folder = child_folder(self.folder, pid) if folder == self.folder else Path(f"{folder}0")
        self._taken.add(folder)
        return folder

    def _end_program(self) -> None:
        pid = self._job.pid
        for each in [] if has_ended(pid) else [pid, *descendants_of(pid)]:
            send_signal(each, signal.SIGKILL)

    def _write(self, greeting: Greeting, folder: Path, control: int) -> int:
        job, is_first = self._job, greeting.pid == self._job.pid

        def say(text: str) -> None:
            job.say(text if is_first else f"process {greeting.pid}: {text}")

        shim = checked_shim(self._session, greeting.runtime, greeting.library, say)
        assignment = Assignment(
            self._options, folder, not is_first, say, job.show_progress, self._end_program, control
        )
        writer = Writer(self._session, greeting, shim, assignment)
        writer.write()
        if folder == self.folder:
            is_early = writer.is_done and not writer.has_finding  # the program may run on for hours
            say(writer.recorder.status()) if is_early else self._status_file.write_text(
                writer.recorder.status()
            )
        return FOUND * writer.has_finding

    def _become_writer(self, greeting: Greeting, folder: Path, control: int) -> NoReturn:
        outcome = FAILED
        try:
            self._session.listener.close()
            outcome = self._write(greeting, folder, control)
        except ProgramGone:
            self._session.note("failed", greeting.pid, "it ended as its recording began")
            outcome = 0
        except Exception as error:
            logger(__name__).exception("a writer failed")
            self._job.say(one_line(error))
            self._session.note("failed", greeting.pid, getattr(error, "cause", None) or one_line(error))
        finally:
            os._exit(outcome)

    def _accept(self, control: tuple[int, int]) -> None:
        greeting, job = self._session.accept(), self._job
        if greeting is None:
            return
        self._heard.add(greeting.pid)
        with greeting.connection:
            if job.runtime not in (None, greeting.runtime) or not (
                job.has_children or greeting.pid == job.pid
            ):
                return
            folder = self._folder_for(greeting.pid)
            if not (writer := os.fork()):
                os.close(control[1])
                self._become_writer(greeting, folder, control[0])
            self._writers[writer] = greeting.pid

    def _reap(self, flags: int) -> None:
        for writer in list(self._writers):
            finished, status = os.waitpid(writer, flags)
            if not finished:
                continue
            pid = self._writers.pop(writer)
            self._outcome |= os.WEXITSTATUS(status) if os.WIFEXITED(status) else FAILED
            if os.WIFSIGNALED(status):
                cause = f"dbgext's writer for it was killed by signal {os.WTERMSIG(status)}"
                self._session.note("failed", pid, cause)

    def _stragglers(self) -> dict[int, str | None]:
        living = self._session.stragglers() if self._job.has_children else {}
        return {pid: name for pid, name in sorted(living.items()) if pid not in self._heard}

    def serve(self, lifeline: int) -> int | None:
        """Until `lifeline` closes. Gives the exit status that came through it, if the program has ended."""
        for module in ("dbgext.tensor.stats", "dbgext.tensor.projections"):  # while the program starts
            importlib.import_module(module)
        listener, control = self._session.listener, os.pipe()
        while lifeline not in (ready := select.select([listener.fileno(), lifeline], [], [], 1)[0]):
            self._accept(control) if ready else self._reap(os.WNOHANG)
        status = os.read(lifeline, 16)
        deadline = time.monotonic() + _STRAGGLER_SECONDS * bool(status)
        while time.monotonic() < deadline and (self._writers or self._stragglers()):
            if select.select([listener], [], [], _TICK_SECONDS)[0]:
                self._accept(control)
            self._reap(os.WNOHANG)
        if status:
            self._unheard = [f"process {pid} ({name})" for pid, name in self._stragglers().items() if name]
        listener.close()
        os.close(control[1])
        self._reap(0)
        return int(status) if status else None

    def _finish_empty_run(self, status: int | None) -> None:
        job = self._job
        loaded = self._session.noted("loaded", None if job.has_children else job.pid)
        if found := sorted({name for path in loaded for name in runtimes_in(path)}):
            text = f"the hooks for {' and '.join(found)} never fired"
        else:
            text = why_nothing_ran(job.runtime, job.command[0], loaded, job.has_children)
        ending = {"exit_status": status} if status is not None and status >= 0 else {}
        recorder = self._empty_run(dataclasses.replace(self._options, replace_from=None), **ending)
        recorder.finish([Gap(text, GapCode.EMPTY)])
        self._status_file.write_text(recorder.status())

    def finish(self, status: int | None) -> tuple[int, str, list[Gap]]:
        """The outcome, the first process's summary, and what no process saw."""
        if self.folder not in self._taken:
            self._finish_empty_run(status)
        gaps = self._session.gaps(self._job.runtime, None if self._job.has_children else self._job.pid)
        for name in self._unheard:
            gaps.append(Gap(f"{name} outlived the recording, and may yet run operators", GapCode.UNFOLLOWED))
        if status is None:
            gaps.append(Gap("the recording was cut short: dbgext was killed", GapCode.UNFINISHED))
        return self._outcome, self._status_file.read_text() if self._status_file.exists() else "", gaps
