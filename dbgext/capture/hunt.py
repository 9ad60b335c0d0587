"""Hunt: runs the NaN scan beside one recording, and keeps the evidence of its finding there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace

from dbgext.capture.activity import Activity, Running
from dbgext.capture.calls import Call, Operand
from dbgext.capture.held import Input, hold_inputs, stays_as_it_is
from dbgext.capture.options import RecordOptions
from dbgext.capture.recording import Recording
from dbgext.capture.records import record_for
from dbgext.capture.scan import Scanner
from dbgext.capture.traps import TrapCount
from dbgext.runs.operators import Input as Edge
from dbgext.runs.record import Record
from dbgext.support.errors import UnreadableMemory
from dbgext.support.files import DiskFull
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import Tensor, ViewTensor


class Hunt:
    """Methods that return a bool give True when they have made the finding."""

    def __init__(
        self, recording: Recording, activity: Activity, options: RecordOptions, say: Callable[[str], None]
    ) -> None:
        self._recording = recording
        self._activity = activity
        self._kinds = options.stop_on
        self._say = say
        self._held: dict[int, tuple[Running, list[Input]]] = {}
        self.hold = hold_inputs  # a shim can keep them more cheaply
        self.scanner = Scanner(options.stop_on, options.pass_over, lambda text: say(f"note: {text}"))
        activity.running, activity.loading = [], 0

    @property
    def is_on(self) -> bool:
        return bool(self._kinds) or self._activity.is_trapping

    def finish(self) -> None:
        if notes := self.scanner.finish():
            self._recording.info.setdefault("notes", []).extend(notes)
        self._store_finding()

    def pass_over_finding(self) -> None:
        self.scanner.pass_over_finding()
        self._recording.info.pop("finding", None)

    def _store_finding(self) -> None:
        finding = self.scanner.finding
        if finding is not None or "nan" in self._kinds:
            self._recording.info["finding"] = finding and finding.to_json()

    def _announce(self) -> bool:
        self._store_finding()
        self._recording.save_info(finished=False)
        self._say("\n".join(self.scanner.finding.lines() if self.scanner.finding else []))
        return True

    def _keep_values(self, record: Record, tensor: Tensor) -> None:
        """The tensors of a finding are saved whatever the limits, as further records."""
        if record.file is None and record.shape == tensor.shape:  # or it is vast
            with contextlib.suppress(DiskFull, UnreadableMemory):  # a GPU has moved on by now
                self._recording.add_dump(replace(record), tensor)

    def stray_trap(self, tally: TrapCount, has_operators: bool) -> bool:
        return self.scanner.stray_trap(tally, has_operators) and self._announce()

    def model_input(self, record: Record, tensor: Tensor, edge: Edge) -> bool:
        if not self.scanner.model_input(record, tensor, edge.producers):
            return False
        self._keep_values(record, tensor)
        return self._announce()

    def operator_entered(self, call: Call, inputs: list[Operand], saved: set[int], memory: Memory) -> None:
        """`saved` has the slots of the inputs whose values the run holds already."""
        inputs = [each for each in inputs if not each.is_gone]
        running = Running(call, inputs)
        held = self.hold([each for each in inputs if not stays_as_it_is(call, each)], saved, memory)
        held += [
            Input(each, ViewTensor(each.view, each.memory or memory), True, each.slot in saved)
            for each in inputs
            if each.view and stays_as_it_is(call, each)
        ]
        self._held[call.number] = running, sorted(held, key=lambda each: each.operand.slot)
        self._activity.running.append(running)

    def operator_left(self, call: Call, edges: list[Edge], outputs: list[tuple[Record, ViewTensor]]) -> bool:
        if call.number not in self._held:
            return False
        running, inputs = self._held.pop(call.number)
        self._activity.running = [each for each in self._activity.running if each is not running]
        producers = {edge.slot: edge.producers for edge in edges}
        for each in inputs:
            each.producers = producers.get(each.operand.slot, ())
        is_finding = self.scanner.operator_left(running, inputs, outputs)
        for tally in running.traps:
            self._activity.file(tally)
        if not is_finding:
            return False
        for record, tensor in outputs:
            self._keep_values(record, tensor)
        for each in inputs:
            if not (each.is_saved or each.operand.uninitialized) and (values := each.still_there()):
                self._keep_values(record_for(call, "input", each.operand), values)
        return self._announce()
