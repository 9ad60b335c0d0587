"""From the nodes of one ggml graph to calls.

Views are no operators of a run. An operator that reads one has the views' parameters among its arguments,
and an edge from the node that is viewed. Where memory is written more than once or outlives the step, as a
KV cache does, the edges are left to be found from memory.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from dbgext.capture.calls import Call, Label, Operand, Origin, operand
from dbgext.native.process import Process
from dbgext.runs.graph import OUTPUT
from dbgext.runs.kinds import Kind
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.operators import FAMILIES, FLOAT16_TABLES, KINDS, ROUNDS_LIKE, VIEWS, arguments_of
from dbgext.runtimes.ggml.repacked import RepackedWeights
from dbgext.runtimes.ggml.rows import written_rows
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_FLAG_INPUT, _FLAG_OUTPUT, _FLAG_PARAMETER, _FLAG_COMPUTE = 1, 2, 4, 16
_GRAPH_NODES = "iiixxxxQ"  # size, n_nodes, n_leafs, nodes
_GRAPH_LEAFS = "8xi28xQ"  # n_leafs, leafs
_SCHEDULERS_COPY = re.compile(r"[^#]+#(.*)#\d+")  # a back end, the original's name, and a number
_FLOAT_TYPES = {"F32": None, "F16": "float16", "BF16": "bfloat16"}
_DESTINATIONS = {"CPY": 1, "SET_ROWS": 2}  # sources that are only written


@dataclass
class Step:
    """What the parts of a scheduled graph share."""

    number: int
    outputs: dict[int, list[tuple[int, Label]]]  # by the last node that writes their memory
    written_in_place: set[int]
    original_of: Callable[[Node], Node]  # of a copy that the scheduler made for another back end
    inputs_seen: set[int] = field(default_factory=set)
    serial: int = field(default_factory=itertools.count().__next__)  # the user's steps may span many graphs


class Graph:
    """Valid for one computation, since ggml reuses the memory of its headers."""

    def __init__(self, process: Process, address: int, repacked: RepackedWeights) -> None:
        self._process = process
        self._repacked = repacked
        self._address = address
        self._node = functools.cache(functools.partial(ggml.read_node, process))
        size, count, _, table = process.memory.unpack(_GRAPH_NODES, address)
        if not 0 <= count <= 1 << 20 or 0 < size < count:
            raise DbgextError("this ggml's graph layout is not supported")
        self.nodes = [self._node(each) for each in process.memory.unpack(f"{count}Q", table)]
        # For a device: a node as it lies in a copy, given whether it is an output.
        self.located: Callable[[Node, bool], tuple[Node, Memory | None]] = lambda node, is_output: (
            node,
            None,
        )

    def _family(self, node: Node) -> str:
        return ggml.name_in(self._process, "GGML_OP_NAME", node.op)

    def op(self, node: Node) -> str:
        family = self._family(node)
        if family not in FAMILIES:
            return family
        return ggml.name_in(self._process, f"GGML_{family}_OP_NAME", node.parameters[0])

    def computing_nodes(self) -> list[Node]:
        nodes = [node for node in self.nodes if node.flags & _FLAG_COMPUTE] or self.nodes
        return [node for node in nodes if self.op(node) not in ("NONE", *VIEWS) and 0 not in node.sizes]

    def as_step(self, number: int) -> Step:
        """Its outputs are the nodes that are flagged as one. With no such flag, the last node."""
        flagged = [node for node in self.nodes if node.flags & _FLAG_OUTPUT]
        nodes = self.computing_nodes()
        writers = {node.viewed or node.address: node.address for node in nodes}
        outputs: dict[int, list[tuple[int, Label]]] = {}
        for place, node in enumerate(flagged or self.nodes[-1:]):
            base = self.base_of(node)
            writer = writers.get(base.viewed or base.address, base.address)
            outputs.setdefault(writer, []).append((node.address, Label(OUTPUT, node.name or None, place)))
        return Step(number, outputs, {node.viewed for node in nodes}, self._original_of)

    @functools.cached_property
    def _by_name(self) -> dict[str, list[Node]]:
        count, table = self._process.memory.unpack(_GRAPH_LEAFS, self._address)
        found: dict[str, list[Node]] = {}
        for node in [*self.nodes, *map(self._node, self._process.memory.unpack(f"{count}Q", table))]:
            found.setdefault(node.name, []).append(node)
        return found

    def _original_of(self, node: Node) -> Node:
        """Only its name tells. The node itself if it is no copy, or if the name fits several."""
        named = _SCHEDULERS_COPY.fullmatch(node.name) if self.op(node) == "NONE" else None
        alike = self._by_name.get(named[1], []) if named else []
        found = [each for each in alike if (each.type, each.sizes) == (node.type, node.sizes)]
        # Its header is read again, since the graph may have been allocated meanwhile.
        return ggml.read_node(self._process, found[0].address) if len(found) == 1 else node

    def _source_of(self, node: Node, step: Step) -> Node:
        """What computed a node's values, or was given them."""
        return self.base_of(step.original_of(self.base_of(node)))

    def _identity(self, base: Node, step: Step) -> Hashable | None:
        is_lasting = base.address in step.outputs or (
            self.op(base) == "NONE" and not base.flags & _FLAG_INPUT
        )
        if is_lasting or base.viewed or base.address in step.written_in_place:
            return None
        return "ggml", step.serial, base.address

    def _chain(self, node: Node) -> list[Node]:
        """The node, each that it is a view of, and last the one that is no view."""
        chain = [node]
        while True:
            op = self.op(chain[-1])
            viewed = chain[-1].sources[0] if op in VIEWS else chain[-1].viewed if op == "NONE" else 0
            if not viewed:
                return chain
            chain.append(self._node(viewed))

    def base_of(self, node: Node) -> Node:
        return self._chain(node)[-1]

    def bases_of_sources(self, node: Node) -> list[Node]:
        return [self.base_of(self._node(at)) for at in node.sources if at]

    def sources_from_outside(self, node: Node, group: set[int]) -> list[Node]:
        sources = (self._node(at) for at in node.sources if at)
        return [each for each in sources if self.base_of(each).address not in group]

    def ranges(self, last_nodes: list[Node]) -> list[tuple[int, int]]:
        """Parts of the list of nodes that end with these, and together take all of it."""
        places = {node.address: place for place, node in enumerate(self.nodes)}
        cuts = [places[node.address] + 1 for node in last_nodes[:-1]]
        return list(zip([0, *cuts], [*cuts, len(self.nodes)]))

    def _operand(self, slot: int, node: Node, is_output: bool = False) -> Operand:
        node, memory = self.located(node, is_output)
        return operand(slot, lambda: ggml.node_view(self._process, node), node.name or None)._replace(
            memory=memory
        )

    def _input(self, slot: int, parameter: str, node: Node, step: Step) -> Operand:
        found, base = (
            self._repacked.operand(slot, node) or self._operand(slot, node),
            self._source_of(node, step),
        )
        found = found._replace(parameter=parameter, identity=self._identity(base, step))
        if self.op(base) != "NONE":
            return found
        is_weight = bool(base.flags & _FLAG_PARAMETER) or ggml.is_among_weights(self._process, base)
        return found._replace(is_weight=is_weight, weight_name=base.name or None)

    def _output(self, node: Node) -> tuple[Operand, bool]:
        """And whether it also has values that the node did not write."""
        whole = self._operand(0, node, is_output=True)
        if self.op(node) != "SET_ROWS" or whole.view is None:
            return whole, False
        indices = self._operand(0, self._node(node.sources[1]))
        memory = indices.memory or self._process.memory
        rows = written_rows(memory, whole.view, indices.view) if indices.view else whole.view
        return whole._replace(view=rows), rows is whole.view

    def _sources(self, nodes: list[Node], reads_destination: bool) -> dict[str, Node]:
        """By their names as parameters: `src0`, or `MUL.src1` for a later node of a fused group."""
        own, found = {node.address for node in nodes}, {}
        ops = list(map(self.op, nodes))
        for place, (node, op) in enumerate(zip(nodes, ops)):
            repeats = ops[1:place].count(op)
            prefix = f"{op}{repeats + 1 if repeats else ''}." if place else ""
            for number, at in enumerate(node.sources):
                is_outside = at and self.base_of(self._node(at)).address not in own
                if is_outside and (reads_destination or number != _DESTINATIONS.get(op)):
                    found[f"{prefix}src{number}"] = self._node(at)
        return found

    def _note_writes(self, call: Call, node: Node, sources: list[Node]) -> Call:
        """A node that owns no memory writes that of a source: its destination, or else its first."""
        number = _DESTINATIONS.get(self.op(node), 0)
        if not (node.viewed and node.sources[number]):
            return call
        target = self._node(node.sources[number])
        if target in sources:
            call.written_as = {slot: 0 for slot, each in enumerate(sources) if each == target}
        elif number:
            owner = self._node(node.viewed)
            found = operand(len(sources), lambda: ggml.layout_of(self._process, target))
            name = owner.name or None if self.op(owner) == "NONE" else None
            call.destinations = (found._replace(parameter=f"src{number}", weight_name=name),)
            call.written_as = {found.slot: 0}
        return call

    def _own_arguments(self, node: Node) -> dict[str, Any]:
        return arguments_of(self.op(node), self._family(node), node.parameters)

    def _arguments(self, nodes: list[Node]) -> dict[str, Any]:
        found = {name: value for node in nodes for name, value in self._own_arguments(node).items()}
        for parameter, source in self._sources(nodes, reads_destination=True).items():
            if views := self._chain(source)[-2::-1]:
                found[f"{parameter}_views"] = [
                    {"op": self.op(each), **self._own_arguments(each)} for each in views
                ]
        return found

    def _type(self, node: Node) -> str:
        return ggml.type_name(self._process, node.type) or ""

    def _kind(self, node: Node) -> Kind:
        kind = KINDS.get(self.op(node), Kind.OTHER)
        if kind is not Kind.COPY or (source := self._node(node.sources[0])).type == node.type:
            return kind
        if ggml.is_quantised(self._process, node):
            return Kind.QUANTIZE
        return Kind.DEQUANTIZE if ggml.is_quantised(self._process, source) else Kind.CAST

    def _rounds_to(self, node: Node) -> str | None:
        """The CPU's products bring the activations to the type of the weights or the cache."""
        op = self.op(node)
        if op in FLOAT16_TABLES:
            return "float16"
        sources = (self._node(node.sources[number]) for number in ROUNDS_LIKE.get(op, ()))
        types = {_FLOAT_TYPES.get(name, "int8") for name in map(self._type, sources) if name}
        return next((each for each in ("int8", "bfloat16", "float16") if each in types), None)

    def _rounds_on_a_device(self, nodes: list[Node]) -> str | None:
        """Its products may take even float32 operands as float16, or as TF32."""
        products = [node for node in nodes if self.op(node) in ROUNDS_LIKE]
        return (self._rounds_to(products[0]) or "float16") if products else None

    def call(
        self,
        nodes: list[Node],
        thread: int,
        origin: Origin,
        step: Step,
        implementation: str | None = None,
        parts: Sequence[Node] = (),
    ) -> Call:
        """Of one node or a fused group, which has not begun yet. `parts` are views that it writes too."""
        output, is_merged = self._output(nodes[-1])  # now, while the indices of its rows are still there
        finished = step.outputs.get(nodes[-1].address, [])
        labels = tuple(label for at, label in finished if at == nodes[-1].address)
        output = output._replace(labels=labels, identity=self._identity(nodes[-1], step))
        others = [
            self._operand(slot, each, is_output=True)._replace(
                identity=self._identity(self.base_of(each), step)
            )
            for slot, each in enumerate(parts, 1)
        ]
        views = [
            self._operand(0, self._node(at))._replace(labels=(label,))
            for at, label in finished
            if at != nodes[-1].address
        ]
        sources = self._sources(nodes, reads_destination=is_merged)
        bases = dict.fromkeys(self._source_of(each, step) for each in sources.values())
        fresh = [each for each in bases if each.flags & _FLAG_INPUT and each.address not in step.inputs_seen]
        step.inputs_seen.update(each.address for each in fresh)
        rounds_to = None if implementation else self._rounds_to(nodes[-1])
        rounds_to = self._rounds_on_a_device(nodes) if output.memory else rounds_to
        layer = next(filter(None, (re.search(r"-(\d+)( |$)", each.name) for each in nodes[::-1])), None)
        call = Call(
            "+".join(map(self.op, nodes)),
            thread,
            origin._replace(scope=f"blk.{layer[1]}" if layer else None),
            inputs=lambda: [self._input(slot, *each, step) for slot, each in enumerate(sources.items())],
            outputs=lambda: [output, *others],
            model_inputs=lambda: [self._input(slot, "", each, step) for slot, each in enumerate(fresh)],
            results=lambda: views,
            implementation=implementation,
            rounds_to=rounds_to,
            kind=self._kind(nodes[0]),
            arguments=self._arguments(nodes),
            has_outputs_on_entry=True,
        )
        return self._note_writes(call, nodes[-1], list(sources.values()))
