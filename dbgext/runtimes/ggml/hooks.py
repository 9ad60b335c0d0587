"""The breakpoints in ggml's CPU, BLAS and device back ends."""

from __future__ import annotations

import contextlib
import functools
import math

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.process import Module
from dbgext.native.stack import argument
from dbgext.runtimes import ggml
from dbgext.runtimes.ggml.computations import Computation, Computations
from dbgext.runtimes.ggml.detours import DeviceDetours
from dbgext.runtimes.ggml.repacked import SET_TENSOR
from dbgext.support.errors import DbgextError


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._graphs = Computations(feed, process)
        self._devices = DeviceDetours(feed, process)
        self._stripped_devices: set[str] = set()
        self._blas_computations: dict[int, Computation] = {}  # by thread
        self._products: dict[int, Breakpoint] = {}  # at each library's cblas_sgemm

    def install(self, module: Module) -> None:
        self.hook(module, "ggml_backend_sched_graph_compute_async", self._scheduled)
        blas = self.hook(module, r"_ZL\d+ggml_backend_blas_graph_compute.*", self._blas_graph)
        if self.sink.reads_weights:
            self.hook(module, SET_TENSOR, self._graphs.repacked.setting)
        if not blas and module.name.startswith("libggml-blas"):
            self.sink.missed("the BLAS back end is stripped, so its nodes cannot be seen")
        if self.hook(module, "ggml_graph_compute", self._graphs.cpu_graph):
            self.hook(module, "ggml_compute_forward_rms_norm_mul_fused", self._graphs.fused_node)
            if not self.hook(module, "ggml_cpu_extra_compute_forward", self._graphs.node):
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
        work, stop = self._graphs.begin(thread, argument(self.process, thread, 1))
        if not stop and self.sink.wants_step(work.step.number):
            self._devices.begin(thread, work.graph, work.origin, work.step, device)
        return stop

    def _scheduled(self, thread: Thread) -> bool:
        graph, stop = self._graphs.scheduled(thread)
        if self._stripped_devices:
            used = {ggml.device_of(self.process, each) for each in graph.computing_nodes()}
            for device in self._stripped_devices & used:
                self.sink.missed(f"the {device} back end is stripped, so its nodes cannot be seen")
        return stop

    def _blas_graph(self, thread: Thread) -> bool:
        """This back end has no function of its own for a node, but each begins with a call of cblas_sgemm."""
        work, stop = self._graphs.begin(thread, argument(self.process, thread, 1))
        if len(work.nodes) > 1 and not self._products:
            for module in self.process.modules:
                with contextlib.suppress(DbgextError):
                    if address := module.find("cblas_sgemm"):
                        self._products[address] = self.feed.break_at(address, self._multiplying)
        self._blas_computations[work.thread] = work

        def left(thread: Thread, returned: bool) -> bool:
            del self._blas_computations[work.thread]
            return self._graphs.advance(thread, work, len(work.nodes))

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return (bool(work.nodes) and self._enter_blas_node(thread, work)) or stop

    def _enter_blas_node(self, thread: Thread, work: Computation) -> bool:
        work.products_left += math.prod(work.nodes[work.reached].sizes[2:])  # one for each matrix of a batch
        return self._graphs.enter(thread, work, work.reached, 1, "blas")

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
