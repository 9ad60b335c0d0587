"""ncnn's activations and arithmetic. Its products repack and release their weights, so no run has those."""

from __future__ import annotations

from dataclasses import replace

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, unknown
from dbgext.runs.kinds import Kind
from dbgext.runtimes.ncnn import reader


def computation(case: Case) -> Computation:
    if not any(name.startswith("bottom_blob") for name in case.inputs):
        raise unknown()
    if case.operator.kind not in (Kind.ACTIVATION, Kind.ELEMENTWISE, Kind.DECISION):
        raise unknown("of ncnn, replay knows only the activations, UnaryOp and BinaryOp")
    vocabulary.require_understood(case, reader.read)
    found = vocabulary.computation(case)
    return replace(found, kind=Kind.ACTIVATION) if case.operator.function == "tanh" else found
