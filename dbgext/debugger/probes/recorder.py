"""DebuggerRecorder: feeds a Recorder from breakpoints, and starts and ends it with the program."""

from __future__ import annotations

import functools
import importlib.util
import re
import signal
import time
from collections.abc import Callable
from pathlib import Path

from dbgext.capture.activity import Activity
from dbgext.capture.calls import Call, Operand
from dbgext.capture.environment import describe, variables_of
from dbgext.capture.folders import check_unused, first_folder, is_pool_worker, rank_of
from dbgext.capture.options import RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.capture.sink import OperatorSink
from dbgext.capture.traps import Trap, TrapCount
from dbgext.capture.unknown_programs import why_nothing_ran
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle, LifecycleSubscriber
from dbgext.debugger.control.locations import LocationBreakpoint
from dbgext.debugger.hooks.custom import CustomHooks
from dbgext.debugger.hooks.described import CustomOperator
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Breakpoint, Ending, Thread
from dbgext.native.process import Module
from dbgext.native.threads import ThreadState
from dbgext.runs.gaps import Gap, GapCode
from dbgext.support.errors import DbgextError

_LAST_CALL_SECONDS = 5  # for other threads' calls, once the last step is over


class DebuggerRecorder(OperatorSink, LifecycleSubscriber):
    def __init__(
        self,
        lifecycle: Lifecycle,
        activity: Activity,
        options: RecordOptions,
        say: Callable[[str], None],
        runtime: str | None = None,
        custom: list[CustomOperator] | None = None,
        step_at: str | None = None,
    ) -> None:
        self._lifecycle = lifecycle
        self._activity = activity
        self._options = options
        self._say = say
        self._runtime, self._step_at = runtime, step_at
        # Recursion is the whole point of some hand-picked functions, so --at has no limit of its own.
        self.max_depth = options.depth if options.depth is not None else 1000 if custom else 0
        self.reads_weights = True
        self.feed = OperatorFeed(lifecycle, self, "none" if custom else runtime)
        self._custom = CustomHooks(self.feed, custom) if custom else None
        self.feed.steps_given = step_at is not None
        self.recorder: Recorder | None = None  # while a process is being recorded
        self.has_finding = False
        self.is_on = False
        self.refusal: DbgextError | None = None
        self.progressed: Callable[[], bool] = lambda: False  # True ends the recording
        self.stops_when_done = False
        self.report = say  # takes the summary at the end
        self.is_child = False  # it was born during a recording, which has chosen its folder
        self.children_are_followed = False
        self._runs = self._forks = 0
        self._under_way: dict[int, int] = {}  # the thread of each open call that is being recorded
        self._deadline: float | None = None
        self._is_pool_worker = False
        self._own_breakpoints: list[Breakpoint] = []
        self._program, self._libraries = "", list[str]()
        self._fork_hook: Breakpoint | None = None

    def start(self) -> None:
        options, host = self._options, self._lifecycle.host
        if host.pid is not None and not host.is_live:
            raise DbgextError("a core file cannot run", "start the program with `run`")
        if importlib.util.find_spec("numpy") is None:
            raise ModuleNotFoundError(name="numpy")
        if options.folder and not options.overwrite:
            check_unused(Path(options.folder))
        self.is_on = self._activity.is_traced = True
        self._activity.on_stray_trap = self._stray_trap
        self._activity.traps_are_findings = lambda trap: not (self.has_finding or self._has_operators(trap))
        try:
            if self._step_at:
                begin = functools.partial(self.feed.begin_step, by_user=True)
                self._own_breakpoints.append(
                    LocationBreakpoint(self._lifecycle, self._step_at, self.feed.guarded(begin))
                )
            self._lifecycle.subscribe(self)
            if self._custom:
                self._custom.start()
            self.feed.start()
            if self.refusal:
                raise self.refusal
        except BaseException:
            self._unhook()
            self._finish(quietly=True)
            raise
        self.feed.joined_late = bool(self.feed.found) and not self.is_child

    def stop(self) -> None:
        self._unhook()
        self._finish()

    def cut_short(self, reason: str) -> None:
        """Note that the recording is about to end before the user wanted it to."""
        if self.recorder and (not self.is_child or self.feed.calls or self.feed.hooks):
            self.recorder.recording.add_gap(Gap(f"the recording was cut short: {reason}", GapCode.UNFINISHED))

    def _unhook(self) -> None:
        self.is_on = self._activity.is_traced = False
        self._activity.on_stray_trap, self._activity.running = lambda tally: None, []
        while self._own_breakpoints:
            self._own_breakpoints.pop().delete()
        if self._custom:
            self._custom.close()
        self._lifecycle.remove(*filter(None, [self._fork_hook]))
        self.feed.close()
        self._lifecycle.unsubscribe(self)

    def program_started(self, process: Debuggee) -> None:
        if self.recorder is not None:  # an exec; the run goes on
            return
        options, rank = self._options, rank_of(variables_of(process))
        self._runs += 1
        self._forks, self.has_finding = 0, False
        self._under_way, self._deadline = {}, None
        if self.is_child:
            folder, self._is_pool_worker = Path(str(options.folder)), is_pool_worker(process.pid)
        else:
            folder = first_folder(options.folder, rank, options.overwrite, is_rerun=self._runs > 1)
        info = {**describe(process), **(rank._asdict() if rank else {})}
        self.recorder = Recorder(folder, options, info, self._activity, self._say)
        self.recorder.take_number = self.feed.take_number

    def module_loaded(self, process: Debuggee, module: Module) -> None:
        self._libraries.append(module.path)
        if not re.search(r"\.so\b", module.name):
            self._program = module.path
        is_libc = module.name.startswith(("libc.so", "libc-"))
        if is_libc and not self.children_are_followed and (address := module.find("fork")):
            self._fork_hook = self._lifecycle.break_at(address, self._forking)

    def _forking(self, thread: Thread) -> bool:
        self._forks += bool(self.feed.found or self._custom)
        return False

    def program_ended(self, ending: Ending) -> None:
        is_routine = self.is_child and not self.feed.calls
        is_routine |= self._is_pool_worker and ending.status == -signal.SIGTERM
        if self.recorder and ending.kind == "lost" and not is_routine:
            text = "the program did not exit: it crashed, was killed or was detached"
            self.recorder.recording.add_gap(Gap(text, GapCode.UNFINISHED))
        if self.recorder and ending.kind == "exit":
            self.recorder.recording.info["exit_status"] = ending.status
        if ending.kind != "exec":
            self._finish()

    def _nothing_recorded(self) -> str:
        if self.feed.calls:
            return f"none of the {self.feed.calls} operators passed the filters"
        if self._custom:
            return "no call could be followed"
        if self.feed.found:
            return f"the hooks for {' and '.join(sorted(self.feed.found))} never fired"
        return why_nothing_ran(self._runtime, self._program, self._libraries, self.children_are_followed)

    def _finish(self, quietly: bool = False) -> None:
        recorder, self.recorder = self.recorder, None
        if recorder is None:
            return
        code = GapCode.MISSED if recorder.recording.count else GapCode.EMPTY
        # A limit may end the recording before a function's turn has come.
        silent = (
            self._custom.never_reached(including_found=self.is_on or not self.feed.calls)
            if self._custom
            else []
        )
        gaps = [Gap(f"the hook at {location} never fired", code) for location in silent]
        doubts, proposed = self._custom.summary() if self._custom else ([], [])
        gaps += [Gap(doubt, GapCode.MISSED) for doubt in doubts]
        if not (gaps or recorder.recording.count):
            gaps.append(Gap(self._nothing_recorded(), GapCode.EMPTY))
        if running := self.feed.open_calls if self.is_on else len(self._under_way):
            text = f"{running} operators were still running at the end"
            gaps.append(Gap(text, GapCode.UNFINISHED))
        if self._forks:
            recorder.remark(f"the program forked {self._forks} times, and child processes are not traced")
        recorder.recording.info["runtimes"] = sorted(self.feed.found)
        if proposed:
            recorder.recording.info["proposed"] = proposed
            self._say("\n".join(["# the tensors that the calls used, as lines for --at-file:", *proposed]))
        recorder.finish(gaps)
        if not quietly:
            self.report(recorder.status())

    def missed(self, reason: str) -> None:
        if self.recorder and self._options.has_step(self.feed.step):
            self.recorder.missed(reason)

    def remark(self, text: str) -> None:
        if self.recorder:
            self.recorder.remark(text)
        else:
            self._say(f"note: {text}")

    def refused(self, error: DbgextError) -> None:
        self.refusal = error
        self._say(str(error))
        if self.recorder:
            self.recorder.recording.add_gap(Gap(error.cause, GapCode.REFUSED))

    def step_began(self, thread: ThreadState) -> bool:
        end = self._options.end_step
        if end is not None and self.feed.step >= end and self._deadline is None:
            has_others = bool(self._under_way) and thread.id not in self._under_way.values()
            self._deadline = time.monotonic() + _LAST_CALL_SECONDS * has_others
        if self._is_past_its_steps or self._ends_at_finding:
            self.stop()
        return self._should_stop(False)

    @property
    def _is_past_its_steps(self) -> bool:
        return self._deadline is not None and (not self._under_way or time.monotonic() >= self._deadline)

    @property
    def backward_calls(self) -> int:
        return self.recorder.updates.backward_calls if self.recorder else 0

    def wants_step(self, step: int) -> bool:
        return self.is_on and self._options.has_step(step)

    def results_seen(self, thread: ThreadState, step: int, results: list[Operand]) -> None:
        if self.recorder and self._lifecycle.process:
            self.recorder.results_seen(self._lifecycle.process, thread.id, step, results)

    @property
    def _ends_at_finding(self) -> bool:
        """Unattended, the program runs a few operators further, which shows whether the value is erased."""
        return self.stops_when_done and bool(self._options.stop_on) and self.has_finding

    def _should_stop(self, found_now: bool) -> bool:
        if not self.is_on:
            return self.stops_when_done
        return found_now and bool(self._options.stop_on) and not self.stops_when_done

    def loading(self, has_begun: bool) -> None:
        self._activity.loading += 1 if has_begun else -1

    def _has_operators(self, trap: Trap) -> bool:
        return bool(self._custom or self.feed.found or trap.user_line)

    def _stray_trap(self, tally: TrapCount) -> None:
        if self.recorder is not None:
            self.has_finding |= self.recorder.hunt.stray_trap(tally, self._has_operators(tally.first))

    def operator_entered(self, thread: ThreadState, call: Call) -> bool:
        recorder, process = self.recorder, self._lifecycle.process
        if recorder is None or process is None:
            return False
        most = self._options.max_ops
        if (
            most
            and recorder.calls + len(self._under_way) >= most
            and thread.id not in self._under_way.values()
        ):
            return False  # the calls that other threads are in will fill the run
        found_now = recorder.entered(process, call)
        if recorder.is_under_way(call):
            self._under_way[call.number] = thread.id
        self.has_finding |= found_now
        if self._activity.running_call(call):
            self._activity.on_entry(thread)
        if recorder.is_full:
            self.stop()
        return self._should_stop(found_now)

    def operator_left(self, thread: ThreadState, call: Call, returned: bool) -> bool:
        recorder, process = self.recorder, self._lifecycle.process
        if recorder is None or process is None:
            return False
        running, calls_before = self._activity.running_call(call), recorder.calls
        found_now = recorder.left(process, call, returned)
        self._under_way.pop(call.number, None)
        self.has_finding |= found_now
        if running:
            self._activity.on_exit(thread, running)
        if recorder.calls > calls_before:
            self._refresh_environment(recorder, process)
        is_settled = self._ends_at_finding and recorder.hunt.scanner.is_settled
        if self.is_on and (self.progressed() or is_settled or recorder.is_full or self._is_past_its_steps):
            self.stop()
        return self._should_stop(found_now)

    def _refresh_environment(self, recorder: Recorder, process: Debuggee) -> None:
        """Libraries, threads and settings appear as the program warms up, and are gone at its exit."""
        count = recorder.calls
        if count & (count - 1) == 0 and count.bit_length() % 2:
            recorder.recording.info.update(describe(process))
            if self.is_child and (rank := rank_of(variables_of(process))):  # a spawned worker sets its own
                recorder.recording.info.update(rank._asdict())
            recorder.recording.save_info(finished=False)
