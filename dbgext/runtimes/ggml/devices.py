"""Tracing a back end that has its own memory: it computes a graph in pieces, and copies out their tensors."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field

from dbgext.capture.calls import Origin
from dbgext.capture.feed import CallFeed
from dbgext.native.process import Process
from dbgext.native.threads import ThreadState
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.calls import Graph, Step
from dbgext.runtimes.ggml.pieces import Piece, pieces_of
from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.memory import Memory

# Each device buffer gets addresses that no process has, since those of two buffers may be the same.
_DEVICE_SPACE, _BUFFER_SPACE = 1 << 62, 1 << 48
_REMARK = (
    "tensors on the {} back end were copied by ggml, which computed each graph in pieces; the usual fusions "
    "were kept, and any other was undone"
)


class _Copy(Memory):
    """One range of a device's memory, as it was copied into the process."""

    def __init__(self, memory: Memory, low: int, size: int, at: int) -> None:
        self._memory, self._low, self._size, self._at = memory, low, size, at

    def read_into(self, address: int, buffer: memoryview) -> None:
        if not 0 <= address - self._low <= self._size - len(buffer):
            raise UnreadableMemory(address)
        self._memory.read_into(self._at + address - self._low, buffer)


@dataclass
class _Copies:
    """Of one piece. By the address of a node's header: where its copy starts in the scratch, and its size."""

    before: dict[int, tuple[int, int]] = field(default_factory=dict)
    after: dict[int, tuple[int, int]] = field(default_factory=dict)
    size: int = 0


@dataclass
class Work:
    graph: Graph
    origin: Origin
    step: Step
    device: str
    pieces: list[tuple[Piece, _Copies]]
    base: int = 0  # the address of the scratch
    done: int = 0

    @property
    def ranges(self) -> list[tuple[int, int]]:
        """Of each piece, in the graph's list of nodes."""
        return self.graph.ranges([each.end for each, _ in self.pieces])


class DeviceGraphs:
    def __init__(self, feed: CallFeed, process: Process) -> None:
        self._feed, self._process = feed, process
        self._buffers: dict[int, int] = {}
        self._devices: set[str] = set()

    def _size(self, node: Node) -> int:
        with contextlib.suppress(DbgextError):  # its record will say why
            if ggml.device_of(self._process, node):
                low, high = ggml.layout_of(self._process, node).byte_range()
                return high - low
        return 0

    def _plan(self, graph: Graph, piece: Piece) -> _Copies:
        copies, own = _Copies(), {node.address for node in piece.nodes}
        sources = [each for node in piece.nodes for each in graph.sources_from_outside(node, own)]
        results = [*(group[-1] for group in piece.groups), *piece.parts]
        for table, nodes in ((copies.before, sources), (copies.after, results)):
            for node in nodes:
                if node.address not in table and (size := self._size(node)):
                    table[node.address] = copies.size, size
                    copies.size += size
        return copies

    def plan(self, graph: Graph, origin: Origin, step: Step, device: str) -> Work:
        pieces = [(piece, self._plan(graph, piece)) for piece in pieces_of(graph, set(step.outputs), device)]
        if pieces and device not in self._devices:
            self._devices.add(device)
            self._feed.sink.remark(_REMARK.format(device))
        return Work(graph, origin, step, device, pieces)

    def _copied(self, work: Work, node: Node, owner: Node, place: tuple[int, int]) -> tuple[Node, Memory]:
        """`owner` is the node whose copy holds it."""
        shift = _DEVICE_SPACE + _BUFFER_SPACE * self._buffers.setdefault(node.buffer, len(self._buffers))
        start, size = place
        memory = _Copy(self._process.memory, shift + owner.data, size, work.base + start)
        return node._replace(data=shift + node.data, buffer=0, extra=0), memory

    def report_piece(self, thread: ThreadState, work: Work) -> bool:
        """Once the next piece has been computed, and its copies lie in the scratch."""
        stop = False
        graph, (piece, copies) = work.graph, work.pieces[work.done]
        work.done += 1

        def located(node: Node, is_output: bool) -> tuple[Node, Memory | None]:
            if not is_output and node.address in copies.before:
                return self._copied(work, node, node, copies.before[node.address])
            owner = node if is_output else graph.base_of(node)
            if owner.address in copies.after:
                return self._copied(work, node, owner, copies.after[owner.address])
            return node, None

        graph.located = located
        for group in piece.groups:
            call = graph.call(group, thread.id, work.origin, work.step, work.device, piece.parts)
            stop |= self._feed.enter(thread, call, work.step.number)
            stop |= self._feed.leave(thread, call)
        return stop
