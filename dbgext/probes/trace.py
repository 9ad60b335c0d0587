"""Tracer: records every operator's tensors into a run."""

from __future__ import annotations

import functools
import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from dbgext.errors import DbgextError
from dbgext.files import DiskFull
from dbgext.host.base import Breakpoint, Ending, Thread
from dbgext.native.monitor import Monitor, Watcher
from dbgext.native.process import Module, Process
from dbgext.probes.activity import Activity, TrapCount
from dbgext.probes.environment import describe, rank_of, variables_of
from dbgext.probes.hunt import Hunt
from dbgext.probes.records import record_for, write_record
from dbgext.runs.record import Record
from dbgext.runs.recording import Limits, Recording, check_unused, unused_folder
from dbgext.runtimes.custom import CustomHook, CustomOperator
from dbgext.runtimes.operators import Call, Observer, Operand, matches
from dbgext.runtimes.tracker import Tracker
from dbgext.tensor.source import ViewTensor

if TYPE_CHECKING:
    from dbgext.probes.replace import Replacer

_MAX_REASONS = 50


@dataclass
class TraceOptions:
    runtime: str | None = None
    custom: CustomOperator | None = None
    folder: str | None = None
    overwrite: bool = False
    inputs: bool = False
    ops: list[str] = field(default_factory=list)
    first_step: int = 0
    end_step: int | None = None  # the first step that is not recorded
    depth: int | None = None
    step_at: str | None = None
    max_ops: int | None = None
    limits: Limits = field(default_factory=Limits)
    stop_on: tuple[str, ...] = ()
    replace_from: str | None = None


class Tracer(Observer, Watcher):
    def __init__(
        self, monitor: Monitor, activity: Activity, options: TraceOptions, say: Callable[[str], None]
    ) -> None:
        self._monitor = monitor
        self._activity = activity
        self._options = options
        self._hunt: Hunt | None = None
        self._replacer: Replacer | None = None
        self._say = say
        self._is_wanted = functools.lru_cache(maxsize=4096)(self._matches_filter)
        # Recursion is the whole point of some hand-picked functions, so --at has no limit of its own.
        self.max_depth = options.depth if options.depth is not None else 1000 if options.custom else 0
        self.tracker = Tracker(monitor, self, "none" if options.custom else options.runtime)
        self.tracker.steps_given = options.step_at is not None
        self.recording: Recording | None = None
        self.is_on = False
        self.refusal: DbgextError | None = None
        self.progressed: Callable[[], bool] = lambda: False  # True ends the recording
        self.stops_when_done = False
        self._runs = 0
        self._own_breakpoints: list[Breakpoint] = []
        self._fork_hook: Breakpoint | None = None

    def start(self) -> None:
        options, host = self._options, self._monitor.host
        if host.pid is not None and not host.is_live:
            raise DbgextError("a core file cannot run", "start the program with `run`")
        if importlib.util.find_spec("numpy") is None:
            raise ModuleNotFoundError(name="numpy")
        if (
            options.replace_from
            and Path(options.folder or "").resolve() == Path(options.replace_from).resolve()
        ):
            raise DbgextError("-o and --replace-from name the same run", "choose another folder")
        if options.folder and not options.overwrite:
            check_unused(Path(options.folder))
        self.is_on = self._activity.is_traced = True
        self._activity.on_stray_trap = self._stray_trap
        try:
            if options.step_at:
                begin = functools.partial(self.tracker.begin_step, by_user=True)
                self._own_breakpoints.append(
                    host.add_breakpoint(options.step_at, self.tracker.guarded(begin))
                )
            if options.custom:
                self._own_breakpoints.append(CustomHook(self.tracker, options.custom).breakpoint)
            self._monitor.subscribe(self)
            self.tracker.start()
            if self.refusal:
                raise self.refusal
        except BaseException:
            self._unhook()
            self._finish(quietly=True)
            raise
        self.tracker.joined_late = bool(self.tracker.found)

    def stop(self) -> None:
        self._unhook()
        self._finish()

    def _unhook(self) -> None:
        self.is_on = self._activity.is_traced = False
        self._activity.on_stray_trap, self._activity.running = lambda tally: None, []
        while self._own_breakpoints:
            self._own_breakpoints.pop().delete()
        self._monitor.remove(*filter(None, [self._fork_hook]))
        self.tracker.close()
        self._monitor.unsubscribe(self)

    def program_started(self, process: Process) -> None:
        if self.recording is not None:  # an exec; the run goes on
            return
        options, rank = self._options, rank_of(variables_of(process))
        self._runs += 1
        if options.replace_from is not None:
            from dbgext.probes.replace import Replacer  # needs NumPy, which a plain start does not wait for

            self._replacer = Replacer(options.replace_from, rank[0] if rank else None)
        self._missed: Counter[str] = Counter()
        self._recorded_calls = self._thrown = self._forks = 0
        folder = Path(options.folder or "dbgext-run")
        if not rank and (options.folder is None or self._runs > 1):
            folder = unused_folder(str(folder), first=2 if options.folder else 1)
        info = {"rank": rank[0], "world_size": rank[1]} if rank else {}
        folder = folder / f"rank_{rank[0]}" if rank else folder
        self.recording = Recording(folder, options.limits, {**describe(process), **info}, options.overwrite)
        self._hunt = Hunt(self.recording, self._activity, options.stop_on, self._say)

    def module_loaded(self, process: Process, module: Module) -> None:
        if module.name.startswith(("libc.so", "libc-")) and (address := module.find("fork")):
            self._fork_hook = self._monitor.break_at(address, self._forking)

    def _forking(self, thread: Thread) -> bool:
        self._forks += bool(self.tracker.found or self._options.custom)
        return False

    def program_ended(self, ending: Ending) -> None:
        if self.recording and ending.kind == "lost":
            self.recording.add_gap("the program did not exit: it crashed, was killed or was detached")
        if self.recording and ending.kind == "exit":
            self.recording.info["exit_status"] = ending.status
        if ending.kind != "exec":
            self._finish()

    def _nothing_recorded(self) -> str:
        options, tracker = self._options, self.tracker
        if tracker.calls:
            return f"none of the {tracker.calls} operators passed the filters"
        if options.custom:
            return f"the hook at {options.custom.location} never fired"
        if tracker.found:
            return f"the hooks for {' and '.join(sorted(tracker.found))} never fired"
        return (
            f"the program never loaded {options.runtime or 'a known runtime'}; "
            "a wrapper script must `exec` its child, and any other executor needs --at"
        )

    def _finish(self, quietly: bool = False) -> None:
        recording, self.recording = self.recording, None
        if recording is None:
            return
        gaps = [
            f"{reason} ({count} times)" if count > 1 else reason for reason, count in self._missed.items()
        ]
        gaps += [] if recording.count else [self._nothing_recorded()]
        if self.tracker.open_calls:
            gaps.append(f"{self.tracker.open_calls} operators were still running at the end")
        if self._replacer:
            self.remark(self._replacer.summary(), recording)
        if self._forks:
            self.remark(
                f"the program forked {self._forks} times, and child processes are not traced", recording
            )
        recording.info.update(operators=self._recorded_calls, operators_that_threw=self._thrown)
        recording.info.update(runtimes=sorted(self.tracker.found), filters=self._filters())
        if self._hunt is not None:
            self._hunt.store_finding()
        recording.finish(gaps)
        if not quietly:
            self._say(self.status(recording))

    def _filters(self) -> dict[str, object]:
        chosen = {name: getattr(self._options, name) for name in ("ops", "first_step", "end_step", "max_ops")}
        return {name: value for name, value in chosen.items() if value}

    def status(self, recording: Recording) -> str:
        text = f"{recording.count} tensors from {self._recorded_calls} operators in {recording.path}"
        gaps = recording.gaps + ([] if recording is not self.recording else list(self._missed))
        first = (
            [f"the first that could not be read was {recording.first_error}"] if recording.first_error else []
        )
        return "\n".join([text, *(f"warning: the run is incomplete: {gap}" for gap in gaps), *first])

    def missed(self, reason: str) -> None:
        if self.recording and self._in_steps(self.tracker.step):
            self._missed[reason if len(self._missed) < _MAX_REASONS else "other operators were missed"] += 1

    def remark(self, text: str, recording: Recording | None = None) -> None:
        if recording := recording or self.recording:
            recording.info.setdefault("notes", []).append(text)
        self._say(f"note: {text}")

    def refused(self, error: DbgextError) -> None:
        self.refusal = error
        self._say(str(error))
        if self.recording:
            self.recording.add_gap(error.cause)

    def _in_steps(self, step: int) -> bool:
        end = self._options.end_step
        return self._options.first_step <= step and (end is None or step < end)

    def _matches_filter(self, op: str, scope: str | None) -> bool:
        return not self._options.ops or any(matches(pattern, op, scope) for pattern in self._options.ops)

    def _is_recorded(self, call: Call) -> bool:
        is_bookkeeping = call.origin.phase == "setup" and call.is_view  # a loader makes ten for each weight
        return not is_bookkeeping and self._is_wanted(call.op, call.origin.scope)

    def step_began(self, thread: Thread) -> bool:
        end = self._options.end_step
        is_over = (end is not None and self.tracker.step >= end) or self._ends_at_finding
        if is_over:
            self.stop()
        return self._should_stop(False)

    @property
    def has_finding(self) -> bool:
        return self._hunt is not None and self._hunt.scanner.finding is not None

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

    def _stray_trap(self, tally: TrapCount) -> None:
        if self._hunt is not None and self.recording is not None:
            self._hunt.stray_trap(
                tally, bool(self._options.custom or self.tracker.found or tally.first.user_line)
            )

    def operator_entered(self, thread: Thread, call: Call) -> bool:
        process, hunt = self._monitor.process, self._hunt
        if self.recording is None or process is None or hunt is None or not self._in_steps(call.step):
            return False
        model_inputs = self._record(call, "input", call.model_inputs(), is_model_input=True)
        found_now = any(hunt.model_input(record, tensor) for record, tensor in model_inputs)
        records_inputs = self._options.inputs or self._options.custom
        if (records_inputs or hunt.is_on) and self._is_recorded(call):
            try:
                inputs = call.inputs()
            except DbgextError as error:
                inputs = [Operand(0, None, error=error.cause)]
            recorded = self._record(call, "input", inputs if records_inputs else [])
            if hunt.is_on and self.is_on:
                saved = {record.slot for record, _ in recorded if record.file}
                hunt.operator_entered(thread, call, inputs, saved, process.memory)
        return self._should_stop(found_now)

    def operator_left(self, thread: Thread, call: Call, returned: bool) -> bool:
        hunt, found_now = self._hunt, False
        if self.recording is None or hunt is None:
            return False
        if self._in_steps(call.step) and self._is_recorded(call):
            self._recorded_calls += 1
            self._thrown += not returned
            outputs = self._record(call, "output", call.outputs(thread) if returned else [])
            found_now = self.is_on and hunt.operator_left(thread, call, outputs)
            if self._replacer and self._monitor.process:
                self._replacer.apply(self._monitor.process)
            self._refresh_environment()
        is_settled = self._ends_at_finding and hunt.scanner.is_settled
        if self.is_on and (self.progressed() or is_settled or self._recorded_calls == self._options.max_ops):
            self.stop()
        return self._should_stop(found_now)

    def _refresh_environment(self) -> None:
        """Libraries, threads and settings appear as the program warms up, and are gone at its exit."""
        count, process = self._recorded_calls, self._monitor.process
        if self.recording and process and count & (count - 1) == 0 and count.bit_length() % 2:
            self.recording.info.update(describe(process))
            self.recording.save_info(finished=False)

    def _record(
        self, call: Call, role: str, operands: list[Operand], is_model_input: bool = False
    ) -> list[tuple[Record, ViewTensor]]:
        """Gives those that had values."""
        recording, process, read = self.recording, self._monitor.process, []
        if recording is None or process is None:
            return []
        try:
            for found in operands:
                record = record_for(call, role, found, is_model_input)
                if self._replacer:
                    self._replacer.plan(record, found.view, call.is_view)
                if tensor := write_record(recording, process.memory, record, found):
                    read.append((record, tensor))
        except DiskFull:
            recording.add_gap("the disk filled up, so the recording ended early")
            self.stop()
        return read
