"""The nodes that OpenVINO's CPU plugin runs, after all its fusions.

The plugin is stripped but keeps RTTI. A step is one SyncInferRequest::infer, which leads to the compiled
model's graphs. Each class of node in those gets a breakpoint at its two virtual functions that execute it.
"""

from __future__ import annotations

import functools
import itertools
import re
from dataclasses import dataclass

from dbgext.capture.calls import Origin
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Thread
from dbgext.native.process import Module
from dbgext.native.rtti import vtables
from dbgext.native.stack import Frame, argument, innermost_frame
from dbgext.runtimes import openvino
from dbgext.runtimes.openvino.files import CORE
from dbgext.runtimes.openvino.graph import CONSTANT, PARAMETER, READS_STATE, RESULT, Graph, Node
from dbgext.runtimes.openvino.inference import Compiled, Inference, States
from dbgext.runtimes.openvino.library import FIRST_METHOD, Library, Unrecognised
from dbgext.runtimes.openvino.model import Model
from dbgext.support.errors import DbgextError
from dbgext.support.log import logger

_NODE, _REQUEST = "N2ov9intel_cpu4NodeE", "N2ov9intel_cpu16SyncInferRequestE"
_STARTS = r"_ZN2ov(12|18IAsync)InferRequest(5infer|11start_async)Ev"
# These plugins pass a request on to another device's.
_DELEGATES = re.compile(r"ov::(auto_plugin|autobatch_plugin|hetero|proxy)::")
_NODE_SLOTS, _REQUEST_SIZE = 96, 512
_HAVE_BODIES = ("If", "Loop", "TensorIterator")
_NEARLY_ALL = 0.75
_DOES_NOTHING = re.compile(rb"(\xf3\x0f\x1e\xfa)?\xf3?\xc3")  # the linker may share it with any function


def _executing_slots(module: Module) -> tuple[int, int]:
    """Return the slots of `execute` and `executeDynamicImpl`, two neighbours that nearly all override."""
    columns = itertools.zip_longest(*vtables(module, _NODE, _NODE_SLOTS).values())
    counts = [len(set(each)) for each in columns][FIRST_METHOD:]
    own = [slot for slot, count in enumerate(counts, FIRST_METHOD) if count >= _NEARLY_ALL * max(counts)]
    pairs = [(slot, slot + 1) for slot in own if slot + 1 in own]
    if len(pairs) != 1:
        raise Unrecognised("virtual functions that execute a node")
    return pairs[0]


@dataclass
class _Step:
    compiled: Compiled
    number: int
    origin: Origin
    states: States
    caller: Frame
    inference: Inference | None = None  # from the first node on, which tells the stream's graph
    node: Node | None = None  # that is running


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._slots: tuple[int, ...] = ()
        self._hooked: set[int] = set()
        self._compiled: dict[int, Compiled] = {}  # a later one may get the same address
        self._started_at: dict[int, Origin] = {}  # by request
        self._passed_on = Origin()  # of the latest request that a plugin such as AUTO got
        self._states: dict[int, States] = {}  # by request
        self._steps: dict[int, _Step] = {}  # by thread
        self._said: set[str] = set()

    def _unsupported(self, module: Module, error: DbgextError) -> DbgextError:
        lacking = (
            f"known {error.cause}" if isinstance(error, Unrecognised) else f"known layout ({error.cause})"
        )
        return self.unsupported("OpenVINO", openvino.version(module), lacking)

    def install(self, module: Module) -> None:
        if re.match(CORE, module.name):
            for symbol in module.matching(_STARTS):
                is_handle = "IAsync" not in symbol.name
                self.feed.break_at(symbol.address, functools.partial(self._starting, is_handle))
            return
        request = vtables(module, _REQUEST).get(_REQUEST)
        try:
            if not request:
                raise Unrecognised("RTTI for its requests")
            self._slots = _executing_slots(module)
        except Unrecognised as error:
            raise self._unsupported(module, error) from None
        self._hooked = set()
        self.feed.break_at(request[FIRST_METHOD], self._inferring)

    def _is_new(self, text: str) -> bool:
        is_new = text not in self._said
        self._said.add(text)
        return is_new

    def _starting(self, is_handle: bool, thread: Thread) -> bool:
        """Note the program's line, since another thread may do the work."""
        library, request = Library.of(self.process), argument(self.process, thread, 0)
        name = library.class_of(request := library.memory.pointer(request) if is_handle else request)
        origin = self._origins.of(thread, self.feed.callers(thread))
        if name.startswith("ov::intel_cpu::"):
            _, doer = library.member(request, _REQUEST_SIZE, "ov::intel_cpu::SyncInferRequest")
            self._started_at[doer] = origin if origin != Origin() else self._passed_on
        elif _DELEGATES.match(name):
            self._passed_on = origin if is_handle else self._passed_on
        elif name and self._is_new(name):
            cause = f"OpenVINO ran a model on another device than the CPU, through {name}"
            self.sink.refused(DbgextError(cause, "compile it for CPU to record it"))
        return False

    def _compiled_for(self, request: int) -> Compiled | None:
        library = Library.of(self.process)
        try:
            _, address = library.member(request, _REQUEST_SIZE, "ov::intel_cpu::CompiledModel")
            model = Model.compiled_as(library, address)
            if address not in self._compiled or self._compiled[address].model.name != model.name:
                self._compiled[address] = Compiled(library, address, model)
                self._hook_nodes(library, self._compiled[address].graphs[0])
            return self._compiled[address]
        except DbgextError as error:
            logger(__name__).exception("a compiled model was not understood")
            if self._is_new(error.cause):
                self.sink.refused(self._unsupported(library.core, error))
            return None

    def _hook_nodes(self, library: Library, graph: Graph) -> None:
        nodes = (each for each in graph.nodes.values() if each.op not in (CONSTANT, PARAMETER, RESULT))
        functions = {library.method(each.address, slot) for each in nodes for slot in self._slots}
        for address in functions - self._hooked:
            if not _DOES_NOTHING.match(library.memory.read(address, 8)):
                self.feed.break_at(address, self._executing)
        self._hooked |= functions

    def _inferring(self, thread: Thread) -> bool:
        request = argument(self.process, thread, 0)
        if (compiled := self._compiled_for(request)) is None:
            return False
        self.feed.on_leave(thread, caller := self.feed.caller(thread), self._inferred)
        assert caller
        self.sink.run_entered()
        stop = self.feed.begin_step(thread)
        origin, states = self._started_at.pop(request, Origin()), self._states.setdefault(request, {})
        self._steps[thread.id] = _Step(compiled, self.feed.step, origin, states, caller)
        return stop

    def _begin(self, thread: Thread, step: _Step, graph: Graph) -> Inference:
        """Finish when the graph returns to the request, since another thread may take it soon after."""
        step.inference = inference = Inference(step.compiled, graph, thread.id, step.origin, step.states)
        frames = innermost_frame(self.process, thread).outward()
        *_, request = itertools.takewhile(lambda each: each.sp < step.caller.sp, frames)
        self.feed.on_leave(
            thread, request, lambda at, returned: returned and self._finish(at, step, inference)
        )
        return inference

    def _report(self, thread: Thread, step: _Step, inference: Inference, node: Node) -> bool:
        call = inference.call(node)
        return self.feed.enter(thread, call, step.number) | self.feed.leave(thread, call)

    def _catch_up(self, thread: Thread, step: _Step, inference: Inference, reached: Node | None) -> bool:
        stop = False
        for node in inference.passed_over(reached):
            if not inference.needs_no_running(node):
                self.sink.missed(f"a {node.op} node of OpenVINO was not seen to run")
                inference.reported.add(node)
            else:
                stop |= self._report(thread, step, inference, node)
        return stop

    def _executing(self, thread: Thread) -> bool:
        step, address = self._steps.get(thread.id), argument(self.process, thread, 0)
        if step is None or step.node:  # a constant is being computed, or one node runs another
            return False
        graph = next((each for each in step.compiled.graphs if address in each.nodes), None)
        if graph is None or not (node := graph.nodes[address]).outputs or node.is_a_cache:
            return False
        if node.op in _HAVE_BODIES and self._is_new(node.op):
            self.sink.remark(f"the nodes inside OpenVINO's {node.op} are left out")
        inference = step.inference or self._begin(thread, step, graph)
        stop = self._catch_up(thread, step, inference, node)
        call = None if node.op == READS_STATE else inference.call(node)

        def left(thread: Thread, returned: bool) -> bool:
            step.node = None
            if call:
                return self.feed.leave(thread, call, returned)
            return returned and self._report(thread, step, inference, node)

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        step.node = node
        return (call is not None and self.feed.enter(thread, call, step.number)) or stop

    def _finish(self, thread: Thread, step: _Step, inference: Inference) -> bool:
        """Report the nodes that lead from the last ones that ran to the outputs and variables."""
        stop = self._catch_up(thread, step, inference, None)
        if results := inference.unmade_results():
            self.sink.results_seen(thread, step.number, results)
        return stop

    def _inferred(self, thread: Thread, returned: bool) -> bool:
        step, stop = self._steps.pop(thread.id), False
        if returned and step.inference is None:
            graph, *others = step.compiled.graphs
            if others or any(each.compiled is step.compiled for each in self._steps.values()):
                self.sink.missed("OpenVINO ran a model that computes nothing, on several streams or threads")
            else:
                stop = self._finish(
                    thread, step, Inference(step.compiled, graph, thread.id, step.origin, step.states)
                )
        self.sink.run_left()
        return stop
