"""Which of a run's tensors its user may want, and which operators lead to them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from dbgext.runs.graph import OUTPUT, Graph
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.runs.results import results_of
from dbgext.runs.run import Run


def _is_from_outside(graph: Graph, given: Input) -> bool:
    """Return whether an input may have been computed unseen, as by NumPy or a kernel that got a pointer."""
    if given.is_weight or given.is_unread or given.shape == ():
        return False
    maker = None if given.producer is None else graph.maker(given.producer)
    return given.producer is None or (maker is not None and maker.kind is Kind.ALLOCATION)


def _dead_ends(run: Run) -> dict[int, range]:
    """Return for each step the seqs at which a tensor that nothing reads is known to be of no use.

    Those lie in the model's call, after the last data from outside, which may come from any tensor before it.
    There are none unless the recorder named the results, since only then is it known what left the call.
    """
    ends = {each.step: each.record for each in results_of(run) if each.kind == OUTPUT}
    starts = {each.step: each.seq for each in reversed(run.records) if each.op == "input"}
    spans = {step: range(starts[step], ends[step] + 1) for step in ends.keys() & starts if run.graph.results}
    for operator in run.graph:
        span = spans.get(operator.step, range(0))
        is_inside = operator.outputs and operator.outputs[0] in span
        if is_inside and any(_is_from_outside(run.graph, each) for each in operator.inputs):
            spans[operator.step] = range(operator.outputs[0], span.stop)
    return spans


def wanted_tensors(run: Run, records: Mapping[int, Record]) -> list[Record]:
    """Return the results, and then whatever else nothing reads, unless a model computed it and dropped it.

    A loss that the program computes last and never prints may be just what its user wants checked.
    """
    graph, dead_ends = run.graph, _dead_ends(run)
    wanted = [each.record for each in results_of(run)]
    for operator in graph:
        if operator.outputs and not operator.displays and not any(map(graph.users, operator.outputs)):
            made = records[operator.outputs[0]]
            is_in_place = any(each.written_as is not None for each in operator.inputs)
            if made.phase != "setup" and (is_in_place or made.seq not in dead_ends.get(made.step, ())):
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
