"""The graph that the CPU plugin runs. Its classes are private, so each member is found by what it holds."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.runtimes.openvino.library import Library, Unrecognised
from dbgext.runtimes.openvino.memories import MEMORY
from dbgext.support.errors import DbgextError

NODE = "ov::intel_cpu::Node"
CONSTANT, PARAMETER, RESULT = "Constant", "Parameter", "Result"
READS_STATE, WRITES_STATE = "ReadValue", "Assign"
_CACHE = "ov::intel_cpu::node::MemoryInputSDPA"
_EDGE_OWNER = "std::_Sp_counted_ptr_inplace<ov::intel_cpu::Edge,"
_NODE_SIZE, _EDGE_SIZE, _GRAPH_SIZE, _MODEL_SIZE = 1536, 128, 320, 1024
_VECTOR = 24
_MOST_STREAMS = 4096


class Edge(NamedTuple):
    parent: Node
    parent_port: int
    child: Node
    child_port: int
    memory_pointer: int  # where the edge points to its memory, which a state replaces as it runs


@dataclass(eq=False)
class Node:
    address: int
    name: str
    op: str
    layers: tuple[str, ...]  # of the model
    fused: list[Node]  # which run as its post-operations
    is_a_cache: bool  # a variable that attention keeps itself, so that its output has only a shape
    inputs: list[Edge] = field(default_factory=list)  # in the order of their ports
    outputs: list[Edge] = field(default_factory=list)


class _Layout(NamedTuple):
    fused: int
    layers: int
    parents: int
    name: int
    memory: int  # in an edge


def _is_a_list_of_edges(library: Library, vector: int) -> bool:
    first, end = library.memory.unpack("QQ", vector)
    return first < end and library.class_of(library.memory.pointer(first + 8)).startswith(_EDGE_OWNER)


def _strings(library: Library, node: int, offsets: range) -> dict[int, str]:
    """Return the strings that are not empty, by offset."""
    found = {}
    for offset in offsets:
        with contextlib.suppress(DbgextError):
            if text := library.string(node + offset):
                found[offset] = text
    return found


def _find_layout(library: Library, nodes: Sequence[int]) -> _Layout:
    """Work it out from a Result, which has one parent, no child, and itself as its only layer."""
    size = library.string_size
    for node in reversed(nodes):
        strings = _strings(library, node, range(8, _NODE_SIZE, 8))
        name = next((at for at in strings if strings.get(at + size) == RESULT), None)
        if name is None:
            continue
        for parents, _ in library.words(node, name):
            with contextlib.suppress(DbgextError, ValueError):
                if _is_a_list_of_edges(library, node + parents):
                    (edge,) = library.objects(node + parents)
                    layers = max(at for at in strings if at < parents)
                    shapes, _ = next(library.words(node + 8, layers))  # its input's, before the outputs'
                    return _Layout(
                        8 + shapes + 2 * _VECTOR,
                        layers,
                        parents,
                        name,
                        library.member(edge, _EDGE_SIZE, MEMORY)[0],
                    )
    raise Unrecognised("layout of a node")


class Graph:
    """One stream's copy of a compiled model."""

    def __init__(self, library: Library, addresses: Sequence[int]) -> None:
        self._library = library
        key = ("openvino layout",)
        if key not in library.process.cache:
            library.process.cache[key] = _find_layout(library, addresses)
        self._layout: _Layout = library.process.cache[key]
        self.nodes = {address: self._node(address) for address in addresses}  # in the order of running
        for node in self.nodes.values():
            edges = (self._edge(each, node) for each in library.objects(node.address + self._layout.parents))
            node.inputs = sorted(edges, key=lambda each: each.child_port)
            for edge in node.inputs:
                edge.parent.outputs.append(edge)
        for node in self.nodes.values():
            children = library.objects(node.address + self._layout.parents + _VECTOR)
            ports = [each.child_port for each in node.inputs]
            if len(children) != len(node.outputs) or ports != list(range(len(ports))):
                raise Unrecognised("layout of a node's edges")

    def _node(self, address: int) -> Node:
        library, layout = self._library, self._layout
        name, op, layers = (
            library.string(address + at)
            for at in (layout.name, layout.name + library.string_size, layout.layers)
        )
        fused = library.objects(address + layout.fused)
        if not all(NODE in library.bases(each) for each in fused):
            raise Unrecognised("place for a node's post-operations")
        named = dict.fromkeys(filter(None, [layers] if layers == name else layers.split(",")))
        return Node(
            address,
            name,
            op,
            tuple(named),
            [self._node(each) for each in fused],
            _CACHE in library.bases(address),
        )

    def _edge(self, address: int, child: Node) -> Edge:
        parent, _, owner, _, parent_port, child_port = self._library.memory.unpack("4Qii", address)
        if owner != child.address or parent not in self.nodes:
            raise Unrecognised("layout of an edge")
        return Edge(self.nodes[parent], parent_port, child, child_port, address + self._layout.memory)


def _deque_items(library: Library, deque: int) -> tuple[int, ...]:
    """Return the items of a deque whose items are so large that each has a block to itself."""
    blocks, count, first, block, _, start, end, last_block, _, finish = library.memory.unpack("10Q", deque)
    if not (blocks <= start < finish < blocks + 8 * count and count < _MOST_STREAMS):
        return ()
    items = library.memory.unpack(f"{(finish - start) // 8 + 1}Q", start)
    return items[:-1] if (items[0], first, items[-1], end) == (block, block, last_block, last_block) else ()


def nodes_by_stream(library: Library, compiled_model: int) -> list[tuple[int, ...]]:
    """Return the addresses of the nodes in each graph of a compiled model."""
    for offset, _ in library.words(compiled_model, _MODEL_SIZE):
        with contextlib.suppress(DbgextError):
            graphs = _deque_items(library, compiled_model + offset)
            found = [max(library.lists(each, _GRAPH_SIZE, NODE), key=len, default=()) for each in graphs]
            if any(found):
                return list(filter(None, found))
    raise Unrecognised("place for a compiled model's graphs")
