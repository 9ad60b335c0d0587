"""Inference: one run of a graph, as the calls that a recorder takes."""

from __future__ import annotations

import functools
import hashlib
import itertools
from collections.abc import Hashable, Iterator
from dataclasses import replace

from dbgext.capture.calls import Call, Label, Operand, Origin, operand
from dbgext.runs.graph import OUTPUT
from dbgext.runtimes.openvino.descriptions import describe, module_of
from dbgext.runtimes.openvino.graph import (
    CONSTANT,
    PARAMETER,
    READS_STATE,
    RESULT,
    WRITES_STATE,
    Edge,
    Graph,
    Node,
    nodes_by_stream,
)
from dbgext.runtimes.openvino.kinds import MOVES
from dbgext.runtimes.openvino.library import Library, Unrecognised
from dbgext.runtimes.openvino.memories import Memories
from dbgext.runtimes.openvino.model import Model, Operation
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_NUMBERS = {"int32": "i", "int64": "q"}
_MOST_NUMBERS = 16  # in a list of axes or sizes
_TAKE_BOUNDS = ("Slice", "StridedSlice", "Pad", "Roll")  # which a dynamic model computes as it runs
_inferences = itertools.count()

States = dict[str, tuple[Hashable, Hashable]]  # a digest of each variable's value, and that value's identity


class Compiled:
    """A compiled model, with what holds for each of its inferences."""

    def __init__(self, library: Library, address: int, model: Model) -> None:
        self.library, self.memories, self.model = library, Memories(library), model
        self.graphs = [Graph(library, each) for each in nodes_by_stream(library, address)]
        self.describe = functools.cache(functools.partial(describe, self.model))
        self.labels: dict[Node, Label] = {}  # for each Result
        self.inputs: dict[Node, tuple[int, str]] = {}  # the place and name of each Parameter
        for graph in self.graphs:
            for node, (place, result) in self._paired(graph, RESULT, self.model.results):
                self.labels[node] = Label(OUTPUT, result.tensor_name, place)
            for node, (place, parameter) in self._paired(graph, PARAMETER, self.model.parameters):
                self.inputs[node] = place, parameter.tensor_name or parameter.name

    def _paired(
        self, graph: Graph, op: str, operations: list[Operation]
    ) -> Iterator[tuple[Node, tuple[int, Operation]]]:
        named = {each.name: (place, each) for place, each in enumerate(operations)}
        if len(named) < len(operations):
            raise Unrecognised(f"way to tell apart two {op} layers of the same name")
        # The plugin adds a Result for each output that nothing reads.
        nodes = [each for each in graph.nodes.values() if each.op == op and each.name in named]
        if len(nodes) != len(named):
            raise Unrecognised(f"node for each {op} of a model")
        return ((each, named[each.name]) for each in nodes)


def _weight_name(node: Node) -> str:
    """Return the name of the constant that a node's value was computed from while the model compiled."""
    while node.inputs:
        node = node.inputs[0].parent
    return node.name.removeprefix("self.")


def _overlap(one: TensorView, other: TensorView) -> bool:
    (low, high), (start, end) = one.byte_range(), other.byte_range()
    return low < end and start < high


class Inference:
    """A node that works in place, as most reshapes do, never runs. It is reported before the next."""

    def __init__(self, compiled: Compiled, graph: Graph, thread: int, origin: Origin, states: States) -> None:
        """`states` are the request's, and are brought up to date."""
        self.compiled, self.graph = compiled, graph
        self._thread, self._origin, self._states = thread, origin, states
        self._earlier_states = list(states.values())
        self._number = next(_inferences)
        self._waiting = iter(graph.nodes.values())
        self.reported: set[Node] = set()
        self._constant: dict[Node, bool] = {}
        self._has_inputs = False

    def _memory(self, edge: Edge) -> int:
        return self.compiled.library.memory.pointer(edge.memory_pointer)

    def _tensors(self, edges: list[Edge]) -> list[Edge]:
        is_a_tensor = self.compiled.memories.is_a_tensor
        return [each for each in edges if not each.parent.is_a_cache and is_a_tensor(self._memory(each))]

    def _is_constant(self, node: Node) -> bool:
        if node not in self._constant:
            is_made = node in self.reported or node.op == READS_STATE or not node.inputs
            self._constant[node] = node.op == CONSTANT or (
                not is_made and all(self._is_constant(each.parent) for each in node.inputs)
            )
        return self._constant[node]

    def _view(self, edge: Edge) -> TensorView:
        """A Transpose that a product takes over moves nothing, although its output claims to be plain."""
        view, maker = self.compiled.memories.view(self._memory(edge)), edge.parent
        if (
            maker.op == "Transpose"
            and view.size
            and (given := self._view(maker.inputs[0])).address == view.address
        ):
            order = self._integers(self._view(maker.inputs[1])) or range(len(view.shape))[::-1]
            if any(given.blocking) or view.shape != tuple(given.shape[axis] for axis in order):
                raise DbgextError(
                    "OpenVINO has left out its Transpose, so the order of its values is not known"
                )
            return replace(view, strides=tuple(given.strides[axis] for axis in order))
        return view

    def _integers(self, view: TensorView) -> list[int]:
        code = f"{view.size}{_NUMBERS[view.dtype.name]}"
        return list(self.compiled.library.memory.unpack(code, view.address)) if view.size else []

    def _operand(self, edge: Edge, slot: int) -> Operand:
        found = operand(slot, functools.partial(self._view, edge))
        if self._is_constant(edge.parent):
            return found._replace(is_weight=True, weight_name=_weight_name(edge.parent))
        return found._replace(identity=("openvino", self._number, edge.parent.address, edge.parent_port))

    def _model_inputs(self) -> list[Operand]:
        had, self._has_inputs = self._has_inputs, True
        fed = [] if had else [each for each in self.graph.nodes.values() if each in self.compiled.inputs]
        named = sorted((self.compiled.inputs[each], each.outputs[0]) for each in fed if each.outputs)
        return [self._operand(edge, place)._replace(name=name) for (place, name), edge in named]

    def _inputs(self, node: Node, constants: list[Operation]) -> list[Operand]:
        found = [self._operand(each, each.child_port) for each in self._tensors(node.inputs)]
        for slot, constant in enumerate(constants, len(node.inputs)):
            name = constant.name.removeprefix("self.")
            found.append(Operand(slot, constant.constant, is_weight=True, weight_name=name))
        return [each._replace(parameter=f"port{each.slot}") for each in found]

    def _outputs(self, node: Node) -> list[Operand]:
        found = []
        for port, edge in sorted({each.parent_port: each for each in self._tensors(node.outputs)}.items()):
            readers = [each.child for each in node.outputs if each.parent_port == port]
            labels = tuple(self.compiled.labels[each] for each in readers if each in self.compiled.labels)
            made = self._operand(edge, port)._replace(labels=labels, alias=labels[0].name if labels else None)
            for each in (one for one in readers if one.op == WRITES_STATE):
                self._states[each.name] = self._digest(made), made.identity
            found.append(made)
        return found

    def _digest(self, found: Operand) -> Hashable:
        if found.view is None or not found.view.size:
            return object()
        low, high = found.view.byte_range()
        data = self.compiled.library.memory.read(low, high - low)
        return found.view.shape, found.view.strides, hashlib.blake2b(data).digest()

    def _state(self, node: Node) -> list[Operand]:
        """Return what an earlier inference wrote or else the initial value, if a variable holds just that."""
        for held in self._outputs(node)[:1]:
            digest = self._digest(held)
            for written, identity in self._earlier_states:
                if written == digest:
                    return [Operand(0, held.view, identity=identity, parameter="port0")]
            return [each for each in self._inputs(node, []) if self._digest(each) == digest]
        return []

    def _numbers(self, node: Node, inputs: list[Operand]) -> dict[str, list[int]]:
        """Return the values of short lists of integers that serve as arguments, such as axes."""
        return {
            str(each.slot): self._integers(view)
            for each in inputs
            if (each.is_weight or (each.slot and node.op in _TAKE_BOUNDS))
            and (view := each.view) and view.dtype.name in _NUMBERS and view.is_dense
            and len(view.shape) < 2 and 0 < view.size <= _MOST_NUMBERS
        }  # fmt: skip

    def call(self, node: Node) -> Call:
        """Return the call of a node that is about to run. That of a ReadValue can be had only afterwards."""
        self.reported.add(node)
        self._constant[node] = False
        description = self.compiled.describe(node)
        inputs = self._state(node) if node.op == READS_STATE else self._inputs(node, description.constants)
        numbers = self._numbers(node, inputs)
        return Call(
            node.op,
            self._thread,
            self._origin._replace(scope=module_of(node) or node.name),
            inputs=lambda: inputs,
            outputs=functools.partial(self._outputs, node),
            model_inputs=self._model_inputs,
            name=node.name,
            layers=node.layers,
            kind=description.kind,
            arguments={**description.arguments, **({"constants": numbers} if numbers else {})},
            rounds_to=_rounding(node, inputs),
        )

    def passed_over(self, reached: Node | None) -> Iterator[Node]:
        """Yield the nodes whose turn went by without their running, up to a node or else to the end."""
        for node in self._waiting:
            if node is reached:
                return
            if node.outputs and not (node.op == PARAMETER or node.is_a_cache or self._is_constant(node)):
                yield node
        if reached:
            raise DbgextError(f"a {reached.op} node of OpenVINO ran out of its turn")

    def needs_no_running(self, node: Node) -> bool:
        """Return whether a node's outputs are empty, or lie in its inputs' memory."""
        inputs, outputs = (
            [found.view for each in self._tensors(edges) if (found := self._operand(each, 0)).view]
            for edges in (node.inputs, node.outputs)
        )
        moves = self.compiled.describe(node).kind in MOVES
        return node.op == READS_STATE or all(
            not made.size or (moves and any(_overlap(made, each) for each in inputs)) for made in outputs
        )

    def unmade_results(self) -> list[Operand]:
        """Return the outputs that are constants or inputs."""
        edges = (
            (each.inputs[0], label)
            for each, label in self.compiled.labels.items()
            if each.address in self.graph.nodes
        )
        return [
            self._operand(edge, 0)._replace(labels=(label,), is_foreign=True)
            for edge, label in edges
            if edge.parent not in self.reported
        ]


def _rounding(node: Node, inputs: list[Operand]) -> str | None:
    """Return "int8" for the nodes that by default quantise a float input, or their cache."""
    kinds = [each.view.dtype.kind for each in inputs[:2] if each.view]
    is_compressed = node.op.startswith("FullyConnected") and kinds in (["float", "int"], ["float", "uint"])
    return "int8" if is_compressed or node.op.endswith("WithKVCache") else None
