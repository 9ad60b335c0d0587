"""Which of a run's tensors its user may want, and which operators lead to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dbgext.runs.graph import OUTPUT
from dbgext.runs.record import Record
from dbgext.runs.results import results_of
from dbgext.runs.run import Run


def _model_calls(run: Run) -> dict[int, range]:
    """Return for each step the seqs between its model's input and its last output.

    It is empty unless the recorder named the results, since only then is it known what left such a call.
    """
    ends = {each.step: each.record for each in results_of(run) if each.kind == OUTPUT}
    starts = {each.step: each.seq for each in reversed(run.records) if each.op == "input"}
    return {step: range(starts[step], ends[step]) for step in ends.keys() & starts if run.graph.results}


def wanted_tensors(run: Run, records: Mapping[int, Record]) -> list[Record]:
    """Return the results, and then whatever else nothing reads, unless a model computed it and dropped it.

    A loss that the program computes last and never prints may be just what its user wants checked.
    """
    graph, calls = run.graph, _model_calls(run)
    wanted = [each.record for each in results_of(run)]
    for operator in graph:
        if operator.outputs and not operator.displays and not any(map(graph.users, operator.outputs)):
            made = records[operator.outputs[0]]
            is_in_place = any(each.written_as is not None for each in operator.inputs)
            if made.phase != "setup" and (is_in_place or made.seq not in calls.get(made.step, ())):
                wanted += operator.outputs
    return [records[seq] for seq in dict.fromkeys(wanted)]


def leading_to(run: Run, tensors: Iterable[Record]) -> set[int]:
    """Return the `call` of each operator on the way to these tensors, or to a value that the program read."""
    pending = [each.seq for each in tensors]
    for operator in run.graph:
        if operator.displays or not operator.outputs:  # such as `item`, which may steer the program
            pending += [seq for given in operator.inputs for seq in given.producers]
    found = set()
    while pending:
        if (maker := run.graph.maker(pending.pop())) and maker.call not in found:
            found.add(maker.call)
            pending += [seq for given in maker.inputs for seq in given.producers]
    return found
