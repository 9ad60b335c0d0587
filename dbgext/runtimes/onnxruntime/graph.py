"""A running graph's kernels, nodes and values, in structures that no installed header describes."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from dbgext.native.process import Process
from dbgext.native.stl import STRING_SIZE, read_string, unordered_map_items, vector_items
from dbgext.runtimes.onnxruntime import VALUE_SIZE, VALUE_TYPE
from dbgext.runtimes.onnxruntime.attributes import read_attributes
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_STEP_NODE_INDEX = 8
_KERNEL_INFO = 8
_INFO_NODE, _INFO_CONSTANTS = 8, 32
_NODE_NAME, _NODE_OP, _NODE_DOMAIN = 8, 40, 72
_OUTPUT_DEFS, _IMPLICIT_DEFS = 48, 72  # from the input definitions
_VERSION = -52  # likewise
_FRAME_INDEX_INFO, _FRAME_VALUES = 8, 16
_CONTEXT = "8xQQ16xiii"  # frame, kernel, and where its inputs, implicit inputs and outputs start
_MAX_ITEMS = 1 << 24
_MAX_VERSION = 1000


class Argument(NamedTuple):
    slot: int
    value: int  # its number in the frame
    definition: int  # its NodeArg


class Node(NamedTuple):
    kernel: int
    name: str
    op: str
    domain: str
    inputs: list[Argument]  # also those that its subgraphs take; absent ones are left out
    outputs: list[Argument]


class Layout(NamedTuple):
    """The offsets that move between releases."""

    frame: int  # in the StreamExecutionContext
    kernels: int  # in the SessionState
    definitions: int = 0  # in a Node
    starts: int = 0  # in the NodeIndexInfo
    name: int = 0  # in a NodeArg
    fetches: int = 0  # in the frame


def _search(what: str, offsets: Iterable[int], fits: Callable[[int], bool]) -> int:
    for offset in offsets:
        with contextlib.suppress(DbgextError, IndexError):
            if fits(offset):
                return offset
    raise DbgextError(what)


def _inlined_items(memory: Memory, address: int, item_size: int) -> range:
    """Abseil's InlinedVector: the size and an "on the heap" bit, then the items or a pointer to them."""
    tagged, heap = memory.unpack("QQ", address)
    if tagged >> 1 > _MAX_ITEMS:
        raise DbgextError("the frame's tables are garbage")
    start = heap if tagged & 1 else address + 8
    return range(start, start + (tagged >> 1) * item_size, item_size)


def _numbers(memory: Memory, items: range, code: str) -> tuple[int, ...]:
    return memory.unpack(f"{len(items)}{code}", items.start) if items else ()


def _pointers(memory: Memory, vector: int) -> tuple[int, ...]:
    return _numbers(memory, vector_items(memory, vector, 8), "Q")


def _node_of(memory: Memory, kernel: int) -> int:
    return memory.pointer(memory.pointer(kernel + _KERNEL_INFO) + _INFO_NODE)


def _name_at(memory: Memory, address: int) -> str:
    return read_string(memory, memory.pointer(address) & ~3)  # protobuf tags the pointer


def node_index(memory: Memory, step: int) -> int:
    """Of a LaunchKernelStep."""
    return memory.pointer(step + _STEP_NODE_INDEX)


def partial_layout(process: Process, context: int, index: int) -> Layout:
    """Enough to find the kernel that is about to be launched."""
    memory, session = process.memory, process.memory.pointer(context)

    def holds_kernels(offset: int) -> bool:
        kernel = memory.pointer(vector_items(memory, session + offset, 8)[index])
        return bool(process.class_at(kernel)) and memory.pointer(_node_of(memory, kernel)) == index

    def is_frame(offset: int) -> bool:
        return process.class_at(context + offset) == "onnxruntime::ExecutionFrame"

    return Layout(
        _search("execution frame", range(8, 64, 8), is_frame),
        _search("table of kernels", range(0, 1024, 8), holds_kernels),
    )


def full_layout(process: Process, layout: Layout, context: int, kernel_context: int) -> Layout:
    """On entry to a kernel. Its context holds what the offsets must lead to, which verifies them."""
    memory = process.memory
    frame, kernel, inputs, implicit, outputs = memory.unpack(_CONTEXT, kernel_context)
    if frame != context + layout.frame:
        raise DbgextError("kernel context")
    node, index_info = _node_of(memory, kernel), memory.pointer(frame + _FRAME_INDEX_INFO)

    def holds_definitions(offset: int) -> bool:
        counts = _numbers(memory, vector_items(memory, node + offset + 24, 4), "i")
        return (
            len(_pointers(memory, node + offset)) == sum(counts) == implicit - inputs
            and len(_pointers(memory, node + offset + _IMPLICIT_DEFS)) == outputs - implicit
            and process.class_at(_pointers(memory, node + offset + _OUTPUT_DEFS)[0] + 8) is not None
        )

    def holds_starts(offset: int) -> bool:
        starts = _inlined_items(memory, index_info + offset, 4)
        place = memory.pointer(node) - memory.pointer(index_info + offset - 8)
        return place >= 0 and memory.integer(starts[place], 4) == inputs

    layout = layout._replace(
        definitions=_search("list of a node's outputs", range(104, 320, 8), holds_definitions),
        starts=_search("index of values", range(32, 128, 8), holds_starts),
    )
    graph = Graph(process, layout, context)
    found = graph.node(memory.pointer(node))
    if found.kernel != kernel or not found.op.isprintable() or not found.op or not found.outputs:
        raise DbgextError("node")
    output = found.outputs[0].definition
    count = len(_inlined_items(memory, frame + _FRAME_VALUES, VALUE_SIZE))

    def holds_fetches(offset: int) -> bool:
        fetches = _numbers(memory, _inlined_items(memory, frame + offset, 4), "i")
        return memory.pointer(frame + offset - 8) == count and all(0 <= each < count for each in fetches)

    layout = layout._replace(
        name=_search("tensor name", range(24, 96, 8), lambda offset: bool(_name_at(memory, output + offset))),
        fetches=_search("list of a graph's outputs", range(56, 136, 8), holds_fetches),
    )
    fetches = Graph(process, layout, context).fetches  # a constant among them has been copied
    for value, tensor in graph.constants(found).items():
        if value not in fetches and memory.pointer(graph.value(value)) != tensor:
            raise DbgextError("table of constants")
    return layout


class Graph:
    """Valid for one execution. Nothing outlives that, since a new session may get an old one's addresses."""

    def __init__(self, process: Process, layout: Layout, context: int) -> None:
        self.process = process
        self._memory = memory = process.memory
        self._layout = layout
        self._kernels = _pointers(memory, memory.pointer(context) + layout.kernels)
        self._frame = context + layout.frame
        self._nodes: dict[int, Node] = {}

    @functools.cached_property
    def _tables(self) -> tuple[tuple[int, ...], int, tuple[int, ...]]:
        """Every node's values in a row; the lowest node index; and where in that row each node starts."""
        memory = self._memory
        info = memory.pointer(self._frame + _FRAME_INDEX_INFO)
        values, starts = (_inlined_items(memory, info + each, 4) for each in (0, self._layout.starts))
        lowest = memory.pointer(info + self._layout.starts - 8)
        return _numbers(memory, values, "i"), lowest, _numbers(memory, starts, "i")

    @functools.cached_property
    def _values(self) -> range:
        return _inlined_items(self._memory, self._frame + _FRAME_VALUES, VALUE_SIZE)

    def kernel(self, index: int) -> int:
        return self._kernels[index]

    def node(self, index: int) -> Node:
        if index not in self._nodes:
            self._nodes[index] = self._read_node(index)
        return self._nodes[index]

    def nodes(self) -> list[Node]:
        return [self.node(index) for index, kernel in enumerate(self._kernels) if kernel]

    def _read_node(self, index: int) -> Node:
        memory, (values, lowest, starts) = self._memory, self._tables
        node = _node_of(memory, self._kernels[index])
        if memory.pointer(node) != index:
            raise DbgextError("a kernel does not belong to its node")
        lists = node + self._layout.definitions
        inputs = _pointers(memory, lists) + _pointers(memory, lists + _IMPLICIT_DEFS)
        outputs, start = _pointers(memory, lists + _OUTPUT_DEFS), starts[index - lowest]

        def present(definitions: tuple[int, ...], first: int) -> list[Argument]:
            found = zip(itertools.count(), values[first : first + len(definitions)], definitions)
            return [each for each in map(Argument._make, found) if each.value >= 0]

        name, op, domain = (read_string(memory, node + at) for at in (_NODE_NAME, _NODE_OP, _NODE_DOMAIN))
        arguments = present(inputs, start), present(outputs, start + len(inputs))
        return Node(self._kernels[index], name, op, domain, *arguments)

    def value(self, number: int) -> int:
        """The address of an OrtValue."""
        return self._values[number]

    def is_set(self, argument: Argument) -> bool:
        """Not for an optional value that is none, nor for weights that a kernel has packed for itself."""
        return self._memory.pointer(self.value(argument.value)) != 0

    def is_released(self, argument: Argument) -> bool:
        """A weight that a kernel has packed for itself has no type, unlike an optional value that is none."""
        return self._memory.pointer(self.value(argument.value) + VALUE_TYPE) == 0

    def tensor_of(self, argument: Argument) -> tuple[int, int]:
        """The addresses of its Tensor and of that one's data, which a subgraph's value shares."""
        tensor = self._memory.pointer(self.value(argument.value))
        return tensor, self._memory.pointer(tensor) if tensor else 0

    @functools.cached_property
    def fetches(self) -> dict[int, list[int]]:
        """The values that the caller asked for, each with its places in the request."""
        items = _inlined_items(self._memory, self._frame + self._layout.fetches, 4)
        found: dict[int, list[int]] = {}
        for place, value in enumerate(_numbers(self._memory, items, "i")):
            found.setdefault(value, []).append(place)
        return found

    def arguments_of(self, node: Node) -> dict[str, Any]:
        """Its attributes, its domain, and the opset that brought in this version of its operator."""
        memory = self._memory
        lists = _node_of(memory, node.kernel) + self._layout.definitions
        key = "onnxruntime provider", self._layout
        if key not in self.process.cache:
            self.process.cache[key] = _search(
                "table of attributes",
                range(96, 400, 8),
                lambda offset: read_string(memory, lists + offset).endswith("ExecutionProvider"),
            )
        version = memory.integer(lists + _VERSION, 4)
        attributes = read_attributes(self.process, lists + self.process.cache[key] + STRING_SIZE)
        return {**attributes, "domain": node.domain, "opset": version if 0 < version < _MAX_VERSION else None}

    def name_of(self, argument: Argument) -> str:
        return _name_at(self._memory, argument.definition + self._layout.name)

    def constants(self, node: Node) -> dict[int, int]:
        """The whole graph's, which every kernel refers to: each value's number and its Tensor."""
        table = self._memory.pointer(self._memory.pointer(node.kernel + _KERNEL_INFO) + _INFO_CONSTANTS)
        found = dict(self._memory.unpack("i4xQ", item) for item in unordered_map_items(self._memory, table))
        if not all(0 <= number < len(self._values) for number in found):
            raise DbgextError("table of constants")
        return found
