"""Cutting a device's graph into pieces, between which its tensors can be copied.

A back end fuses only nodes that it is given together, so those that ggml's are known to fuse stay together.
CUDA's fusions are known one by one, and those of the other back ends by the pairs that they are made of.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dbgext.runtimes.ggml import Node, cuda_fusions
from dbgext.runtimes.ggml.calls import Graph

_GATES = "REGLU GEGLU SWIGLU SWIGLU_OAI"
# Each operator, and those that may be fused with it if they come next and read its result.
_FUSED_WITH = {
    op: followers.split()
    for op, followers in {
        "RMS_NORM": "MUL", "NORM": "MUL", "MUL": "ADD ROPE", "ROPE": "SET_ROWS", "ADD": "ADD RMS_NORM",
        "MUL_MAT": f"ADD {_GATES}", "MUL_MAT_ID": f"ADD_ID MUL {_GATES}", "ADD_ID": "MUL", "SSM_CONV": "SILU",
    }.items()
}  # fmt: skip


class Piece(NamedTuple):
    groups: list[list[Node]]  # each is one operator, whose last node's result outlasts the piece
    end: Node  # its last node, or a view after that which belongs to a fusion
    parts: tuple[Node, ...] = ()  # views of inner results that outlast it too; then it has one group

    @property
    def nodes(self) -> list[Node]:
        return [node for group in self.groups for node in group]


def _is_fused(graph: Graph, node: Node, following: list[Node]) -> bool:
    reader = following[0]
    if len(following) > 1 and graph.op(node) == graph.op(reader) and graph.op(following[1]) in _GATES.split():
        reader = following[1]  # the two products of a gated unit
    reads_it = node.address in (each.address for each in graph.bases_of_sources(reader))
    return reads_it and graph.op(reader) in _FUSED_WITH.get(graph.op(node), ())


def _is_overwritten(node: Node, later: list[Node]) -> bool:
    """The allocator gives a node's memory to another only after its last reader, and often to that one."""

    def end(each: Node) -> int:
        return each.data + max(size * stride for size, stride in zip(each.sizes, each.byte_strides))

    return any(
        each.buffer == node.buffer and each.data < end(node) and node.data < end(each) for each in later
    )


def _parts(graph: Graph, run: list[Node], readers: list[Node]) -> Iterator[Node]:
    """Yield the views through which others read the results that a fusion writes only in part."""
    own = {node.address for node in run}
    for place, node in enumerate(run[:-1]):
        if graph.op(node) in cuda_fusions.PARTLY_WRITTEN and not _is_overwritten(node, run[place + 1 :]):
            # The experts may be on another back end, so the fusion's own use of their ids counts too.
            others = [each for each in readers if each.address not in own or graph.op(node) == "ARGSORT"]
            sources = (each for reader in others for each in graph.sources_from_outside(reader, set()))
            yield from dict.fromkeys(each for each in sources if graph.base_of(each) == node)


def _cuda_pieces(graph: Graph, step_outputs: set[int]) -> list[Piece]:
    """No cut falls inside any run that may be fused."""
    nodes, readers = graph.computing_nodes(), defaultdict[int, set[int]](set)
    for node in nodes:
        for base in graph.bases_of_sources(node):
            readers[base.address].add(node.address)
    joined = {node.address for run in cuda_fusions.fusions(graph, readers, step_outputs) for node in run[:-1]}
    computing, pieces, run = {node.address: node for node in nodes}, [], []
    for node in graph.nodes:
        run += [node] if node.address in computing else []
        if run and node.address not in joined:
            read_by = [computing[at] for at in sorted({at for each in run for at in readers[each.address]})]
            pieces.append(Piece([run], node, tuple(_parts(graph, run, read_by))))
            run = []
    return pieces


def pieces_of(graph: Graph, step_outputs: set[int], device: str) -> list[Piece]:
    if device in cuda_fusions.BACK_ENDS:
        return _cuda_pieces(graph, step_outputs)
    nodes = graph.computing_nodes()
    readers = Counter(base.address for node in nodes for base in graph.bases_of_sources(node))
    runs: list[list[Node]] = [[]]
    for place, node in enumerate(nodes):
        runs[-1].append(node)
        if not ((following := nodes[place + 1 : place + 3]) and _is_fused(graph, node, following)):
            runs.append([])
    pieces = []
    for run in filter(None, runs):
        groups: list[list[Node]] = [[]]
        for place, node in enumerate(run):
            groups[-1].append(node)
            is_needed = readers[node.address] > 1 or node.address in step_outputs  # so it is surely written
            if is_needed and node is not run[-1] and not _is_overwritten(node, run[place + 1 :]):
                groups.append([])
        pieces.append(Piece(groups, run[-1]))
    return pieces
