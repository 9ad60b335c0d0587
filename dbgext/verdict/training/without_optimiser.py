"""Giving a run that only accumulates gradients one update, which adds nothing."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from dbgext.runs.graph import GRADIENT
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.runs.updates import Parameter, Update
from dbgext.tensor.source import ArrayTensor, Tensor

_ZEROS = "zeros"  # in place of a file


def _last_write(run: Run, seq: int) -> int:
    """Return the record that holds a gradient after all that was done to it in place."""
    for user in run.graph.users(seq):
        slot = next((each.written_as for each in user.inputs if each.producer == seq), None)
        if slot is not None and slot < len(user.outputs):
            return _last_write(run, user.outputs[slot])
    return seq


def _final_gradients(run: Run) -> dict[str, int]:
    """Return none if the program computes several gradients of a parameter, and not one sum."""
    found: dict[str, int] = {}
    for result in (each for each in run.graph.results if each.kind == GRADIENT and each.name):
        maker = run.graph.maker(result.record)
        if not (maker and result.name) or (result.name in found and not maker.op.startswith("add")):
            return {}
        found[result.name] = result.record
    return {name: _last_write(run, seq) for name, seq in found.items()}


def with_one_update(run: Run) -> Run:
    """Return the run with an update after its last operator, whose weights are all zeros."""
    if not any(each.kind == GRADIENT for each in run.graph.results):
        return replace(run, ranks={rank: with_one_update(part) for rank, part in run.ranks.items()})
    records, last = {each.seq: each for each in run}, run.records[-1]
    lines: dict[str, Parameter] = {}
    for name, seq in _final_gradients(run).items():
        gradient, zeros = records[seq], last.seq + 1 + len(lines)
        records[zeros] = replace(gradient, seq=zeros, phase="setup", file=_ZEROS)
        zero = records[zeros]
        zero.min = zero.max = zero.mean = zero.norm = zero.nan = zero.inf = 0
        zero.sketch, zero.checksum = gradient.sketch and re.sub("[^=]", "A", gradient.sketch), _ZEROS
        lines[name] = Parameter(0, last.step, last.seq + 1, name, None, {}, gradient.dtype, zeros, seq, zeros)
        lines[name].has_gradient, lines[name].checksum = (
            True,
            f"{gradient.min} {gradient.max} {gradient.mean}",
        )

    def opener(record: Record) -> Tensor:
        return ArrayTensor(np.zeros(record.shape or ())) if record.file == _ZEROS else run.opener(record)

    updates = [Update(0, last.step, last.seq + 1, lines)] if lines else []
    return replace(run, records=list(records.values()), opener=opener, updates=updates)
