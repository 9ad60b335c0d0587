"""From an operator's tensor to its record in a run."""

from __future__ import annotations

from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.capture.recording import Recording
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import Result
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.support.files import DiskFull
from dbgext.tensor.layouts import describe_layout
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import VAST_ELEMENTS


class ResultCopy(NamedTuple):
    """A record that was written only to hold a result."""

    found: Operand
    operator: Operator
    record: Record


class RecordedCall(NamedTuple):
    """All that the recorder wrote for one call."""

    call: Call
    model_inputs: list[tuple[Operand, Record]]
    inputs: list[Operand]
    operator: Operator
    outputs: list[tuple[Operand, Record]]
    copies: list[ResultCopy]  # that were made for its results
    results: list[Result]


def record_for(call: Call, role: str, found: Operand, is_model_input: bool = False) -> Record:
    origin = call.origin
    if is_model_input:
        record = Record(0, found.name or "input", "input", role, found.slot, call.step)
    else:
        name = call.name or (f"{origin.scope}/{call.op}" if origin.scope else call.op)
        name += f":in{found.slot}" if role == "input" else f":{found.slot}" if found.slot else ""
        record = Record(0, found.name or name, call.op, role, found.slot, call.step)
        record.call, record.scope, record.implementation = call.number, origin.scope, call.implementation
        if role == "output":
            record.rounds_to, record.summation = call.rounds_to, call.summation
    record.source, record.phase = origin.source, origin.phase
    record.thread, record.depth = call.thread, call.depth
    if found.device is not None:
        record.device, record.stream = f"cuda:{found.device}", call.stream
    record.error, record.uninitialized = found.error, found.uninitialized or found.is_gone or None
    record.extra = {"caller": origin.caller} if origin.caller else {}
    record.extra.update({"tensor": found.alias} if found.alias else {})
    record.extra.update({"layers": list(call.layers)} if call.layers and role == "output" else {})
    record.extra.update({"between": list(origin.between)} if origin.between else {})
    record.source = found.sources[-1] if found.sources else record.source
    record.extra.update({"fused_sources": list(found.sources)} if len(found.sources) > 1 else {})
    record.called_from, record.variable = origin.called_from, found.variable
    record.forward, record.forward_source, record.forward_age = origin.forward or (None, None, None)
    if view := found.view:
        record.shape, record.dtype = view.shape, view.value_dtype.name
        record.layout = describe_layout(view)
    return record


def _write_vast(recording: Recording, record: Record, tensor: ViewTensor) -> ViewTensor:
    """Writes its exact statistics, which need each element only once, and returns those elements."""
    from dbgext.tensor.stats import statistics_of

    if (view := tensor.view.affordable()) is None:
        raise DbgextError(f"its {tensor.size:,} elements overlap, and are too many to read")
    distinct = ViewTensor(view, tensor.memory)
    record.describe(tensor, statistics_of(distinct).repeated(tensor.size // distinct.size))
    recording.add_without_values(record)
    if recording.keeps_values and record.phase != "setup":
        text = f"broadcast views of more than {VAST_ELEMENTS:,} elements have only statistics"
        recording.add_gap(Gap(text, GapCode.NO_SPACE))
    return distinct


def write_record(
    recording: Recording, memory: Memory, record: Record, found: Operand, is_needed: bool
) -> ViewTensor | None:
    """The tensor, if it had values and they could be read. A vast one comes without its repeats."""
    if found.view is not None and not (found.uninitialized or found.is_gone):
        tensor = ViewTensor(found.view, found.memory or memory)
        if found.lacks_values and found.measured:
            record.describe_fully(tensor, found.measured)
            recording.left_unstored(recording.add_without_values(record).seq)
            return tensor
        try:
            if found.view.is_vast:
                return _write_vast(recording, record, tensor)
            recording.add_tensor(record, tensor, found.measured, is_needed)
            return tensor
        except DiskFull:
            raise
        except DbgextError as error:
            record.error = error.cause
    recording.add_without_values(record)
    return None
