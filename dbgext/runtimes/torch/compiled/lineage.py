"""Which nodes of the graph each line of the generated module computes.

Inductor does not keep that. But the two share their inputs and results, and library calls are nodes as they
stand. A kernel computes what lies between the nodes that it reads and those that it writes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from dbgext.runtimes.torch.compiled.graph import USERS_KERNEL, Graph, Node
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
        self.called: dict[Statement, Node] = {}  # the node of each library call and each user's kernel
        # What each value is for: the first of those that reads it, or the reductions that it is a part of.
        self.served: dict[Value, list[Node]] = {}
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
                changed = node.inputs if node.op.startswith("_foreach") else node.inputs[:1]
                if node.op.endswith("_") and any(each.base is graph.nodes.get(name) for each in changed):
                    self._hold(value, node)
        for statement in reversed(statements):
            if statement.kernel:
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
        if statement.kernel and statement.kernel.is_users:
            self._match_users_kernel(statement)
        elif not statement.kernel:
            self._match_library_call(statement, sources)

    def _match_users_kernel(self, statement: Statement) -> None:
        tensors = {each.name: each for each in statement.parameters if each.is_tensor}
        for node in self._unmatched[USERS_KERNEL]:
            if node.named.keys() == tensors.keys() and all(
                self._comes_from(node.named[name], self._sources_of(each.read))
                for name, each in tensors.items()
                if each.read
            ):
                self._unmatched[USERS_KERNEL].remove(node)
                self.called[statement] = node
                for name, each in tensors.items():
                    self._hold(each.read, node.named[name])
                    self._hold(each.written, node.named[name])
                for value in statement.reads:
                    self.served.setdefault(value, [node])
                return

    def _match_library_call(self, statement: Statement, sources: list[set[Node]]) -> None:
        for node in self._unmatched[statement.op]:
            # A later kernel may apply the last inputs, as it does a convolution's bias on a GPU.
            if len(node.inputs) >= len(sources) and all(map(self._comes_from, node.inputs, sources)):
                self._unmatched[statement.op].remove(node)
                self._landmarks.add(node)
                self.called[statement], self._made_from[statement] = node, {node}
                for value, given in zip(statement.reads, node.inputs):
                    self._hold(value, given)
                    self.served.setdefault(value, [node])
                for value in statement.writes:
                    self._hold(value, node)
                return

    def _given(self, kernel: Statement) -> set[Node]:
        held = {node.base for value in kernel.reads for node in self._held[value]}
        return held | {
            self._graph.nodes[each.name] for each in kernel.reads if each.name in self._graph.nodes
        }

    def _find_handed_over(self, kernel: Statement) -> None:
        """What one kernel leaves for another is what only the first has the inputs for.

        Inductor says which nodes a Triton kernel ends at, in the first of its uses. Those of its other
        uses are like them.
        """
        given = self._given(kernel)
        at_hand = set().union(
            *(self._sources_of(each) for each in kernel.reads if each.name or self._held[each])
        )
        results = [node for value in kernel.writes for node in self._held[value]]
        for value in [each for each in kernel.reads if each.writers and not self._held[each]]:
            sources = self._sources_of(value)
            names = [name for writer in value.writers if writer.kernel for name in writer.kernel.ends]
            ends = [self._graph.nodes[name].base for name in names if name in self._graph.nodes]
            alike = {(end.op, end.source) for end in ends}
            found = self._earlier(results, given, sources, alike) if alike else []
            found = found or [
                node for node in self._earlier(results, given, sources) if not self._comes_from(node, at_hand)
            ]
            self._held[value] = found
            if not found and sources:
                self._find_reductions(value, kernel)

    def _earlier(
        self,
        results: list[Node],
        given: set[Node],
        sources: set[Node],
        alike: set[tuple[str, str | None]] | None = None,
    ) -> list[Node]:
        """Return the last nodes before the results that need only the sources, and are of a kind if given."""
        found = []

        def ends_at(node: Node) -> bool:
            if node in given or node in self._landmarks:
                return True
            if node in results or (alike and (node.op, node.source) not in alike):
                return False
            if is_earlier := self._comes_from(node, sources):
                found.append(node)
            return is_earlier

        list(_walk(results, ends_at))
        return found

    def _find_reductions(self, value: Value, reader: Statement) -> None:
        """Find the nodes that a value is a partial result of. A GPU splits a long reduction among kernels."""
        nodes = [
            node
            for written in reader.writes
            for node in self.computed(reader, written) or self.served.get(written, [])
            if node.is_reduction and self._comes_from(node, self._sources_of(value))
        ]
        self.served.setdefault(value, nodes)

    def computed(self, kernel: Statement, value: Value) -> list[Node]:
        """The nodes that went into one of a kernel's results, in order; none for its scratch memory."""
        given = self._given(kernel)
        reached = _walk(self._held[value], lambda node: node in given or node in self._landmarks)
        # It goes on with the work of a kernel that finished no node.
        begun = set().union(*(self._sources_of(each) for each in kernel.reads if not self._held[each]))
        own: dict[Node, bool] = {}
        for node in sorted(reached, key=lambda node: node.place):
            if node in given or node in self._landmarks:
                own[node] = node in given or node in begun
            else:  # another kernel may fill the other parts of a concatenation
                own[node] = not node.inputs or any(own[each] for each in node.inputs)
        return [
            node for node, is_own in own.items() if is_own and not (node in given or node in self._landmarks)
        ]
