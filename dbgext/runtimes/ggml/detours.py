"""DeviceDetours: has a thread under a debugger compute a device's graph in pieces, and copy their tensors."""

from __future__ import annotations

from dbgext.capture.calls import Origin
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.errands import Detour, Errand, Place, function_in, mark_of
from dbgext.debugger.hooks.feed import OperatorFeed
from dbgext.debugger.host.base import Thread
from dbgext.native.stack import argument
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.calls import Graph, Step
from dbgext.runtimes.ggml.devices import DeviceGraphs, Work

_GRAPH_BYTES = 512  # more than any ggml_cgraph


class DeviceDetours:
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        self._feed, self._process = feed, process
        self._graphs = DeviceGraphs(feed, process)
        self._work: dict[int, tuple[Work, Place, Detour]] = {}  # by thread
        self._has_breakpoint = False

    def is_under_way(self, thread: Thread) -> bool:
        return thread.id in self._work

    def begin(self, thread: Thread, graph: Graph, origin: Origin, step: Step, device: str) -> None:
        """On entry to the back end's own graph_compute."""
        process, compute, errand = self._process, thread.register("pc"), Errand()
        backend, whole = (argument(process, thread, number) for number in range(2))
        get, synchronize, view_of = (
            function_in(process, ggml.BASE_LIBRARY, f"ggml_{name}")
            for name in ("backend_tensor_get", "backend_synchronize", "graph_view")
        )
        work = self._graphs.plan(graph, origin, step, device)
        if not (pieces := work.pieces):
            return
        part, scratch = errand.reserve(_GRAPH_BYTES), errand.reserve(max(each.size for _, each in pieces))

        def copy(table: dict[int, tuple[int, int]]) -> None:
            for node, (start, size) in table.items():
                errand.call(get, node, Place(scratch.offset + start), 0, size)

        errand.call(synchronize, backend)
        for (_, copies), (start, end) in zip(pieces, work.ranges):
            copy(copies.before)
            errand.call(view_of, part, whole, start, end)
            errand.call(compute, backend, part, checked=True)
            errand.call(synchronize, backend)
            copy(copies.after)
            errand.call(mark_of(process))
        if not self._has_breakpoint:
            self._has_breakpoint = True
            self._feed.break_at(mark_of(process), self._marked)
        self._feed.on_leave(thread, self._feed.caller(thread), self._left)
        self._work[thread.id] = work, scratch, Detour(process, thread, errand, (backend, whole))

    def _left(self, thread: Thread, returned: bool) -> bool:
        work, _, _ = self._work.pop(thread.id, (None, None, None))
        if work and work.done < len(work.pieces):
            self._feed.sink.missed(f"a part of the graph ran unseen on the {work.device} back end, or failed")
        return False

    def _marked(self, thread: Thread) -> bool:
        if thread.id not in self._work:
            return False
        work, scratch, detour = self._work[thread.id]
        if work.base:
            return self._graphs.report_piece(thread, work)
        detour.adopt(base := argument(self._process, thread, 0))
        work.base = base + scratch.offset
        return False
