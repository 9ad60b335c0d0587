"""What a node computes: its arguments, and the operations and constants that were fused into it.

Each fused operation lists its `inputs`: a number is the node's input in that slot, and "#2" is the result of
operation 2. A node's own operation is #0, or #0 and #1 for a MulAdd, and its `post_ops` follow.
A Subgraph has only a `body`.
"""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from dbgext.operators.functions import UNREADABLE
from dbgext.runs.kinds import Kind
from dbgext.runtimes.openvino.graph import READS_STATE, RESULT, Node
from dbgext.runtimes.openvino.kinds import kind_of
from dbgext.runtimes.openvino.library import Unrecognised
from dbgext.runtimes.openvino.model import Model, Operation
from dbgext.support.errors import DbgextError
from dbgext.support.log import logger

_MODULE = re.compile(r"__module\.([^/]+)/")  # as PyTorch's front end names a layer
_MULTIPLY_AND_ADD = "MulAdd"
_TAKE_A_BIAS = (Kind.CONVOLUTION, Kind.MATMUL)
_ADDED_BY_THE_PLUGIN = ("Convert", "Reshape", "Unsqueeze")
_MERGED_TRANSPOSE = "_fake"  # ends the name of a Reorder that stands for a Transpose


class Description(NamedTuple):
    kind: Kind
    arguments: dict[str, Any]
    constants: list[Operation]  # further inputs, which have no edge


def module_of(node: Node) -> str | None:
    found = next(filter(None, map(_MODULE.match, (node.name, *node.layers))), None)
    return found and found[1]


class _Describer:
    def __init__(self, model: Model, node: Node) -> None:
        self._model, self._node = model, node
        self.constants: list[Operation] = []
        self._explained = set(self._layers_of(node))
        self._next_port = len(node.inputs)

    def _layers_of(self, node: Node) -> list[str]:
        """Return the names of the operations that a node is itself, without what was fused into it."""
        return list(node.layers[:2]) if node.op == _MULTIPLY_AND_ADD else [node.name]

    def _slot_for(self, constant: Operation) -> int:
        if constant not in self.constants:
            self.constants.append(constant)
        return len(self._node.inputs) + self.constants.index(constant)

    def subgraph(self, operation: Operation) -> dict[str, Any]:
        body, steps = operation.body, list[dict[str, Any]]()
        places: dict[Operation, int | str] = {each: slot for slot, each in enumerate(body.parameters)}
        if len(places) != len(self._node.inputs):
            raise Unrecognised("order of a subgraph's inputs")
        for each in body.in_order:
            if each.constant:
                places[each] = self._slot_for(each)
            elif each.op != RESULT and each not in places:
                places[each] = f"#{len(steps)}"
                several = {"outputs": each.output_count} if each.output_count > 1 else {}
                steps.append(
                    {
                        "op": each.op,
                        "inputs": [places[one] for one in each.inputs],
                        **each.attributes,
                        **several,
                    }
                )
        return {"body": steps, "results": [places[each.inputs[0]] for each in body.results]}

    def _source(self, given: Operation, number: int, has_edges: bool) -> int | str:
        if given.name in self._explained:
            return f"#{number}"
        if given.constant and not has_edges:
            return self._slot_for(given)
        self._next_port += 1
        return self._next_port - 1

    def _post_ops(self, own_ports: int, has_edges: bool) -> list[dict[str, Any]]:
        """`has_edges` says that their constants became inputs of the node, as in an elementwise one."""
        self._next_port, steps = own_ports, list[dict[str, Any]]()
        previous = len(self._layers_of(self._node)) - 1
        for node, name in ((fused, each) for fused in self._node.fused for each in self._layers_of(fused)):
            operation = self._model.by_name[name]
            if self._explained.isdisjoint(each.name for each in operation.inputs):
                break  # a layer in between, such as the scale of an integer product, is no post-operation
            op = operation.op if node.op == _MULTIPLY_AND_ADD else node.op  # SwishCPU's class is SwishNode
            inputs = [self._source(each, previous, has_edges) for each in operation.inputs]
            if inputs.count(f"#{previous}") != 1:
                raise Unrecognised("order of a node's post-operations")
            steps.append({"op": op, "inputs": inputs, **operation.attributes})
            self._explained.add(name)
            previous += 1
        return steps

    def _has_bias(self) -> bool:
        """Whether the Add behind a product became its third input, which leaves only a layer's name."""
        node = self._node
        fused = {name for each in node.fused for name in each.layers}
        added = self._model.by_name.get(next(iter(node.layers[1:]), ""))
        if (
            kind_of([node.op]) not in _TAKE_A_BIAS
            or added is None
            or added.op != "Add"
            or added.name in fused
        ):
            return False
        self._explained.add(added.name)
        return True

    def plain(self, operation: Operation) -> dict[str, Any]:
        node = self._node
        is_sum = node.op == _MULTIPLY_AND_ADD
        arguments = {} if is_sum else dict(operation.attributes)
        own_ports = len(operation.inputs) + (is_sum or self._has_bias())
        has_edges = self._model.library.bases(node.address).keys() & {"ov::intel_cpu::node::Eltwise"}
        if steps := self._post_ops(own_ports, bool(has_edges)):
            arguments["post_ops"] = steps
        others = [self._model.by_name.get(each) for each in node.layers if each not in self._explained]
        if others or self._next_port != len(node.inputs):
            arguments["also_fused"] = [each.op if each else UNREADABLE for each in others]
        return arguments


def describe(model: Model, node: Node) -> Description:
    """Whatever cannot be worked out is an argument that says so, which leaves the node without a function."""
    if node.op == "Reorder":
        if node.name.endswith(_MERGED_TRANSPOSE):
            return Description(Kind.REARRANGE, {"also_fused": ["Transpose"]}, [])
        return Description(Kind.COPY, {}, [])
    describer = _Describer(model, node)
    try:
        if node.op == "Subgraph":
            arguments = describer.subgraph(model.by_name[node.name])
            return Description(
                kind_of([each["op"] for each in arguments["body"]]), arguments, describer.constants
            )
        if node.op == READS_STATE or (node.op in _ADDED_BY_THE_PLUGIN and node.name not in model.by_name):
            arguments = {}
        else:
            arguments = describer.plain(model.by_name[node.name])
    except (DbgextError, KeyError):
        logger(__name__).exception("%s was not understood", node.name)
        return Description(kind_of([node.op]), {"others": UNREADABLE}, [])
    kind = kind_of([node.op])
    if kind in (Kind.ELEMENTWISE, Kind.ACTIVATION):
        kind = kind_of([node.op, *(each.op for each in node.fused)])
    return Description(kind, arguments, describer.constants)
