"""ONNX Runtime's nodes, from one choke point.

The executor starts every kernel from LaunchKernelStep::Execute, which constant folding does not use. By the
time that returns, buffers may have been freed, so outputs are read where the kernel's Compute returns to.
That place, and the private offsets, are learned from the first kernel.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from dbgext.capture.calls import Call, Label, Operand, Origin, operand
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.process import Module
from dbgext.native.rtti import vtables
from dbgext.native.stack import Frame, argument
from dbgext.operators.functions import UNREADABLE
from dbgext.runs.graph import OUTPUT
from dbgext.runtimes import onnxruntime
from dbgext.runtimes.onnxruntime import LAUNCH_STEP, nchwc
from dbgext.runtimes.onnxruntime.graph import (
    Argument,
    Graph,
    Layout,
    Node,
    full_layout,
    node_index,
    partial_layout,
)
from dbgext.runtimes.onnxruntime.operators import kind_of, rounding_of
from dbgext.runtimes.onnxruntime.packed import PackedWeights
from dbgext.runtimes.onnxruntime.values import Passed, Values
from dbgext.support.errors import DbgextError
from dbgext.tensor.view import TensorView

_FRAME = "N11onnxruntime14ExecutionFrameE"
_DESTRUCTOR, _FIRST_METHOD = 0, 2  # vtable slots; the method is Execute for a step and Compute for a kernel


@dataclass
class _Execution:
    """One run of a graph or a subgraph."""

    graph: Graph
    values: Values
    depth: int
    step: int
    origin: Origin
    launched: set[int] = field(default_factory=set)
    blocks: nchwc.Blocks | None = None


def _labels(graph: Graph, value: int, name: str | None) -> tuple[Label, ...]:
    return tuple(Label(OUTPUT, name, place) for place in graph.fetches.get(value, ()))


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self.origins = Origins(process, self.sink)

    def install(self, module: Module) -> None:
        steps = vtables(module, LAUNCH_STEP).get(LAUNCH_STEP)
        frames = steps and vtables(module, _FRAME).get(_FRAME)
        if not (steps and frames):
            raise self.unsupported("ONNX Runtime", onnxruntime.version(module), "RTTI for LaunchKernelStep")
        _Library(self, module).start(steps[_FIRST_METHOD], frames[_DESTRUCTOR])


class _Library:
    """A process may hold two builds, each with offsets of its own."""

    def __init__(self, hooks: Hooks, module: Module) -> None:
        self._hooks = hooks
        self._feed, self._process, self._sink = hooks.feed, hooks.process, hooks.sink
        self._module = module
        self._breakpoints: list[Breakpoint] = []
        self._layout: Layout | None = None
        self._return: tuple[int, int] | None = None  # Compute's return address, and its depth in the stack
        self._executions: dict[int, _Execution] = {}  # by frame
        # For each kernel that a thread is in, the tensors that it may pass to a subgraph.
        self._open: dict[int, list[Passed]] = defaultdict(list)
        self._steps: dict[int, int] = {}  # by thread
        self._packed = PackedWeights(hooks.process)
        self._remarks: set[str] = set()

    def start(self, launch: int, frame_destructor: int) -> None:
        self._breakpoints += [
            self._feed.break_at(launch, self._launching),
            self._feed.break_at(frame_destructor, self._frame_ending),
        ]
        if self._sink.reads_weights:
            self._breakpoints += self._packed.hook(self._feed, self._module)

    def _refuse(self, error: DbgextError) -> bool:
        self._feed.lifecycle.remove(*self._breakpoints)
        version = onnxruntime.version(self._module)
        self._sink.refused(self._hooks.unsupported("ONNX Runtime", version, f"known {error.cause}"))
        return False

    def _launching(self, thread: Thread) -> bool:
        process = self._process
        step, context = (argument(process, thread, number) for number in (1, 2))  # after the result's address
        index, sp = node_index(process.memory, step), thread.register("sp")
        if self._return is None:
            return self._learn(thread, context, index, sp)
        address, distance = self._return
        return self._enter(thread, context, index, Frame(process, thread, address, sp - distance))

    def _learn(self, thread: Thread, context: int, index: int, sp: int) -> bool:
        """Follow this one kernel into its Compute."""
        process, launcher = self._process, thread.id
        try:
            layout = self._layout or partial_layout(process, context, index)
        except DbgextError as error:
            return self._refuse(error)
        kernel = Graph(process, layout, context).kernel(index)

        def computing(thread: Thread) -> bool:
            if thread.id != launcher:
                return False
            self._feed.lifecycle.remove(hook)
            caller = self._feed.caller(thread)
            try:
                if caller is None or argument(process, thread, 1) != kernel:
                    raise DbgextError("call of a kernel")
                self._layout = self._layout or full_layout(
                    process, layout, context, argument(process, thread, 2)
                )
            except DbgextError as error:
                return self._refuse(error)
            self._return = caller.pc, sp - caller.sp
            return self._enter(thread, context, index, caller)

        compute = process.memory.pointer(process.memory.pointer(kernel) + 8 * _FIRST_METHOD)
        hook: Breakpoint = self._feed.break_at(compute, computing)
        return False

    def _frame_ending(self, thread: Thread) -> bool:
        self._end(argument(self._process, thread, 0))
        return False

    def _end(self, frame: int) -> None:
        execution = self._executions.pop(frame, None)
        if execution and execution.depth == 0:
            self._sink.run_left()

    def _joins_midway(self, graph: Graph) -> bool:
        """The rest of a run that was under way on attaching is no step of its own."""
        made = (each for node in graph.nodes() for each in node.outputs)
        return self._feed.joined_late and not self._steps and any(map(graph.is_set, made))

    def _execution(self, thread: Thread, context: int, index: int) -> tuple[_Execution, bool]:
        assert self._layout
        frame, stop = context + self._layout.frame, False
        if frame in self._executions and index in self._executions[frame].launched:
            self._end(frame)  # this build has inlined the destructor
        if frame not in self._executions:
            origin = self._hooks.origins.of(thread, self._feed.callers(thread))
            graph = Graph(self._process, self._layout, context)
            depth = len(self._open[thread.id])
            if depth == 0:
                self._sink.run_entered()
                stop = not self._joins_midway(graph) and self._feed.begin_step(thread)
                self._steps[thread.id] = self._feed.step
            values = Values(graph, dict(self._open[thread.id][-1]) if depth else None)
            self._executions[frame] = _Execution(graph, values, depth, self._steps[thread.id], origin)
            if depth == 0 and (unmade := values.unmade_fetches()):
                self._sink.results_seen(thread, self._feed.step, self._given_back(graph, unmade))
        self._executions[frame].launched.add(index)
        return self._executions[frame], stop

    def _given_back(self, graph: Graph, values: list[int]) -> list[Operand]:
        """Return the outputs that are constants or inputs. Only a node that reads one tells its name."""
        read = {each.value: each for node in graph.nodes() for each in node.inputs}
        found = []
        for value in values:
            view = functools.partial(onnxruntime.value_view, self._process, graph.value(value))
            name = graph.name_of(read[value]) if value in read else None
            found.append(operand(0, view)._replace(labels=_labels(graph, value, name), is_foreign=True))
        return found

    def _remark_once(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            self._sink.remark(text)

    def _enter(self, thread: Thread, context: int, index: int, caller: Frame) -> bool:
        kernels = self._open[thread.id]
        if len(kernels) > self._sink.max_depth:
            self._remark_once(f"the nodes inside subgraphs are left out; --depth {len(kernels)} records them")
            return False
        execution, stop = self._execution(thread, context, index)
        node = execution.graph.node(index)
        call = self._call(thread, execution, node)

        def left(thread: Thread, returned: bool) -> bool:
            kernels.pop()
            if kernels and returned:  # a loop passes these on to its next turn
                results = (each for each in node.outputs if each.value in execution.graph.fetches)
                kernels[-1].update(execution.values.sources(results))
            if not returned and self._process.function_at(thread.register("pc")) != "__cxa_begin_catch":
                self._sink.missed(f"the end of a {node.op} node was not seen")
                self._return = None
            # Compute returns a Status, which is null for success.
            succeeded = returned and self._process.memory.pointer(thread.register("rax")) == 0
            return self._feed.leave(thread, call, succeeded)

        self._feed.on_leave(thread, caller, left)
        kernels.append(execution.values.sources(node.inputs) if len(kernels) < self._sink.max_depth else {})
        return self._feed.enter(thread, call, execution.step) or stop

    def _call(self, thread: Thread, execution: _Execution, node: Node) -> Call:
        graph = execution.graph
        name = node.name or next(map(graph.name_of, node.outputs), node.op)

        def operand_of(each: Argument) -> Operand:
            view = functools.partial(self._view, execution, node, each)
            found = (
                operand(each.slot, view)
                if graph.is_set(each)
                else self._packed.operand(node.kernel, each.slot)
            )
            identity, weight_name = execution.values.source(each)
            return found._replace(
                alias=graph.name_of(each),
                identity=identity,
                is_weight=weight_name is not None,
                weight_name=weight_name,
                labels=() if execution.depth else _labels(graph, each.value, graph.name_of(each)),
            )

        def inputs() -> list[Operand]:
            return [operand_of(each) for each in node.inputs if graph.is_set(each) or graph.is_released(each)]

        def model_inputs() -> list[Operand]:
            fed = (operand_of(each) for each in execution.values.newly_fed(node) if graph.is_set(each))
            return [each._replace(name=each.alias, alias=None) for each in fed]

        def outputs() -> list[Operand]:
            found = [operand_of(each) for each in node.outputs if graph.is_set(each)]
            if execution.blocks and not execution.blocks.agrees_with(node):
                self._refuse(DbgextError("NCHWc layout, so do not trust the blocked tensors of this run"))
            return found

        arguments = self._arguments(graph, node)
        kernel_class = (self._process.class_at(node.kernel) or "").partition("<")[0].rpartition("::")[2]
        return Call(
            node.op,
            thread.id,
            execution.origin._replace(scope=name),
            inputs=inputs,
            outputs=outputs,
            model_inputs=list if execution.depth else model_inputs,
            name=name,
            implementation=kernel_class or None,
            depth=execution.depth,
            kind=kind_of(node.op, node.domain, [each.slot for each in node.inputs], arguments),
            arguments=arguments,
            rounds_to=rounding_of(node.op, arguments),
        )

    def _arguments(self, graph: Graph, node: Node) -> dict[str, Any]:
        try:
            return graph.arguments_of(node)
        except DbgextError:
            self._remark_once("the attributes of some nodes cannot be read in this build of ONNX Runtime")
            return {"others": UNREADABLE}

    @functools.cached_property
    def _block_size(self) -> int:
        return nchwc.block_size(self._process, self._module)

    def _view(self, execution: _Execution, node: Node, argument: Argument) -> TensorView:
        view = onnxruntime.value_view(self._process, execution.graph.value(argument.value))
        if execution.blocks is None:
            has_blocks = any(each.domain == nchwc.DOMAIN for each in execution.graph.nodes())
            execution.blocks = nchwc.Blocks(execution.graph, self._block_size if has_blocks else 1)
        return execution.blocks.logical(node, argument, view)
