"""Recorder: turns one process's operator calls into a run, whoever saw those calls."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dbgext.record.activity import Activity
from dbgext.record.calls import Call, Operand, matches
from dbgext.record.dataflow import DataFlow
from dbgext.record.hunt import Hunt
from dbgext.record.options import RecordOptions
from dbgext.record.program import Program
from dbgext.record.recording import Recording
from dbgext.record.records import record_for, write_record
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.files import DiskFull
from dbgext.tensor.source import ViewTensor

if TYPE_CHECKING:
    from dbgext.record.replace import Replacer

_MAX_REASONS = 50


class Recorder:
    """`entered` and `left` return True when they have made the NaN scan's finding."""

    def __init__(
        self,
        folder: Path,
        options: RecordOptions,
        info: dict[str, Any],
        activity: Activity,
        say: Callable[[str], None],
    ) -> None:
        """`info` is the start of run.json."""
        self._options = options
        self._say = say
        self._is_wanted = functools.lru_cache(maxsize=4096)(self._matches_filter)
        self._missed: Counter[str] = Counter()
        self._flow = DataFlow()
        self._inputs: dict[int, list[Input]] = {}  # of each call under way
        self._written: list[Record] = []  # by the latest `_record`
        self._thrown = 0
        self._is_out_of_space = False
        self._replacer: Replacer | None = None
        if options.replace_from is not None:
            from dbgext.record.replace import Replacer  # needs NumPy, which a plain start does not wait for

            self._replacer = Replacer(options.replace_from, info.get("rank"))
        self.calls = 0  # those that were recorded
        self.recording = Recording(folder, options.limits, info, options.overwrite)
        self.hunt = Hunt(self.recording, activity, options.stop_on, say)

    @property
    def is_full(self) -> bool:
        """Whether a limit has ended the recording."""
        return self._is_out_of_space or self.calls == self._options.max_ops

    def missed(self, reason: str) -> None:
        self._missed[reason if len(self._missed) < _MAX_REASONS else "other operators were missed"] += 1

    def remark(self, text: str) -> None:
        self.recording.info.setdefault("notes", []).append(text)
        self._say(f"note: {text}")

    def finish(self, gaps: list[Gap]) -> None:
        """Close the run. `gaps` are those that only the caller knows of."""
        missed, self._missed = self._missed, Counter()
        texts = [f"{reason} ({count} times)" if count > 1 else reason for reason, count in missed.items()]
        if self._replacer:
            self.remark(self._replacer.summary())
        self.recording.info.update(
            operators=self.calls, operators_that_threw=self._thrown, filters=self._options.filters()
        )
        self.hunt.store_finding()
        self.recording.finish([*(Gap(text, GapCode.MISSED) for text in texts), *gaps])

    def status(self) -> str:
        recording = self.recording
        lines = [f"{recording.count} tensors from {self.calls} operators in {recording.path}"]
        lines += [f"warning: the run is incomplete: {gap}" for gap in (*recording.gaps, *self._missed)]
        if recording.first_error:
            lines.append(f"the first that could not be read was {recording.first_error}")
        return "\n".join(lines)

    def _matches_filter(self, op: str, scope: str | None) -> bool:
        return not self._options.ops or any(matches(pattern, op, scope) for pattern in self._options.ops)

    def _is_recorded(self, call: Call) -> bool:
        is_bookkeeping = call.origin.phase == "setup" and call.is_view  # a loader makes ten for each weight
        return not is_bookkeeping and self._is_wanted(call.op, call.origin.scope)

    def entered(self, program: Program, call: Call) -> bool:
        if not self._options.has_step(call.step):
            return False
        model_inputs = self._record(program, call, "input", call.model_inputs(), is_model_input=True)
        found_now = any(self.hunt.model_input(record, tensor) for record, tensor in model_inputs)
        if self._is_recorded(call):
            try:
                inputs = call.inputs()
            except DbgextError as error:
                inputs = [Operand(0, None, error=error.cause)]
            recorded = self._record(program, call, "input", inputs if self._options.inputs else [])
            self._inputs[call.number] = [self._flow.input_for(each, program.memory) for each in inputs]
            for given, record in zip(self._inputs[call.number], self._written):
                given.record = record.seq
            if self.hunt.is_on and not self._is_out_of_space:
                saved = {record.slot for record, _ in recorded if record.file}
                self.hunt.operator_entered(call, inputs, saved, program.memory)
        return found_now

    def left(self, program: Program, call: Call, returned: bool) -> bool:
        if not (self._options.has_step(call.step) and self._is_recorded(call)):
            return False
        self.calls += 1
        self._thrown += not returned
        outputs = self._record(program, call, "output", call.outputs() if returned else [])
        self._add_operator(call, tuple(record.seq for record in self._written))
        found_now = not self._is_out_of_space and self.hunt.operator_left(call, outputs)
        if self._replacer:
            self._replacer.apply(program)
        return found_now

    def _add_operator(self, call: Call, outputs: tuple[int, ...]) -> None:
        inputs = self._inputs.pop(call.number, [])
        operator = Operator(
            call.number, call.op, call.step, call.kind, call.arguments, inputs, outputs, call.displays or None
        )
        try:
            self.recording.add_operator(operator)
        except DiskFull:
            self._ran_out_of_space()

    def _ran_out_of_space(self) -> None:
        self.recording.add_gap(Gap("the disk filled up, so the recording ended early", GapCode.NO_SPACE))
        self._is_out_of_space = True

    def _record(
        self, program: Program, call: Call, role: str, operands: list[Operand], is_model_input: bool = False
    ) -> list[tuple[Record, ViewTensor]]:
        """Gives those that had values."""
        read, self._written = [], []
        try:
            for found in [] if self._is_out_of_space else operands:
                record = record_for(call, role, found, is_model_input)
                if self._replacer:
                    self._replacer.plan(record, found.view, call.is_view)
                if tensor := write_record(self.recording, program.memory, record, found):
                    read.append((record, tensor))
                self._written.append(record)
                if (is_model_input or role == "output") and (tensor or found.identity is not None):
                    self._flow.wrote(found, record.seq, program.memory)
                if found.is_step_output and role == "output":
                    self.recording.add_step_outputs(call.step, [record.seq])
        except DiskFull:
            self._ran_out_of_space()
        return read
