"""EngineSide: an engine's run, in which what untraced code hands to a call is judged like any result."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from dbgext.runs.graph import Graph
from dbgext.runs.operators import Operator
from dbgext.verdict.side import Side


def _reading_its_records(operator: Operator, judged: Collection[int]) -> Operator:
    inputs = [
        replace(each, producer=each.record, is_part=None, also_from=()) if each.record in judged else each
        for each in operator.inputs
    ]
    return replace(operator, inputs=inputs)


class EngineSide(Side):
    def __init__(self, plain: Side, judged: Collection[int]) -> None:
        """`judged` has the seqs of the inputs that have counterparts."""
        graph = plain.run.graph
        operators = (_reading_its_records(each, judged) for each in graph)
        super().__init__(replace(plain.run, graph=Graph(operators, graph.step_outputs, graph.results)))
        self.subjects = [each for each in self.run if each.seq in self._by_seq or each.seq in judged]
        self._by_seq = {each.seq: each for each in self.subjects}
        self.seqs, self.has_graph = list(self._by_seq), True
        self.inputs.clear()
