"""Writer: makes a run of one process's events. It is a process of its own, so the program imports nothing."""

from __future__ import annotations

import importlib
import os
import select
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dbgext.capture.activity import Activity
from dbgext.capture.calls import Call
from dbgext.capture.environment import describe, variables_of
from dbgext.capture.folders import is_pool_worker, rank_of
from dbgext.capture.options import RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.capture.records import RecordedCall
from dbgext.capture.sink import OperatorSink
from dbgext.capture.sources.shim.channel import FIRST_EVENT, Channel, ProgramGone
from dbgext.capture.sources.shim.process import ServedProcess
from dbgext.capture.sources.shim.session import Greeting, Session
from dbgext.capture.sources.shim.shims import Feed
from dbgext.capture.templates.lines import Lines
from dbgext.native.threads import ThreadState
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import send_signal

_QUEUE_BYTES, _QUEUE_BYTES_WITH_VALUES = 4 << 20, 32 << 20
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.05
# About a hundred calls. Woken for fewer, the writer finds its caches cold, and costs three times as much.
_BATCH_BYTES = 128 << 10
_PROGRESS_SECONDS = 0.1


class Assignment(NamedTuple):
    options: RecordOptions
    folder: Path
    is_child: bool = False
    say: Callable[[str], None] = lambda text: None
    show_progress: Callable[[str], None] = lambda text: None
    end_program: Callable[[], None] = lambda: None  # at a finding
    control: int | None = None  # a pipe that closes when the recording must end


class Writer(OperatorSink):
    def __init__(self, session: Session, greeting: Greeting, shim: Path, assignment: Assignment) -> None:
        self._session = session
        self._runtime = greeting.runtime
        self._assignment = assignment
        self.options = options = assignment.options
        self.max_depth = options.depth or 0
        self._is_done = self.has_finding = False
        self._is_pool_worker = assignment.is_child and is_pool_worker(greeting.pid)
        self.calls_recorded: list[RecordedCall] | None = None  # a feed may have them collected here
        self._described_at = 0
        self._next_progress = 0.0
        greeting.connection.sendall(os.fsencode(shim) + b"\0")
        self.has_values = has_values = options.limits.hashes or not options.limits.stats_only
        self.channel = Channel(greeting.connection, _QUEUE_BYTES_WITH_VALUES if has_values else _QUEUE_BYTES)
        self.process = ServedProcess(greeting.pid, self.channel)
        self.channel.take_wake_up()
        self.process.memory.show({}, is_waiting=True)
        info = {**self._described(), "runtimes": [self._runtime], "pid": greeting.pid}
        self.recorder = Recorder(assignment.folder, options, info, Activity(), assignment.say)
        self.lines = Lines(self.recorder, self.channel.queue)

    def _described(self) -> dict[str, Any]:
        """A child may set its own rank. The first process has the one that named its folder."""
        rank = rank_of(variables_of(self.process) if self._assignment.is_child else os.environ)
        return {**describe(self.process), **(rank._asdict() if rank else {})}

    @property
    def is_done(self) -> bool:
        """Whether the recording has reached its end, though the program may not have."""
        return self._is_done or self.recorder.is_full

    def missed(self, reason: str) -> None:
        self.recorder.missed(reason)

    def remark(self, text: str) -> None:
        self.recorder.remark(text)

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        if not self.is_done:
            self.recorded(self.recorder.entered(self.process, call))
        return False

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        if not self.is_done:
            self.recorded(self.recorder.left(self.process, call, returned))
            if self.calls_recorded is not None and self.recorder.latest:
                self.calls_recorded.append(self.recorder.latest)
        return False

    def new_step(self, step: int) -> None:
        end = self.options.end_step
        self._is_done |= self.has_finding or (end is not None and step >= end)
        if time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._assignment.show_progress(f"step {step}, {self.recorder.recording.summary()}")

    def recorded(self, found_now: bool) -> None:
        """After each of the recorder's `entered` and `left`. It goes on a little after a finding."""
        recorder = self.recorder
        self.has_finding |= found_now
        self._is_done |= self.has_finding and recorder.hunt.scanner.is_settled
        # Libraries, threads and settings appear as the program warms up.
        if self.process.memory.is_waiting and recorder.calls > 4 * self._described_at:
            self._described_at = recorder.calls
            self.process.refresh_modules()
            recorder.recording.info.update(self._described())
            recorder.recording.save_info(finished=False)

    def _follow(self, feed: Feed) -> bool:
        """Returns whether the process was seen to its end, or to that of the recording."""
        channel, control = self.channel, self._assignment.control
        position, nap, is_over, is_cut_short = FIRST_EVENT, _SHORTEST_NAP, False, False
        channel.resume(0)
        while True:
            before = position
            position, reply = feed.take(position, channel.end, is_over or is_cut_short)
            self.lines.flush()
            if self.is_done or is_over or is_cut_short:
                return not is_cut_short
            if reply is None:
                nap = (
                    min(2 * nap, _LONGEST_NAP)
                    if position - before < _BATCH_BYTES
                    else max(nap / 2, _SHORTEST_NAP)
                )
            else:
                channel.resume(reply)
                position = FIRST_EVENT
            # The socket also wakes us when the shim begins to wait.
            ready = select.select([channel.socket.fileno(), *filter(None, [control])], [], [], nap)[0]
            is_over = channel.socket.fileno() in ready and channel.is_closed()
            is_cut_short = control in ready and not is_over

    def _ending(self, was_followed: bool) -> list[Gap]:
        status = self.channel.exit_status
        if self.is_done:
            return []
        if status is not None:
            self.recorder.recording.info["exit_status"] = status
            return []
        if was_followed and self.channel.was_closed_by(self.process.pid):
            return [Gap("the program closed dbgext's socket, and ran on unrecorded", GapCode.UNFINISHED)]
        if (
            was_followed
            and self._is_pool_worker
            and str(self.process.pid) in self._session.noted("terminated")
        ):
            return []
        if was_followed:
            return [
                Gap("the program did not exit: it crashed, was killed or called exec", GapCode.UNFINISHED)
            ]
        return [Gap("the process was still running when the recording ended", GapCode.UNFINISHED)]

    def write(self) -> None:
        """Follows the process, and closes the run."""
        recorder, channel, gaps = self.recorder, self.channel, []
        feed: Feed = importlib.import_module(f"dbgext.runtimes.{self._runtime}.shim.feed").ShimFeed(self)
        try:
            gaps += self._ending(self._follow(feed))
        except ProgramGone:
            gaps += self._ending(True)
        except DbgextError as error:
            gaps.append(Gap(error.cause, GapCode.UNFINISHED))
        if self.has_finding and channel.exit_status is None and not channel.is_closed():
            self._assignment.end_program()
            send_signal(self.process.pid, signal.SIGKILL)
        channel.socket.close()
        self.lines.flush()
        feed.finish(self._session.noted("loaded", self.process.pid))
        if not recorder.recording.count:
            gaps.append(Gap(f"none of the {feed.calls} operators passed the filters", GapCode.EMPTY))
        if feed.open_calls and not self.is_done:
            gaps.append(Gap(f"{feed.open_calls} operators were still running at the end", GapCode.UNFINISHED))
        if channel.failures:
            gaps.append(Gap(f"the shim could not describe {channel.failures} operators", GapCode.MISSED))
        recorder.finish(gaps)
