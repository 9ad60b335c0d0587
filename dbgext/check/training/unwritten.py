"""The finding that a result is computed from memory that was never written."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping

from dbgext.check.training.finding import Finding, line_of
from dbgext.check.training.spans import elements
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run

# These may leave an input's elements unread, or dbgext does not know what they read.
_READ_A_PART = frozenset(
    {Kind.GATHER, Kind.COLLECTIVE, Kind.CONSTANT, Kind.ALLOCATION, Kind.OTHER, Kind.COMPILED, Kind.MODULE}
)
_OVERWRITE = (Kind.COPY, Kind.CAST, Kind.RANDOM)


def _whole_inputs(operator: Operator, output: Record) -> list[Input]:
    """Return the inputs of which the operator surely uses every element."""
    if operator.kind in _READ_A_PART or operator.arguments.get("beta") == 0:
        return []
    inputs = [each for each in operator.inputs if each.role != "shape" and not each.is_unread]
    inputs = [each for each in inputs if not (each.parameter or "").startswith(("out", "grad_input"))]
    if operator.kind in _OVERWRITE or operator.op.startswith("_foreach"):
        inputs = [each for each in inputs if each.written_as is None]
    if operator.kind in (Kind.VIEW, Kind.REARRANGE):
        inputs = [
            each for each in inputs if elements(each) <= elements(output) and len(operator.outputs) == 1
        ]
    return inputs


def unwritten_memory(run: Run, records: Mapping[int, Record], results: Collection[Record]) -> list[Finding]:
    """Return one finding for each line whose reading of such memory reaches one of `results`.

    A line must do so each time, since a kernel that writes the bytes which lay there before goes unseen.
    """
    origins: dict[int, tuple[Record, Input]] = {}  # by the seq of a record that is computed from such memory
    calls: collections.Counter[object] = collections.Counter()
    for operator in (each for each in run.graph if each.outputs and not each.displays):
        record = records[operator.outputs[0]]
        inputs = _whole_inputs(operator, record) if record.phase != "setup" else []
        # A gradient's kernel is handed the forward one's workspace, whether it needs that or not.
        read = inputs if record.phase != "backward" or operator.function else []
        unwritten = next((each for each in read if each.uninitialized and elements(each)), None)
        calls[record.name, record.source] += unwritten is None
        if unwritten and operator.kind is not Kind.VIEW:
            origins.update(dict.fromkeys(operator.outputs, (record, unwritten)))
        elif seqs := [one.producer for one in inputs if one.producer in origins and not one.is_part]:
            origins.update(dict.fromkeys(operator.outputs, origins[seqs[0] or 0]))
    found: dict[str | None, Finding] = {}
    for result in (each for each in results if each.seq in origins):
        record, given = origins[result.seq]
        if given.name or not calls[record.name, record.source]:
            what = f"{given.name}, which" if given.name else "memory that"
            text = f"{record.title} reads {what} was never written; the result {result.title} depends on it"
            finding = Finding(
                "uninitialized", text, given.name or record.name, record.step, line_of(record), True, record
            )
            found.setdefault(record.source, finding)
    return list(found.values())
