"""Where each value of a running graph comes from: a node, the caller, or the model's weights."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from dbgext.runtimes.onnxruntime.graph import Argument, Graph, Node

_executions = itertools.count()


class Source(NamedTuple):
    identity: Hashable | None = None
    weight_name: str | None = None


Passed = dict[tuple[int, int], Source]  # by `Graph.tensor_of`


class Values:
    """For one execution of a graph. `passed` has the tensors that a subgraph may have been given."""

    def __init__(self, graph: Graph, passed: Passed | None) -> None:
        self._graph = graph
        self._passed = passed
        self._execution = next(_executions)
        self._made = {each.value for node in graph.nodes() for each in node.outputs}
        self._fed: set[int] = set()

    @functools.cached_property
    def _constants(self) -> dict[int, int]:
        return self._graph.constants(self._graph.nodes()[0])

    def _is_weight(self, argument: Argument) -> bool:
        return argument.value not in self._made and (
            argument.value in self._constants or self._graph.is_released(argument)
        )

    def source(self, argument: Argument) -> Source:
        if self._is_weight(argument):
            return Source(weight_name=self._graph.name_of(argument))
        if self._passed is not None and argument.value not in self._made:
            return self._passed.get(self._graph.tensor_of(argument), Source())
        return Source(("onnxruntime", self._execution, argument.value))

    def sources(self, arguments: Iterable[Argument]) -> Passed:
        graph = self._graph
        return {graph.tensor_of(each): self.source(each) for each in arguments if graph.is_set(each)}

    def unmade_fetches(self) -> list[int]:
        """Return the values that the caller gets although no node makes them, such as a folded constant."""
        return [value for value in self._graph.fetches if value not in self._made]

    def newly_fed(self, node: Node) -> list[Argument]:
        """The caller's values that this node is the first to read."""
        unmade = {each.value: each for each in node.inputs if each.value not in self._made}
        fresh = [each for value, each in unmade.items() if not (value in self._fed or self._is_weight(each))]
        self._fed.update(unmade)
        return fresh
