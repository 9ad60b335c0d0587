"""ggml's graph nodes, on the CPU and BLAS back ends; `devices.py` has the others.

All threads work on one node between two barriers. So when the first thread reaches a node, the one before
is complete, and no thread has yet begun to overwrite it.
"""

from __future__ import annotations

import contextlib
import functools
import math
from dataclasses import dataclass, field

from dbgext.capture.calls import Call, Operand, Origin
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.process import Module, Process
from dbgext.native.stack import argument
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml import Node
from dbgext.runtimes.ggml.calls import Graph, Step
from dbgext.runtimes.ggml.devices import DeviceGraphs
from dbgext.runtimes.ggml.repacked import SET_TENSOR, RepackedWeights
from dbgext.support.errors import DbgextError


@dataclass(eq=False)
class _Computation:
    """One back end's work on a graph, or on its part of a scheduled one."""

    graph: Graph
    thread: int
    origin: Origin
    step: Step
    nodes: list[Node]  # those that compute something
    positions: dict[int, int] = field(default_factory=dict)
    reached: int = 0
    call: Call | None = None
    products_left: int = 0  # the calls of cblas_sgemm that the open node has yet to make


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Process) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._repacked = RepackedWeights(process)
        self._devices = DeviceGraphs(feed, process)
        self._stripped_devices: set[str] = set()
        self._computations: list[_Computation] = []
        self._scheduled_steps: dict[int, Step] = {}  # by thread
        self._blas_computations: dict[int, _Computation] = {}  # likewise
        self._products: dict[int, Breakpoint] = {}  # at each library's cblas_sgemm

    def install(self, module: Module) -> None:
        self.hook(module, "ggml_backend_sched_graph_compute_async", self._scheduled)
        blas = self.hook(module, r"_ZL\d+ggml_backend_blas_graph_compute.*", self._blas_graph)
        if self.sink.reads_weights:
            self.hook(module, SET_TENSOR, self._repacked.setting)
        if not blas and module.name.startswith("libggml-blas"):
            self.sink.missed("the BLAS back end is stripped, so its nodes cannot be seen")
        if self.hook(module, "ggml_graph_compute", self._cpu_graph):
            self.hook(module, "ggml_compute_forward_rms_norm_mul_fused", self._fused_node)
            if not self.hook(module, "ggml_cpu_extra_compute_forward", self._node):
                raise self.unsupported("ggml", ggml.version(module), "ggml_cpu_extra_compute_forward")

    def other_module_loaded(self, module: Module) -> None:
        if found := ggml.OTHER_BACK_ENDS.match(module.name):
            computing = functools.partial(self._device_graph, found[1])
            if not self.hook(module, r"_ZL\d+ggml_backend_\w+_graph_computeP.*", computing):
                self._stripped_devices.add(found[1])

    def _device_graph(self, device: str, thread: Thread) -> bool:
        if self._devices.is_under_way(thread):
            return False
        if not self.sink.reads_weights:
            self.sink.missed(f"a part of the graph ran on the {device} back end")
            return False
        work, stop = self._begin(thread, argument(self.process, thread, 1))
        if not stop and self.sink.wants_step(work.step.number):
            self._devices.begin(thread, work.graph, work.origin, work.step, device)
        return stop

    def _begin_step(self, thread: Thread, graph: Graph) -> tuple[Step, bool]:
        stop = self.feed.begin_step(thread)
        return graph.as_step(self.feed.step), stop

    def _scheduled(self, thread: Thread) -> bool:
        graph, scheduler = Graph(self.process, argument(self.process, thread, 1), self._repacked), thread.id

        def ended() -> None:
            self._scheduled_steps.pop(scheduler, None)

        self.feed.follow_run(thread, ended)
        self._scheduled_steps[scheduler], stop = self._begin_step(thread, graph)
        if self._stripped_devices:
            for device in self._stripped_devices & {
                ggml.device_of(self.process, each) for each in graph.computing_nodes()
            }:
                self.sink.missed(f"the {device} back end is stripped, so its nodes cannot be seen")
        return stop

    def _begin(self, thread: Thread, address: int) -> tuple[_Computation, bool]:
        graph = Graph(self.process, address, self._repacked)
        origin = self._origins.of(thread, self.feed.caller(thread))
        step, stop = self._scheduled_steps.get(thread.id), False
        if step is None:
            self.feed.follow_run(thread, lambda: None)
            step, stop = self._begin_step(thread, graph)
        return _Computation(graph, thread.id, origin, step, graph.computing_nodes()), stop

    def _cpu_graph(self, thread: Thread) -> bool:
        work, stop = self._begin(thread, argument(self.process, thread, 0))
        work.positions = {node.address: position for position, node in enumerate(work.nodes)}
        self._computations.append(work)

        def left(thread: Thread, returned: bool) -> bool:
            self._computations.remove(work)
            return self._advance(thread, work, len(work.nodes))

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return stop

    def _advance(self, thread: Thread, work: _Computation, position: int) -> bool:
        """Finish the open node. Any node that ran unseen since may have overwritten it."""
        unseen = work.nodes[work.reached : position]
        for node in unseen:
            self.sink.missed(f"a {work.graph.op(node)} node did not pass the hooks")
        call, work.call = work.call, None
        if call is not None and unseen:
            call.outputs = lambda: [Operand(0, None, error="an unseen node may have overwritten it")]
        return call is not None and self.feed.leave(thread, call)

    def _reach(self, thread: Thread, address: int, count: int) -> bool:
        work = next((each for each in reversed(self._computations) if address in each.positions), None)
        if work is None or work.positions[address] < work.reached:  # another thread was here first
            return False
        return self._enter(thread, work, work.positions[address], count)

    def _enter(
        self, thread: Thread, work: _Computation, position: int, count: int, implementation: str | None = None
    ) -> bool:
        stop = self._advance(thread, work, position)
        work.reached = position + count
        nodes = work.nodes[position : work.reached]
        work.call = work.graph.call(nodes, work.thread, work.origin, work.step, implementation)
        return self.feed.enter(thread, work.call, work.step.number) or stop

    def _node(self, thread: Thread) -> bool:
        return self._reach(thread, argument(self.process, thread, 1), 1)

    def _fused_node(self, thread: Thread) -> bool:
        return self._reach(thread, argument(self.process, thread, 1), 2)

    def _blas_graph(self, thread: Thread) -> bool:
        """This back end has no function of its own for a node, but each begins with a call of cblas_sgemm."""
        work, stop = self._begin(thread, argument(self.process, thread, 1))
        if len(work.nodes) > 1 and not self._products:
            for module in self.process.modules:
                with contextlib.suppress(DbgextError):
                    if address := module.find("cblas_sgemm"):
                        self._products[address] = self.feed.break_at(address, self._multiplying)
        self._blas_computations[work.thread] = work

        def left(thread: Thread, returned: bool) -> bool:
            del self._blas_computations[work.thread]
            return self._advance(thread, work, len(work.nodes))

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return (bool(work.nodes) and self._enter_blas_node(thread, work)) or stop

    def _enter_blas_node(self, thread: Thread, work: _Computation) -> bool:
        work.products_left += math.prod(work.nodes[work.reached].sizes[2:])  # one for each matrix of a batch
        return self._enter(thread, work, work.reached, 1, "blas")

    def _multiplying(self, thread: Thread) -> bool:
        work = self._blas_computations.get(thread.id)
        if work is None:
            return False
        if len(self._products) > 1:  # the first is the one that ggml calls, and it may pass the call on
            first = self._products[thread.register("pc")]
            self.feed.lifecycle.remove(*(each for each in self._products.values() if each is not first))
            self._products = {thread.register("pc"): first}
        work.products_left -= 1
        return work.products_left < 0 and self._enter_blas_node(thread, work)
