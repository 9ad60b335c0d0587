"""Recorder: turns one process's operator calls into a run, whoever saw those calls."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dbgext.capture.activity import Activity
from dbgext.capture.calls import Call, Operand, Origin, matches
from dbgext.capture.dataflow import DataFlow
from dbgext.capture.folders import DATA_WORKER, is_childs
from dbgext.capture.hunt import Hunt
from dbgext.capture.options import RecordOptions
from dbgext.capture.program import Program
from dbgext.capture.recording import Recording
from dbgext.capture.records import RecordedCall, ResultCopy, record_for, write_record
from dbgext.capture.stored_values import WeightCopies
from dbgext.capture.updates import Updates
from dbgext.operators.readers import normalize
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import GRADIENT, RESULT_COPY, VALUE, WRITE, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.files import DiskFull
from dbgext.support.wording import size_text
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor

if TYPE_CHECKING:
    from dbgext.capture.replace import Replacer

_MAX_REASONS = 50


class _Written(NamedTuple):
    found: Operand
    record: Record
    tensor: ViewTensor | None  # if it had values and they could be read


class _Entered(NamedTuple):
    model_inputs: list[tuple[Operand, Record]]
    inputs: list[Operand]
    edges: list[Input]


def _unread(found: Operand) -> Input:
    given = Input(found.slot, parameter=found.parameter, is_unread=True, name=found.weight_name)
    given.is_weight = found.is_weight or None
    if found.view:
        given.shape, given.dtype = found.view.shape, found.view.value_dtype.name
    return given


def _with_values(written: list[_Written]) -> list[tuple[Record, ViewTensor]]:
    return [(record, tensor) for _, record, tensor in written if tensor is not None]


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
        self.is_wanted = functools.lru_cache(maxsize=4096)(self._matches_filter)
        self._missed: Counter[str] = Counter()
        self._open: dict[int, _Entered] = {}  # the calls under way that are being recorded, by number
        self._thrown = 0
        self._is_out_of_space = False
        self._replacer: Replacer | None = None
        if options.replace_from is not None:
            from dbgext.capture.replace import Replacer  # needs NumPy, which a plain start does not wait for

            self._replacer = Replacer(options.replace_from, info.get("rank"))
        self.latest: RecordedCall | None = None  # the call that left last, if it was recorded
        # Whoever numbers the calls replaces this, so that a copy gets a number that no call has.
        self.take_number: Callable[[], int] = itertools.count().__next__
        self.calls = 0  # those that were recorded
        if options.limits.is_a_watch:
            info = {**info, "is_a_watch": True}
        self.recording = Recording(folder, options.limits, info, options.overwrite, options.inputs, say)
        self.flow = DataFlow(options, self.recording)
        self._weight_copies = WeightCopies()
        self.recording.remembered["history"] = self.flow.history.kept_files
        self.recording.remembered["calls"] = lambda: [
            each.file for call in self._open.values() for each in call.edges if each.file
        ]
        self.updates = Updates(self.recording, self.flow, options.limits.is_a_watch)
        self.hunt = Hunt(self.recording, activity, options, say)

    @property
    def is_full(self) -> bool:
        """Whether a limit has ended the recording."""
        return (
            self._is_out_of_space or self.calls == self._options.max_ops or DATA_WORKER in self.recording.info
        )

    @property
    def selection(self) -> Hashable:
        """It changes whenever the same call may get another choice of stored values."""
        return self._weight_copies.state, self.updates.shapes_updated

    def missed(self, reason: str) -> None:
        self._missed[reason if len(self._missed) < _MAX_REASONS else "other operators were missed"] += 1

    def remark(self, text: str) -> None:
        self.recording.remark(text)

    def finish(self, gaps: list[Gap]) -> None:
        """Close the run. `gaps` are those that only the caller knows of."""
        missed, self._missed = self._missed, Counter()
        texts = [f"{reason} ({count} times)" if count > 1 else reason for reason, count in missed.items()]
        if self._replacer:
            self.remark(self._replacer.summary())
        self.recording.info.update(
            operators=self.calls, operators_that_threw=self._thrown, filters=self._options.filters()
        )
        with self._minding_the_disk():
            self.updates.close()
        self.hunt.finish()
        self.recording.finish([*(Gap(text, GapCode.MISSED) for text in texts), *gaps])

    def status(self) -> str:
        recording = self.recording
        size = size_text(recording.size)
        lines = [f"{recording.count} tensors from {self.calls} operators in {recording.path} ({size})"]
        lines += [f"warning: the run is incomplete: {gap}" for gap in (*recording.gaps, *self._missed)]
        if recording.first_error:
            lines.append(f"the first that could not be read was {recording.first_error}")
        return "\n".join(lines)

    def _matches_filter(self, op: str, scope: str | None) -> bool:
        return not self._options.ops or any(matches(pattern, op, scope) for pattern in self._options.ops)

    def _is_recorded(self, call: Call) -> bool:
        is_bookkeeping = call.origin.phase == "setup" and call.is_view  # a loader makes ten for each weight
        return not is_bookkeeping and self.is_wanted(call.op, call.origin.scope)

    def is_under_way(self, call: Call) -> bool:
        """Return whether a call is being recorded and has yet to leave."""
        return call.number in self._open

    def add_model_inputs(self, program: Program, call: Call) -> tuple[list[_Written], bool]:
        """Record a call's `model_inputs`. Return them, and whether they made the NaN scan's finding."""
        memory, found_now = program.memory, False
        given = self._record(program, call, "input", call.model_inputs(), is_model_input=True)
        for found, record, tensor in given:
            if tensor is not None and (record.nan or record.inf) and self.hunt.is_on:
                found_now |= self.hunt.model_input(record, tensor, self.flow.edge(found, memory))
            self.flow.model_input(found, record.seq, memory)
        return given, found_now

    def entered(self, program: Program, call: Call) -> bool:
        if call.origin.in_data_worker and not self.recording.count and is_childs(self.recording.path):
            self.recording.info[DATA_WORKER] = True
            return False
        if self.updates.is_over(call.step):
            with self._minding_the_disk():
                self.updates.close()
        if not self._options.has_step(call.step):
            return False
        memory = program.memory
        given, found_now = self.add_model_inputs(program, call)
        if not self._is_recorded(call):
            return found_now
        try:
            inputs = call.inputs()
        except DbgextError as error:
            inputs = [Operand(0, None, error=error.cause)]
        if self._options.limits.keep_steps is not None:
            with self._minding_the_disk():
                self.flow.kept_from = self.recording.kept_from(call.step)
        if call.trained and not self._options.ops:
            with self._minding_the_disk():
                self.updates.begin(call, memory, functools.partial(self._copy, program, call))
        if call.finds_writes and not given:  # what a step's first operator reads comes from outside
            found_now |= self._record_writes_before(program, call, inputs)
        edges = [self.flow.input_for(call, each, memory) for each in inputs]
        self._open[call.number] = _Entered([each[:2] for each in given], inputs, edges)
        self.updates.operator_entered(call, inputs, edges, memory)
        written = self._record(program, call, "input", inputs) if self._options.inputs else []
        for edge, (_, record, _) in zip(edges, written):
            edge.record = record.seq
        if self.hunt.is_on and not self._is_out_of_space:
            saved = {record.slot for _, record, _ in written if record.file}
            self.hunt.operator_entered(call, inputs, saved, memory)
        return found_now

    def _record_writes_before(self, program: Program, call: Call, inputs: list[Operand]) -> bool:
        found_now = False
        for found in inputs:
            if origin := self.flow.unseen_write(call, found, program.memory):
                write = Call(
                    WRITE, call.thread, origin, kind=Kind.COMPILED, step=call.step, number=call.number
                )
                write.outputs = functools.partial(list, [Operand(0, found.view, handle=found.handle)])
                call.number = self.take_number()
                found_now |= self.entered(program, write) | self.left(program, write, returned=True)
        return found_now

    def left(self, program: Program, call: Call, returned: bool) -> bool:
        entered, self.latest = self._open.pop(call.number, None), None
        if entered is None:
            self._passed_over(program, call, returned)
            return False
        inputs = entered.edges
        self.calls += 1
        self._thrown += not returned
        made = call.outputs() if returned else []
        self._weight_copies.note(call, made)
        unneeded = {
            each.slot
            for each in made
            if self._weight_copies.includes(call, inputs, each)
            or self.updates.is_temporary(call, inputs, each)
        }
        written = self._record(program, call, "output", made, unneeded)
        outputs = tuple([record.seq for _, record, _ in written])
        if returned:
            inputs += map(_unread, call.destinations)
            for each in inputs:
                each.written_as = call.written_as.get(each.slot)
        operator = Operator(
            call.number, call.op, call.step, call.kind, call.arguments, inputs, outputs, call.displays or None
        )
        normalize(operator, [record for _, record, _ in written])
        self._add_operator(operator)
        found_now = not self._is_out_of_space and self.hunt.operator_left(call, inputs, _with_values(written))
        if self._replacer:
            self._replacer.apply(program)
        recorded = [each[:2] for each in written]
        self.updates.operator_left(call, operator, recorded, program.memory)
        for found, record, _ in written:
            self.flow.output(call, found, record.seq, program.memory)
        own = [label.of(record.seq, call.step) for found, record, _ in written for label in found.labels]
        copies = self._name_results(program, call, own, call.results() if returned else [])
        self.latest = RecordedCall(
            call, entered.model_inputs, entered.inputs, operator, recorded, copies, own
        )
        return found_now

    def seq_in(self, step: int) -> int:
        """That of the next record, which will belong to this step."""
        with self._minding_the_disk():
            self.recording.kept_from(step)
        return self.recording.next_seq

    def add_record(self, record: Record, found: Operand, memory: Memory, is_needed: bool) -> None:
        """For a call that `add_repeats` will get."""
        if not self._is_out_of_space:
            with self._minding_the_disk():
                write_record(self.recording, memory, record, found, is_needed)

    def add_repeats(self, records: list[str], operators: list[str]) -> None:
        """The finished lines of calls that went like earlier ones. The caller tells `flow` of them."""
        if not self._is_out_of_space:
            self.calls += len(operators)
            with self._minding_the_disk():
                self.recording.add_lines(records, operators)

    def results_seen(self, program: Program, thread: int, step: int, results: list[Operand]) -> None:
        """Record tensors that turn out to be results only after the operators that made them."""
        if self._options.has_step(step):
            self._name_results(program, Call(RESULT_COPY, thread, Origin(), step=step), [], results)

    def add_results(self, results: list[Result]) -> None:
        self.updates.backward_calls += any(each.kind == GRADIENT for each in results)
        if results and not self._is_out_of_space:
            with self._minding_the_disk():
                self.recording.add_results(results)

    def _name_results(
        self, program: Program, call: Call, own: list[Result], others: list[Operand]
    ) -> list[ResultCopy]:
        """Add the results of `others` to `own`, and write all. Return the copies that this took."""
        copies: list[ResultCopy] = []
        for found in others:
            if (seq := self._holder(program, call, found, copies)) is not None:
                own += [label.of(seq, call.step) for label in found.labels]
        self.add_results(own)
        return copies

    def _holder(self, program: Program, call: Call, found: Operand, copies: list[ResultCopy]) -> int | None:
        """Return the seq of the one record with a result's values, which is written if there is none."""
        with self._minding_the_disk():
            self.flow.kept_from = self.recording.kept_from(call.step)
        is_taken = found.labels[0].kind == VALUE
        seq = (self.flow.first_holder if is_taken else self.flow.holder)(found, program.memory)
        if seq is not None and seq >= self.flow.kept_from:
            return seq
        for copy in copies:
            if found.view and copy.found.view == found.view:
                return copy.record.seq
        made = self._copy(program, call, found) if self.is_wanted(RESULT_COPY, None) else None
        copies += filter(None, [made])
        return made and made.record.seq

    def _copy(
        self, program: Program, call: Call, found: Operand, is_needed: bool = True
    ) -> ResultCopy | None:
        """Give a tensor a record of its own."""
        origin = Origin(call.origin.source, called_from=call.origin.called_from)
        copying = Call(RESULT_COPY, call.thread, origin, step=call.step, number=self.take_number())
        copying.stream = call.stream
        found = found._replace(slot=0, name=None, parameter=None, is_alias=True)
        given = self.flow.input_for(copying, found, program.memory)
        for _, record, _ in self._record(program, copying, "output", [found], () if is_needed else (0,)):
            operator = Operator(copying.number, RESULT_COPY, call.step, Kind.COPY, {}, [given], (record.seq,))
            self._add_operator(operator)
            return ResultCopy(found, operator, record)
        return None

    def _passed_over(self, program: Program, call: Call, returned: bool) -> None:
        """What an operator writes has no producer if the filters leave it out."""
        if returned and self.recording.count:
            with contextlib.suppress(DbgextError):
                self._weight_copies.note(call, made := call.outputs())
                for found in made:
                    self.flow.output(call, found, None, program.memory)

    def _add_operator(self, operator: Operator) -> None:
        if not self._is_out_of_space:
            with self._minding_the_disk():
                self.recording.add_operator(operator)

    def _ran_out_of_space(self) -> None:
        self.recording.add_gap(Gap("the disk filled up, so the recording ended early", GapCode.NO_SPACE))
        self._is_out_of_space = True

    @contextlib.contextmanager
    def _minding_the_disk(self) -> Iterator[None]:
        try:
            yield
        except DiskFull:
            self._ran_out_of_space()

    def _record(
        self,
        program: Program,
        call: Call,
        role: str,
        operands: list[Operand],
        unneeded: Collection[int] = (),
        is_model_input: bool = False,
    ) -> list[_Written]:
        """`unneeded` has the slots of those whose values a selective run leaves out."""
        written = []
        try:
            for found in [] if self._is_out_of_space else operands:
                record = record_for(call, role, found, is_model_input)
                if self._replacer:
                    self._replacer.plan(record, found, call.is_view)
                is_needed = found.slot not in unneeded
                tensor = write_record(self.recording, program.memory, record, found, is_needed)
                written.append(_Written(found, record, tensor))
        except DiskFull:
            self._ran_out_of_space()
        return written
