"""Tracer: records every operator's tensors into a run."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from dbgext.errors import DbgextError
from dbgext.files import DiskFull
from dbgext.host.base import Breakpoint, Ending, Thread
from dbgext.native.monitor import Monitor, Watcher
from dbgext.native.process import Module, Process
from dbgext.probes.activity import Activity, Running, TrapCount
from dbgext.probes.environment import describe, rank_of, variables_of
from dbgext.probes.scan import Input, Scanner, hold_inputs
from dbgext.runs.record import Record
from dbgext.runs.recording import Limits, Recording, check_unused, unused_folder
from dbgext.runtimes.custom import CustomHook, CustomOperator
from dbgext.runtimes.operators import Call, Observer, Operand, matches
from dbgext.runtimes.tracker import Tracker
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.source import Tensor, ViewTensor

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


class Tracer(Observer, Watcher):
    def __init__(
        self, monitor: Monitor, activity: Activity, options: TraceOptions, say: Callable[[str], None]
    ) -> None:
        self._monitor = monitor
        self._activity = activity
        self._options = options
        self.scanner = Scanner(options.stop_on, self.remark)
        self._held: dict[int, tuple[Running, list[Input]]] = {}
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
        self.scanner, self._held = Scanner(options.stop_on, self.remark), {}
        self._activity.running, self._activity.loading = [], 0
        self._missed: Counter[str] = Counter()
        self._recorded_calls = self._thrown = self._forks = 0
        folder = Path(options.folder or "dbgext-run")
        if not rank and (options.folder is None or self._runs > 1):
            folder = unused_folder(str(folder), first=2 if options.folder else 1)
        info = {"rank": rank[0], "world_size": rank[1]} if rank else {}
        folder = folder / f"rank_{rank[0]}" if rank else folder
        self.recording = Recording(folder, options.limits, {**describe(process), **info}, options.overwrite)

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
        if self._forks:
            self.remark(
                f"the program forked {self._forks} times, and child processes are not traced", recording
            )
        recording.info.update(operators=self._recorded_calls, operators_that_threw=self._thrown)
        recording.info.update(runtimes=sorted(self.tracker.found), filters=self._filters())
        self._store_finding(recording)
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

    def _done(self) -> bool:
        self.stop()
        return self.stops_when_done

    def step_began(self, thread: Thread) -> bool:
        end = self._options.end_step
        is_over = (end is not None and self.tracker.step >= end) or self._ends_at_finding
        return is_over and self._done()

    @property
    def _ends_at_finding(self) -> bool:
        return self.stops_when_done and bool(self._options.stop_on) and self.scanner.finding is not None

    @property
    def _is_scanning(self) -> bool:
        return bool(self._options.stop_on) or self._activity.is_trapping

    def loading(self, has_begun: bool) -> None:
        self._activity.loading += 1 if has_begun else -1

    def _store_finding(self, recording: Recording) -> None:
        if self.scanner.finding is not None or "nan" in self._options.stop_on:
            recording.info["finding"] = self.scanner.finding and self.scanner.finding.to_json()

    def _announce(self) -> bool:
        """Unattended, the program runs a few operators further, which shows whether the value is erased."""
        if self.recording and self.scanner.finding:
            self._store_finding(self.recording)
            self.recording.save_info(finished=False)
            self._say("\n".join(self.scanner.finding.lines()))
        return bool(self._options.stop_on) and not self.stops_when_done

    def _stray_trap(self, tally: TrapCount) -> None:
        has_operators = bool(self._options.custom or self.tracker.found or tally.first.user_line)
        if self.scanner.stray_trap(tally, has_operators):
            self._announce()

    def operator_entered(self, thread: Thread, call: Call) -> bool:
        process, stop = self._monitor.process, False
        if self.recording is None or process is None or not self._in_steps(call.step):
            return False
        for found in call.model_inputs():
            record = self._record(call, "input", found, op="input")
            if (
                record
                and found.view
                and self.scanner.model_input(record, ViewTensor(found.view, process.memory))
            ):
                self._keep_values(record, ViewTensor(found.view, process.memory))
                stop = self._announce()
        if not self._is_wanted(call.op, call.origin.scope):
            return stop
        records_inputs = self._options.inputs or self._options.custom
        try:
            inputs = call.inputs() if records_inputs or self._is_scanning else []
        except DbgextError as error:
            inputs = [Operand(0, None, error=error.cause)]
        for found in inputs if records_inputs else []:
            self._record(call, "input", found)
        if self._is_scanning and self.is_on:
            self._held[call.number] = Running(call, inputs), hold_inputs(inputs, process.memory)
            self._activity.running.append(self._held[call.number][0])
            self._activity.on_entry(thread)
        return stop or (not self.is_on and self.stops_when_done)

    def operator_left(self, thread: Thread, call: Call, returned: bool) -> bool:
        process, stop = self._monitor.process, False
        if (
            self.recording
            and process
            and self._in_steps(call.step)
            and self._is_wanted(call.op, call.origin.scope)
        ):
            self._recorded_calls += 1
            self._thrown += not returned
            outputs = (
                [(self._record(call, "output", each), each.view) for each in call.outputs(thread)]
                if returned
                else []
            )
            if call.number in self._held and self.is_on:
                read = [
                    (r, ViewTensor(view, process.memory))
                    for r, view in outputs
                    if r and view and r.nan is not None
                ]
                stop = self._scan(thread, *self._held.pop(call.number), read)
            self._refresh_environment()
        if not self.is_on:
            return self.stops_when_done
        is_over = self._recorded_calls == self._options.max_ops or (
            self._ends_at_finding and self.scanner.is_settled
        )
        return self._done() or stop if self.progressed() or is_over else stop

    def _scan(
        self, thread: Thread, running: Running, inputs: list[Input], outputs: list[tuple[Record, ViewTensor]]
    ) -> bool:
        self._activity.running[:] = [each for each in self._activity.running if each is not running]
        is_finding = self.scanner.operator_left(running, inputs, outputs) is not None
        for tally in running.traps:
            self._activity.file(tally)
        self._activity.on_exit(thread, running)
        if not is_finding:
            return False
        for record, tensor in outputs:
            self._keep_values(record, tensor)
        if self._options.limits != Limits() or not (self._options.inputs or self._options.custom):
            for each in inputs:
                if (values := each.still_there()) is not None and not each.operand.uninitialized:
                    self._keep_values(self._describe(running.call, "input", each.operand), values)
        return self._announce()

    def _keep_values(self, record: Record, tensor: Tensor) -> None:
        """The tensors of a finding are saved whatever the limits, as further records."""
        if self.recording and record.file is None:
            with contextlib.suppress(DiskFull):
                self.recording.add_dump(replace(record), tensor)

    def _refresh_environment(self) -> None:
        """Libraries, threads and settings appear as the program warms up, and are gone at its exit."""
        count, process = self._recorded_calls, self._monitor.process
        if self.recording and process and count & (count - 1) == 0 and count.bit_length() % 2:
            self.recording.info.update(describe(process))
            self.recording.save_info(finished=False)

    @staticmethod
    def _describe(call: Call, role: str, found: Operand, op: str | None = None) -> Record:
        origin = call.origin
        name = call.name or (f"{origin.scope}/{call.op}" if origin.scope else call.op)
        name += f":in{found.slot}" if role == "input" else f":{found.slot}" if found.slot else ""
        record = Record(0, found.name or op or name, op or call.op, role, found.slot, call.step)
        record.source, record.phase, record.thread, record.depth = (
            origin.source,
            origin.phase,
            call.thread,
            call.depth,
        )
        if op is None:
            record.call, record.scope, record.implementation = call.number, origin.scope, call.implementation
        record.extra = {"caller": origin.caller} if origin.caller else {}
        return record

    def _record(self, call: Call, role: str, found: Operand, op: str | None = None) -> Record | None:
        recording, process = self.recording, self._monitor.process
        if recording is None or process is None:
            return None
        record = self._describe(call, role, found, op)
        try:
            self._write(recording, process, record, found)
        except DiskFull:
            recording.add_gap("the disk filled up, so the recording ended early")
            self.stop()
        return record

    @staticmethod
    def _write(recording: Recording, process: Process, record: Record, found: Operand) -> None:
        view, record.error = found.view, found.error
        record.uninitialized = found.uninitialized or None
        if view is not None:
            record.shape, record.dtype, record.layout = (
                view.shape,
                view.value_dtype.name,
                describe_layout(view),
            )
            try:
                if not found.uninitialized:
                    recording.add_tensor(record, ViewTensor(view, process.memory))
                    return
            except DiskFull:
                raise
            except DbgextError as error:
                record.error = error.cause
        recording.add_without_values(record)
