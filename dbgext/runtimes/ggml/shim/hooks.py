"""ShimHooks: follows ggml's graphs from the shim's events."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

from dbgext.capture.feed import FunctionFeed, OnReturn
from dbgext.capture.sources.shim.writer import Writer
from dbgext.native.stack import argument
from dbgext.native.threads import ThreadState
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.computations import Computations
from dbgext.runtimes.ggml.devices import DeviceGraphs
from dbgext.support.errors import DbgextError


class ReturnsFeed(FunctionFeed):
    """The shim reports the return of each function that it reported."""

    def __init__(self, writer: Writer) -> None:
        super().__init__(writer)
        self._writer = writer
        self._pending: defaultdict[int, list[list[OnReturn]]] = defaultdict(list)  # by thread
        self._return_addresses: tuple[int, ...] = ()

    def begin_step(self, thread: ThreadState, by_user: bool = False) -> bool:
        super().begin_step(thread)
        self._writer.new_step(self.step)
        return False

    def called(self, thread: ThreadState, return_addresses: tuple[int, ...]) -> None:
        self._pending[thread.id].append([])
        self._return_addresses = return_addresses

    def callers(self, thread: ThreadState) -> Iterable[int]:
        return self._writer.process.callers(self._return_addresses)

    def on_return(self, thread: ThreadState, action: OnReturn) -> None:
        self._pending[thread.id][-1].append(action)

    def returned(self, thread: ThreadState) -> None:
        for action in reversed(self._pending[thread.id].pop()):
            action(thread, True)
        if not self._pending[thread.id]:
            del self._pending[thread.id]


class ShimHooks(Computations):
    def __init__(self, feed: ReturnsFeed, writer: Writer) -> None:
        super().__init__(feed, writer.process)
        self._writer = writer
        self._devices = DeviceGraphs(feed, writer.process)
        self._pieces: dict[int, Iterator[int]] = {}  # by thread

    def tensor_set(self, thread: ThreadState) -> None:
        if not ggml.device_of(
            self._process, ggml.read_node(self._process, argument(self._process, thread, 1))
        ):
            self.repacked.setting(thread)

    def backend_graph(self, thread: ThreadState) -> int:
        """Gives the end of the first piece to compute, or 0 for the whole graph unseen."""
        backend, graph, has_views = (argument(self._process, thread, number) for number in range(3))
        self._process.refresh_modules()
        module = self._process.module_at(self._process.memory.pointer(backend + 8))
        name = module.name if module else "an unknown library"
        device = ggml.OTHER_BACK_ENDS.match(name)
        if not (has_views and (device or name.startswith("libggml-blas"))):
            raise DbgextError(f"a part of the graph ran on the back end of {name}")
        self._pieces[thread.id] = (
            self._device_pieces(thread, graph, device[1]) if device else self._blas_pieces(thread, graph)
        )
        self._feed.on_return(thread, self._pieces_ended)
        return self.piece(thread)

    def piece(self, thread: ThreadState) -> int:
        end = next(self._pieces[thread.id], 0)
        if not end:
            del self._pieces[thread.id]
        return end

    def _pieces_ended(self, thread: ThreadState, returned: bool) -> bool:
        if self._pieces.pop(thread.id, None):
            self._writer.missed("a part of the graph failed on its back end")
        return False

    def _blas_pieces(self, thread: ThreadState, address: int) -> Iterator[int]:
        """This back end fuses nothing, so it computes a node alone just as it would among others."""
        work, _ = self.begin(thread, address)
        for position, (_, end) in enumerate(work.graph.ranges(work.nodes) if work.nodes else []):
            self.enter(thread, work, position, 1, "blas")
            yield end
        self.advance(thread, work, len(work.nodes))

    def _device_pieces(self, thread: ThreadState, address: int, device: str) -> Iterator[int]:
        work, _ = self.begin(thread, address)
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
