"""Paddle's operators: in the default (PIR) executor, the legacy executors, and dygraph."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Callable

from dbgext.hooks.eager import Modules, ModuleStyle, Position
from dbgext.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.hooks.origins import Origins, symbol_names
from dbgext.host.base import Thread
from dbgext.native.arguments import Passing, assign_words, parameter_types
from dbgext.native.facts import facts_for
from dbgext.native.process import Module, Process
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.stack import argument, innermost_frame
from dbgext.native.stl import read_string, vector_items
from dbgext.record.calls import Call, Operand, Origin, operand
from dbgext.record.fresh_inputs import FreshInputs
from dbgext.record.unwritten import Unwritten
from dbgext.runtimes import paddle
from dbgext.runtimes.paddle import graphs as paddle_graphs
from dbgext.runtimes.paddle.graphs import Tensors
from dbgext.values.adapter import NotAllocated

_FRAMEWORK = "_ZN6paddle9framework"
_RUNS = rf"{_FRAMEWORK}(14PirInterpreter|18ProgramInterpreter|13NaiveExecutor)3RunE.*"
_SELECT_KERNEL = "_ZNK3phi13KernelFactory24SelectKernelOrThrowError.*"
_LOADING = re.compile(r"AnalysisPredictor4Init|PassManager3Run")  # constant folding runs operators too
_CONTROL_FLOW = re.compile(r"RunInstructionBase|OperatorBase3Run")
_NO_KERNEL = "If|While|Yield|Builtin|Tuple|HasElements|Select|Assert|PyLayer"
# Not RunInstructionBase, which frees an instruction's dead tensors before it returns.
_INSTRUCTION_RUNS = rf"{_FRAMEWORK}\d+(?!{_NO_KERNEL})[A-Z]\w*Instruction3RunEv"
_OUTSIDE_KERNELS = {  # dygraph's own arithmetic: its name, and which arguments it reads and writes
    r"_ZN6paddle10imperative9TensorAddINS_6TensorEEE.*": ("accumulate_grad", (1, 0), 1),
    r"_ZN6paddle6Tensor5copy_E.*": ("copy_", (1,), 0),
}
_ONLY_LOOKS = re.compile(
    r"(pd_op\.)?(reshape|flatten|(un)?squeeze|transpose|(strided_)?slice|view_|as_strided|split)"
)
_OPTIMISER = re.compile(r"(pd_op\.)?(merged_)?(sgd|momentum|adam|adagrad|adadelta|rmsprop|lamb)")
_INSTRUCTION_NUMBER = 8
_MOVES_DATA_ONLY = re.compile(r"(pd_op\.)?(feed|fetch|fetch_v2|data|shadow_\w+)$")
# Outputs that a kernel allocates but, in some modes, never writes.
_UNWRITTEN = {"batch_norm": (3, 4, 5), "dropout": (1,), "empty": (0,), "empty_like": (0,)}
_UNWRITTEN_IN_LEGACY = re.compile(r"batch_norm (Saved|Reserve)|dropout Mask|empty |\w+ XShape")
_OPTIONAL_VALUE = 16  # paddle::optional aligns its storage for any type


def _passing(cxx_type: str) -> Passing:
    # A class that a kernel takes by value is a vector or a string, which goes by hidden pointer.
    return Passing(0, 1) if cxx_type in ("float", "double") else Passing(1)


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Process) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._fresh = FreshInputs()
        self._scopes = paddle_graphs.Scopes(process)
        self._runs: list[Origin] = []
        self._run_threads: set[int] = set()
        self._unwritten = Unwritten()
        self._loading = 0
        self._depths: Counter[int] = Counter()
        self._selected: set[tuple[str, bytes, int]] = set()
        self._kernels: set[int] = set()
        self._kernel_names: dict[int, str] = {}

    def install(self, module: Module) -> None:
        if module.name.startswith("core_"):
            raise self.unsupported("Paddle", paddle.version(module), "phi kernels")
        self.hook(module, _SELECT_KERNEL, self._selecting)
        for symbol, work in _OUTSIDE_KERNELS.items():
            self.hook(module, symbol, functools.partial(self._outside_a_kernel, *work))
        self.hook(module, "_ZN6paddle17AnalysisPredictor4InitE.*", self._loading_a_model)
        if self.hook(module, _RUNS, self._running):
            self.hook(module, _INSTRUCTION_RUNS, self._instruction)
            self.hook(module, rf"{_FRAMEWORK}12OperatorBase3RunE.*", self._legacy_operator)
            self.hook(module, rf"{_FRAMEWORK}18ProgramInterpreter11RunOperatorE.*", self._unreadable_operator)

    def _loading_a_model(self, thread: Thread) -> bool:
        def loaded(thread: Thread, returned: bool) -> bool:
            self.sink.loading(False)
            return False

        self.feed.on_leave(thread, self.feed.caller(thread), loaded)
        self.sink.loading(True)
        return False

    def _running(self, thread: Thread) -> bool:
        frames = list(innermost_frame(self.process, thread).outward())
        names = list(symbol_names(self.process, frames))
        if any(map(_LOADING.search, names)):

            def loaded(thread: Thread, returned: bool) -> bool:
                self._loading -= 1
                return False

            self._loading += 1
            self.feed.on_leave(thread, frames[1], loaded)
            return False
        is_nested = bool(self._runs) and any(map(_CONTROL_FLOW.search, names))
        origin = self._runs[-1] if is_nested else self._origins.of(thread, frames[1])
        self._runs.append(origin)
        self._run_threads |= set() if is_nested else {thread.id}
        self.feed.follow_run(thread, lambda: self._runs.remove(origin))
        if is_nested:
            return False
        self._fresh.new_step()
        self._scopes.forget()
        position = self._position(thread, "run")[1]  # a static model that dygraph calls as a layer
        return position.stop if position.scope else self.feed.begin_step(thread)

    def _operands(self, tensors: Tensors, unwritten: tuple[int, ...] = ()) -> list[Operand]:
        found = [
            operand(slot, functools.partial(paddle.tensor_view, self.process, address), name)
            for slot, (name, address) in enumerate(tensors)
            if address
        ]
        return [
            each._replace(uninitialized=each.slot in unwritten)
            for each in found
            if each.error_code != NotAllocated.code
        ]

    def _follow(
        self, thread: Thread, call: Call, outputs: Callable[[], Tensors], unwritten: tuple[int, ...]
    ) -> bool:
        def left(thread: Thread, returned: bool) -> bool:
            self._depths[call.thread] = call.depth
            found = self._fresh.made(self._operands(outputs(), unwritten)) if returned else []
            for view in (each.view for each in found if each.view and each.view.size):
                if re.match(r"(pd_op\.)?empty", call.op) or (
                    looks_at_garbage and view not in self._unwritten
                ):
                    self._unwritten.allocated(view)
                elif not looks_at_garbage:
                    self._unwritten.forget(view)
            found = [self._unwritten.marked(each) for each in found]
            if returned and not found:
                found = [Operand(0, None, error="none of its outputs has memory")]
            call.outputs = lambda: found
            return self.feed.leave(thread, call, returned)

        call.is_view = _ONLY_LOOKS.match(call.op) is not None and "_grad" not in call.op
        inputs = call.inputs
        call.inputs = lambda: [self._unwritten.marked(each) for each in inputs()]
        looks_at_garbage = call.is_view and any(each.uninitialized for each in call.inputs()[:1])
        call.depth = self._depths[thread.id]
        self.feed.on_leave(thread, self.feed.caller(thread), left)
        self._depths[thread.id] += 1
        return self.feed.enter(thread, call)

    def _is_wanted(self, thread: Thread) -> bool:
        return not self._loading and self._depths[thread.id] <= self.sink.max_depth

    def _graph_call(self, thread: Thread, op: str, inputs: Tensors) -> Call:
        # An executor may run operators on its own threads, which have no Python stack.
        origin = self._runs[-1] if self._runs else self._origins.of(thread, self.feed.caller(thread))
        fresh = [] if _OPTIMISER.match(op) else self._fresh.among(self._operands(inputs[:1]))
        origin = origin._replace(phase="backward" if re.search("_grad_?$", op) else "forward")
        return Call(op, thread.id, origin, lambda: self._operands(inputs), model_inputs=lambda: fresh)

    def _instruction(self, thread: Thread) -> bool:
        instruction = argument(self.process, thread, 0)
        class_name = self.process.class_at(instruction) or ""
        if not self._is_wanted(thread):
            return False
        if _MOVES_DATA_ONLY.match(paddle_graphs.instruction_name(self.process, instruction)):
            return False
        op, inputs, outputs = paddle_graphs.instruction_operator(self.process, instruction)
        call = self._graph_call(thread, op, inputs)
        call.implementation = "onednn" if "OneDNN" in class_name else "cpu"
        if self._run_threads and thread.id not in self._run_threads:
            # On the executor's own threads the order varies, so only a number can pair two runs.
            call.name = f"{op}#{self.process.memory.pointer(instruction + _INSTRUCTION_NUMBER)}"
        return self._follow(
            thread, call, lambda: outputs, _UNWRITTEN.get(op.rpartition(".")[2].rstrip("_"), ())
        )

    def _legacy_operator(self, thread: Thread) -> bool:
        if not self._is_wanted(thread):
            return False
        if not self._runs:  # a pass or an old executor runs it by itself
            self._scopes.forget()
            if any(
                map(
                    _LOADING.search,
                    symbol_names(self.process, innermost_frame(self.process, thread).outward()),
                )
            ):
                return False
        operator, scope = (argument(self.process, thread, number) for number in (0, 1))
        op, inputs, outputs = paddle_graphs.legacy_operator(self.process, operator)
        if _MOVES_DATA_ONLY.match(op) or op in ("while", "conditional_block", "conditional_block_infer"):
            return False

        def tensors(variables: list[paddle_graphs.Variable]) -> Tensors:
            return [(name, self._scopes.tensor(scope, name)) for _, name in variables]

        unwritten = [n for n, each in enumerate(outputs) if _UNWRITTEN_IN_LEGACY.match(f"{op} {each.slot}")]
        call = self._graph_call(thread, op, tensors(inputs))
        return self._follow(thread, call, lambda: tensors(outputs), tuple(unwritten))

    def _unreadable_operator(self, thread: Thread) -> bool:
        self.sink.missed("a legacy program ran in Paddle's ProgramInterpreter, which cannot be read")
        return False

    def _selecting(self, thread: Thread) -> bool:
        """Dygraph looks up each kernel before calling it. Only those, of thousands, get a breakpoint."""
        memory = self.process.memory
        name, key, strided = (argument(self.process, thread, number) for number in (1, 2, 3))
        choice = (read_string(memory, name), memory.read(key, 12), strided & 1)
        self._kernel_names[thread.id] = choice[0]

        def selected(thread: Thread, returned: bool) -> bool:
            if returned:
                self._selected.add(choice)
                offset = facts_for(self.process, paddle_graphs.KERNEL_SCHEMA)[paddle_graphs.VARIADIC_FUNCTION]
                self._watch_kernel(memory.pointer(thread.register("rax") + offset), choice[0])
            return False

        if choice not in self._selected:
            self.feed.on_leave(thread, self.feed.caller(thread), selected)
        return False

    def _watch_kernel(self, function: int, name: str) -> None:
        if function and function not in self._kernels:
            self._kernels.add(function)
            signature = self.process.function_at(function) or ""
            if "VariadicCompute" not in signature:
                self.sink.missed(f"the {name} kernel has no symbol, so none of its calls was seen")
                return
            self.feed.break_at(function, functools.partial(self._kernel, name, signature))

    @functools.cached_property
    def _modules(self) -> Modules | None:
        def as_operand(slot: int, name: str, python_object: int) -> Operand | None:
            if self.process.class_at(self.process.memory.pointer(python_object + PYTHON_HEADER)) is None:
                return None
            return operand(
                slot, lambda: paddle.tensor_view(self.process, python_object + PYTHON_HEADER), name
            )

        style = ModuleStyle("nn/layer/layers.py", "__call__", "Layer", "_sub_layers", as_operand)
        return Modules(self.feed, self._origins.python, style) if self._origins.python else None

    def _position(self, thread: Thread, op: str) -> tuple[Origin, Position]:
        stack = self._origins.python_stack(thread)
        if not (stack and self._modules):
            return self._origins.of(thread, self.feed.caller(thread)), Position()
        is_backward = any(
            each.code.name in ("backward", "grad") and "/paddle/" in each.code.file for each in stack
        )
        position = self._modules.locate(thread, stack, op, is_backward)
        phase = "backward" if is_backward else position.phase
        return self._origins.in_python(stack)._replace(scope=position.scope, phase=phase), position

    def _kernel_tensors(self, thread: Thread, signature: str) -> tuple[Tensors, Tensors]:
        memory, types = self.process.memory, parameter_types(signature)
        inputs: Tensors = []
        outputs: Tensors = []
        for name, word in zip(types, assign_words(types, _passing)):
            if (
                word is None
                or not re.search(r"Tensor|SelectedRows", name)
                or "ScalarBase" in name
                or "IntArray" in name
            ):
                continue
            addresses = [argument(self.process, thread, word)]
            if name.startswith("paddle::optional"):
                addresses = [addresses[0] + _OPTIONAL_VALUE if memory.integer(addresses[0], 1) else 0]
            if "std::vector" in name and addresses[0]:
                addresses = [memory.pointer(item) for item in vector_items(memory, addresses[0], 8)]
            (inputs if "const" in name else outputs).extend((None, address) for address in addresses)
        return inputs, outputs

    def _outside_a_kernel(self, op: str, read: tuple[int, ...], written: int, thread: Thread) -> bool:
        if not self._is_wanted(thread) or self._runs:
            return False
        inputs: Tensors = [(None, argument(self.process, thread, number)) for number in read]
        outputs: Tensors = [(None, argument(self.process, thread, written))]
        origin, position = self._position(thread, op)
        call = Call(op, thread.id, origin, lambda: self._operands(inputs), model_inputs=position.model_inputs)
        return self._follow(thread, call, lambda: outputs, ()) or position.stop

    def _kernel(self, name: str, signature: str, thread: Thread) -> bool:
        if not self._is_wanted(thread):
            return False
        op = self._kernel_names.pop(thread.id, name)  # several operators can share one function
        inputs, outputs = self._kernel_tensors(thread, signature)
        origin, position = self._position(thread, op)
        call = Call(op, thread.id, origin, lambda: self._operands(inputs), model_inputs=position.model_inputs)
        call.implementation = "onednn" if "OneDNNContext" in signature else "cpu"
        self._fresh.new_step()
        return self._follow(thread, call, lambda: outputs, _UNWRITTEN.get(op, ())) or position.stop
