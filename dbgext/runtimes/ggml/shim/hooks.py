"""The debugger's hooks for ggml, driven by the shim's events in place of breakpoints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple, cast

from dbgext.capture.sources.shim.process import native_frames
from dbgext.capture.sources.shim.writer import Writer
from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.control.returns import OnLeave
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Thread
from dbgext.native.arguments import REGISTERS
from dbgext.native.stack import Frame, argument
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.hooks import Hooks
from dbgext.support.errors import DbgextError


class ShimThread(NamedTuple):
    """A thread on entry to one of ggml's functions."""

    id: int
    pointer: int
    arguments: tuple[int, ...]
    frames: list[Frame]

    def register(self, name: str) -> int:
        return self.pointer if name == "fs_base" else self.arguments[REGISTERS.index(name)]

    def outward(self) -> list[Frame]:
        return self.frames


class ReturnsFeed(OperatorFeed):
    """The shim reports the return of each function that it reported."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(cast(Lifecycle, None), writer)
        self._new_step = writer.new_step
        self._pending: defaultdict[int, list[list[OnLeave]]] = defaultdict(list)  # by thread

    def begin_step(self, thread: Thread, by_user: bool = False) -> bool:
        super().begin_step(thread)
        self._new_step(self.step)
        return False

    def called(self, thread: Thread) -> None:
        self._pending[thread.id].append([])

    def caller(self, thread: Thread) -> Frame | None:
        return cast(Frame, thread)

    def on_leave(self, thread: Thread, caller: Frame | None, action: OnLeave) -> None:
        self._pending[thread.id][-1].append(action)

    def returned(self, thread: Thread) -> None:
        for action in reversed(self._pending[thread.id].pop()):
            action(thread, True)
        if not self._pending[thread.id]:
            del self._pending[thread.id]


class ShimHooks(Hooks):
    def __init__(self, feed: ReturnsFeed, writer: Writer) -> None:
        super().__init__(feed, writer.process)
        self._writer = writer
        self._pieces: dict[int, Iterator[int]] = {}  # by thread
        self.python = self._origins.python
        self.scheduled, self.cpu_graph = self._scheduled, self._cpu_graph
        self.node, self.fused_node = self._node, self._fused_node

    def thread(self, words: tuple[int, ...]) -> Thread:
        """From an event's thread id, thread pointer, five arguments and return addresses."""
        frames = native_frames(self._writer.process, words[7:])
        return cast(Thread, ShimThread(words[0], words[1], words[2:7], frames))

    def tensor_set(self, thread: Thread) -> None:
        if not ggml.device_of(self.process, ggml.read_node(self.process, argument(self.process, thread, 1))):
            self._repacked.setting(thread)

    def backend_graph(self, thread: Thread) -> int:
        """Gives the end of the first piece to compute, or 0 for the whole graph unseen."""
        backend, graph, has_views = (argument(self.process, thread, number) for number in range(3))
        self.process.refresh_modules()
        module = self.process.module_at(self.process.memory.pointer(backend + 8))
        name = module.name if module else "an unknown library"
        device = ggml.OTHER_BACK_ENDS.match(name)
        if not (has_views and (device or name.startswith("libggml-blas"))):
            raise DbgextError(f"a part of the graph ran on the back end of {name}")
        self._pieces[thread.id] = (
            self._device_pieces(thread, graph, device[1]) if device else self._blas_pieces(thread, graph)
        )
        self.feed.on_leave(thread, None, self._pieces_ended)
        return self.piece(thread)

    def piece(self, thread: Thread) -> int:
        end = next(self._pieces[thread.id], 0)
        if not end:
            del self._pieces[thread.id]
        return end

    def _pieces_ended(self, thread: Thread, returned: bool) -> bool:
        if self._pieces.pop(thread.id, None):
            self.sink.missed("a part of the graph failed on its back end")
        return False

    def _blas_pieces(self, thread: Thread, address: int) -> Iterator[int]:
        """This back end fuses nothing, so it computes a node alone just as it would among others."""
        work, _ = self._begin(thread, address)
        for position, (_, end) in enumerate(work.graph.ranges(work.nodes) if work.nodes else []):
            self._enter(thread, work, position, 1, "blas")
            yield end
        self._advance(thread, work, len(work.nodes))

    def _device_pieces(self, thread: Thread, address: int, device: str) -> Iterator[int]:
        work, _ = self._begin(thread, address)
        if not self._writer.options.has_step(work.step.number):
            return
        copying, ask = (
            self._devices.plan(work.graph, work.origin, work.step, device),
            self._writer.channel.ask,
        )
        for (_, copies), (_, end) in zip(copying.pieces, copying.ranges):
            copying.base = ask(0, copies.size)
            for node, (_, size) in copies.before.items():
                ask(node, size)
            yield end
            for node, (_, size) in copies.after.items():
                ask(node, size)
            self._devices.report_piece(thread, copying)
