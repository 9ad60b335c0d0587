"""Which nodes of the graph each line of the generated module computes.

Inductor does not keep that. But the two share their inputs and results, and library calls are nodes as they
stand. A kernel computes what lies between the nodes that it reads and those that it writes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from dbgext.runtimes.torch.compiled.graph import Graph, Node
from dbgext.runtimes.torch.compiled.wrapper import Statement, Value, Wrapper


def _walk(starts: Iterable[Node], ends_at: Callable[[Node], bool]) -> Iterator[Node]:
    """The nodes and what they are computed from, down to the ends, which are included."""
    waiting = list(starts)
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        if not ends_at(node):
            waiting += [each for each in dict.fromkeys(node.inputs) if each not in seen]
            seen.update(node.inputs)


class Lineage:
    def __init__(self, graph: Graph, wrapper: Wrapper) -> None:
        self._graph = graph
        self.called: dict[Statement, Node] = {}  # each library call's node
        self.readers: dict[Value, list[Node]] = {}  # the first of those that reads each value
        # Landmarks are the graph's inputs and the library calls' nodes.
        self._landmarks = {node for node in graph.nodes.values() if not node.op}
        self._made_from: dict[Statement, set[Node]] = {}  # the landmarks that a line's results come from
        self._held: defaultdict[Value, list[Node]] = defaultdict(list)
        self._unmatched: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes.values():
            self._unmatched[node.op].append(node)
        statements = list(wrapper.statements.values())
        for statement in statements:
            self._follow(statement)
        for value, result in (
            zip(wrapper.results, graph.outputs) if len(wrapper.results) == len(graph.outputs) else ()
        ):
            self._hold(value, result)
        for name, value in wrapper.changed_inputs:
            for node in graph.nodes.values():
                if node.op.endswith("_") and node.inputs and node.inputs[0].base is graph.nodes.get(name):
                    self._hold(value, node)
        for statement in reversed(statements):
            if statement.is_kernel:
                self._find_handed_over(statement)

    def _hold(self, value: Value | None, node: Node | None) -> None:
        if value and node and node not in self._held[value]:
            self._held[value].append(node)

    def _sources_of(self, value: Value) -> set[Node]:
        if value.name in self._graph.nodes:
            return {self._graph.nodes[value.name]}
        return set().union(*(self._made_from.get(each, ()) for each in value.writers))

    def _comes_from(self, node: Node, landmarks: set[Node]) -> bool:
        is_landmark = self._landmarks.__contains__
        return all(each in landmarks for each in _walk([node], is_landmark) if is_landmark(each))

    def _follow(self, statement: Statement) -> None:
        sources = [self._sources_of(each) for each in statement.reads]
        self._made_from[statement] = set().union(*sources)
        for node in [] if statement.is_kernel else self._unmatched[statement.op]:
            if len(node.inputs) == len(sources) and all(map(self._comes_from, node.inputs, sources)):
                self._unmatched[statement.op].remove(node)
                self._landmarks.add(node)
                self.called[statement], self._made_from[statement] = node, {node}
                for value, given in zip(statement.reads, node.inputs):
                    self._hold(value, given)
                    self.readers.setdefault(value, [node])
                for value in statement.writes:
                    self._hold(value, node)
                return

    def _given(self, kernel: Statement) -> set[Node]:
        held = {node.base for value in kernel.reads for node in self._held[value]}
        return held | {
            self._graph.nodes[each.name] for each in kernel.reads if each.name in self._graph.nodes
        }

    def _find_handed_over(self, kernel: Statement) -> None:
        """What one kernel leaves for another is what only the first has the inputs for."""
        given = self._given(kernel)
        at_hand = set().union(
            *(self._sources_of(each) for each in kernel.reads if each.name or self._held[each])
        )
        results = [node for value in kernel.writes for node in self._held[value]]
        for value in [each for each in kernel.reads if each.writers and not self._held[each]]:
            sources, found = self._sources_of(value), list[Node]()

            def ends_at(node: Node, sources: set[Node] = sources, found: list[Node] = found) -> bool:
                if node in given or node in self._landmarks:
                    return True
                is_earlier = node not in results and self._comes_from(node, sources)
                found += [node] if is_earlier and not self._comes_from(node, at_hand) else []
                return is_earlier

            list(_walk(results, ends_at))
            self._held[value] = found

    def computed(self, kernel: Statement, value: Value) -> list[Node]:
        """The nodes that went into one of a kernel's results, in order; none for its scratch memory."""
        given = self._given(kernel)
        reached = _walk(self._held[value], lambda node: node in given or node in self._landmarks)
        own: dict[Node, bool] = {}
        for node in sorted(reached, key=lambda node: node.place):
            if node in given or node in self._landmarks:
                own[node] = node in given
            else:  # another kernel may fill the other parts of a concatenation
                own[node] = not node.inputs or any(own[each] for each in node.inputs)
        return [
            node for node, is_own in own.items() if is_own and not (node in given or node in self._landmarks)
        ]
