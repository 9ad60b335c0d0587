"""A run's results: those that its recorder named, and those that follow from its graph."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping

from dbgext.runs.graph import GRADIENT, OUTPUT, STATE, VALUE, Graph, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run

# What PyTorch runs when a program takes a tensor's values. Runs that name no values still show these.
_TAKERS = ("item", "_local_scalar_dense", "is_nonzero", "resolve_conj")

_Records = Mapping[int, Record]


def _unnamed_outputs(graph: Graph, records: _Records) -> Iterator[Result]:
    named = {each.record for each in graph.results if each.kind == OUTPUT}
    named_steps = {each.step for each in graph.results if each.kind == OUTPUT}
    places: dict[int, int] = {}
    for seq in graph.step_outputs:
        if seq not in named and (step := records[seq].step) not in named_steps:
            places[step] = places.get(step, -1) + 1
            yield Result(OUTPUT, seq, step, place=places[step])


def _taken_values(graph: Graph, records: _Records) -> Iterator[Result]:
    for operator in graph:
        given = next(iter(operator.inputs), None) if operator.op in _TAKERS or operator.displays else None
        made = graph.maker(given.producer) if given and given.producer is not None else None
        if given and made and not (made.displays or given.is_part) and given.producer is not None:
            record = records[given.producer]
            if not record.scope and record.phase != "setup":
                line = record.called_from or record.source
                yield Result(VALUE, record.seq, record.step, line and os.path.basename(line))


def _gradients(graph: Graph, records: _Records) -> Iterator[Result]:
    """Yield what the backward pass computes and does not read itself."""

    def is_backward(operator: Operator) -> bool:
        return bool(operator.outputs) and records[operator.outputs[0]].phase == "backward"

    for operator in filter(is_backward, graph):
        for seq in operator.outputs:
            is_kept = operator.kind is Kind.VIEW or any(graph.users(seq)) or len(operator.outputs) == 1
            if is_kept and not any(map(is_backward, graph.users(seq))):
                yield Result(GRADIENT, seq, operator.step)


def _writes(operator: Operator) -> Iterator[tuple[Input, int]]:
    """Yield each input that the operator changed in place, with the seq of its new values."""
    written = {each.written_as: each for each in operator.inputs if each.written_as is not None}
    if not written and operator.op.partition(".")[0].endswith("_") and operator.kind is not Kind.VIEW:
        written = dict(enumerate(operator.inputs))  # the run is older than `written_as`
    return ((written[slot], seq) for slot, seq in enumerate(operator.outputs) if slot in written)


def _state(graph: Graph, records: _Records) -> Iterator[Result]:
    """Yield each step's last write to a weight, a buffer or an argument. A write to a part has no name."""
    latest: dict[object, Result] = {}
    start = min(graph.step_outputs)  # before the model first ran, a write outside it only prepares it
    for operator in graph:
        for given, seq in _writes(operator):
            whole, source = given, records.get(-1 if given.producer is None else given.producer)
            while not whole.name and source and (made := graph.maker(source)) and made.kind is Kind.VIEW:
                whole = made.inputs[0] if made.inputs else Input(0)
                source = records.get(-1 if whole.producer is None else whole.producer)
            name = whole.name or (source.name if source and source.op == "input" else None)
            if name and records[seq].phase != "setup" and (seq >= start or records[seq].scope):
                name = name if whole.shape == records[seq].shape else None
                latest[operator.step, name or seq] = Result(STATE, seq, operator.step, name)
    return iter(latest.values())


def _unread(graph: Graph, records: _Records) -> Iterator[Result]:
    for operator in graph:
        is_read = any(not each.displays for seq in operator.outputs for each in graph.users(seq))
        if not (is_read or operator.displays):
            for record in map(records.__getitem__, operator.outputs):
                if record.phase != "setup" and not (record.depth or record.uninitialized):
                    yield Result(VALUE, record.seq, record.step)


def results_of(run: Run) -> list[Result]:
    """Return the results of one process, in the order in which they were made.

    A program that calls no model has as its values also whatever nothing reads.
    """
    graph, records = run.graph, {each.seq: each for each in run}
    kinds = {each.kind for each in graph.results}
    found = [*graph.results, *_unnamed_outputs(graph, records)]
    if not graph.step_outputs:
        named = {each.record for each in found}
        found += [each for each in _unread(graph, records) if each.record not in named]
        return sorted(found, key=lambda each: each.record)
    if VALUE not in kinds:
        found += dict.fromkeys(_taken_values(graph, records))
    if GRADIENT not in kinds:
        found += _gradients(graph, records)
    found += _state(graph, records)
    return sorted(found, key=lambda each: each.record)
