"""Paddle's operators: in the default (PIR) executor, the legacy executors, and dygraph."""

from __future__ import annotations

import functools
import re
from collections import Counter

from dbgext.capture.calls import Call, Label, Operand, Origin, lying_alike, operand
from dbgext.capture.fresh_inputs import FreshInputs
from dbgext.capture.sources.python.eager import Modules, ModuleStyle, Position
from dbgext.capture.sources.python.origins import Origins, symbol_names
from dbgext.capture.sources.python.takings import value_label
from dbgext.capture.unwritten import Unwritten
from dbgext.capture.weight_names import WeightNames
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.hooks.step_results import hooked_modules
from dbgext.debugger.host.base import Thread
from dbgext.debugger.values.adapter import NotAllocated
from dbgext.native.facts import facts_for
from dbgext.native.process import Module
from dbgext.native.python_objects import PYTHON_HEADER
from dbgext.native.stack import argument, innermost_frame, places_from
from dbgext.native.stl import read_string
from dbgext.runs.graph import OUTPUT
from dbgext.runs.kinds import Kind
from dbgext.runtimes import paddle
from dbgext.runtimes.paddle import legacy
from dbgext.runtimes.paddle.attributes import KERNEL_SCHEMA, VARIADIC_FUNCTION
from dbgext.runtimes.paddle.instructions import instruction_name, instruction_operator
from dbgext.runtimes.paddle.kernels import kernel_operator
from dbgext.runtimes.paddle.kinds import kind_of
from dbgext.runtimes.paddle.optimisers import trained_by
from dbgext.runtimes.paddle.ports import Operator, Port, Role
from dbgext.runtimes.paddle.signatures import plain_name
from dbgext.runtimes.paddle.takings import HANDING_OUT, taking_methods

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
    # Made before a kernel that takes no strides. The first argument is the result's address.
    r"_ZN6paddle12experimental16Trans2ContiguousERKN3phi11DenseTensorE": ("contiguous", (1,), 0),
}
_MAY_BE_VIEWS = (Kind.COPY, Kind.REARRANGE)
_WRITE_IN_PLACE = ("copy", "set_value", "set_value_with_tensor", "set_value_grad", "tril", "triu")
_OPTIMISER = re.compile(r"(pd_op\.)?(merged_)?(sgd|momentum|adam|adagrad|adadelta|rmsprop|lamb)")
_INSTRUCTION_NUMBER = 8
_MOVES_DATA_ONLY = re.compile(r"(pd_op\.)?(feed|fetch|fetch_v2|data|shadow_\w+)$")
# Outputs that a kernel allocates but, in some modes, never writes.
_UNWRITTEN = {"batch_norm": (3, 4, 5), "dropout": (1,), "empty": (0,), "empty_like": (0,)}


def _only_looks(call: Call, inputs: list[Operand], outputs: list[Operand]) -> bool:
    """Whether a reshape, a slice or the like gave its input's own memory. In an executor most copy."""
    source = inputs[0].view if inputs else None
    if call.kind not in _MAY_BE_VIEWS or source is None or plain_name(call.op) in _WRITE_IN_PLACE:
        return False
    views = [each.view for each in outputs if each.view and not each.uninitialized]
    return bool(views) and all(each.address == source.address for each in views)


def _may_write(call: Call) -> bool:
    """A norm that does not train gives its running statistics back as they are."""
    keeps_statistics = call.arguments.get("is_test") or call.arguments.get("use_global_stats")
    return not (call.is_view or (call.kind is Kind.NORMALIZATION and keeps_statistics))


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._fresh = FreshInputs()
        self._scopes = legacy.Scopes(process)
        self._predictors: dict[int, dict[str, Role]] = {}  # by the thread that runs each
        self._inner_runs = 0  # those whose results are not a step's
        self._places = 0  # the outputs of the step's run so far
        self._fetched: dict[int, dict[str | None, Operand]] = {}  # a legacy predictor's, by thread and name
        self._runs: list[Origin] = []
        self._run_threads: set[int] = set()
        self._unwritten = Unwritten()
        self._weights = WeightNames()
        self._unnamed: dict[int, str] = {}  # the parameters that no layer has, by their tensors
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
        self.hook(module, "_ZN6paddle17AnalysisPredictor11ZeroCopyRunE.*", self._predicting)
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

    def _predicting(self, thread: Thread) -> bool:
        def left(thread: Thread, returned: bool) -> bool:
            roles, written = self._predictors.pop(thread.id, {}), self._fetched.pop(thread.id, {})
            names = [name for name, role in roles.items() if role is Role.FETCHED]
            outputs = [
                written[name]._replace(labels=(Label(OUTPUT, name, place),))
                for place, name in enumerate(names)
                if name in written
            ]
            if returned and outputs:
                self.sink.results_seen(thread, self.feed.step, outputs)
            return False

        self._predictors[thread.id] = legacy.predictor_roles(self.process, argument(self.process, thread, 0))
        self.feed.on_leave(thread, self.feed.caller(thread), left)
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
        # Dygraph may call a static model as a layer, and then runs its gradient as another program.
        eager, position = (self._runs[-1], Position()) if is_nested else self._position(thread, "run")
        origin = eager if is_nested else self._origins.of(thread, places_from(frames[1]))
        origin = origin._replace(phase="backward") if eager.phase == "backward" else origin
        self._runs.append(origin)
        self._run_threads |= set() if is_nested else {thread.id}
        is_inner = is_nested or position.scope is not None or origin.phase == "backward"
        self._inner_runs += is_inner

        def ended() -> None:
            self._runs.remove(origin)
            self._inner_runs -= is_inner

        self.feed.follow_run(thread, ended)
        if is_nested:
            return False
        self._fresh.new_step()
        self._scopes.forget()
        self._places = 0
        return position.stop if position.scope else self.feed.begin_step(thread)

    def _operand(self, slot: int, address: int) -> Operand:
        found = operand(slot, functools.partial(paddle.tensor_view, self.process, address))
        tensor = paddle.find_tensor(self.process, address) if found.view else None
        return found._replace(handle=tensor[0] if tensor else None)

    def _as_input(self, found: Operand) -> Operand:
        name = self._weights.name_of(found.view) if found.view else None
        return self._unwritten.marked(found._replace(is_weight=True, weight_name=name) if name else found)

    def _placed(self, label: Label) -> Label:
        """Outputs that have no place of their own are counted as they are made."""
        self._places += 1
        return label._replace(place=self._places - 1) if label.place is None else label

    def _operands(self, ports: list[Port], names_records: bool = False) -> list[Operand]:
        found = [
            self._operand(slot, port.address)._replace(
                name=port.variable if names_records else None,
                parameter=port.parameter,
                uninitialized=port.is_unwritten,
                is_weight=port.role is Role.WEIGHT,
                weight_name=port.variable if port.role is Role.WEIGHT else None,
                labels=() if self._inner_runs else tuple(map(self._placed, port.labels)),
            )
            for slot, port in enumerate(ports)
            if port.address
        ]
        return [each for each in found if each.error_code != NotAllocated.code]

    def _follow(self, thread: Thread, call: Call, operator: Operator, is_legacy: bool = False) -> bool:
        def left(thread: Thread, returned: bool) -> bool:
            self._depths[call.thread] = call.depth
            found = self._fresh.made(self._operands(operator.outputs(), is_legacy)) if returned else []
            never = () if is_legacy else _UNWRITTEN.get(plain_name(call.op), ())
            found = [each._replace(uninitialized=True) if each.slot in never else each for each in found]
            call.is_view = _only_looks(call, inputs, found)
            call.kind = Kind.VIEW if call.is_view else call.kind
            moves_garbage = call.kind in (Kind.VIEW, Kind.COPY) and call.op != "copy_" and reads_garbage
            for slot, view in ((each.slot, each.view) for each in found if each.view and each.view.size):
                if all(view.address != each.view.address for each in inputs if each.view):
                    self._weights.reused(view)
                if (
                    call.kind is Kind.ALLOCATION
                    or slot in never
                    or (moves_garbage and view not in self._unwritten)
                ):
                    self._unwritten.allocated(view)
                elif not moves_garbage:
                    self._unwritten.forget(view)
            found = [self._unwritten.marked(each) for each in found]
            if is_legacy and (
                roles := self._predictors.get(thread.id)
            ):  # a later operator may write it again
                fetched = {each.name: each for each in found if roles.get(each.name or "") is Role.FETCHED}
                self._fetched.setdefault(thread.id, {}).update(fetched)
            if returned and not found:
                found = [Operand(0, None, error="none of its outputs has memory")]
            call.outputs = lambda: found
            call.written_as = lying_alike(inputs, found) if _may_write(call) else {}
            return self.feed.leave(thread, call, returned)

        inputs = list(map(self._as_input, self._operands(operator.inputs, is_legacy)))
        reads_garbage = any(each.uninitialized for each in inputs[:1])
        call.inputs, call.arguments = lambda: inputs, operator.arguments
        call.kind, call.depth = kind_of(call.op, call.arguments, is_legacy), self._depths[thread.id]
        call.trained = () if call.depth else trained_by(call, inputs, self.process.memory, self._unnamed)
        self.feed.on_leave(thread, self.feed.caller(thread), left)
        self._depths[thread.id] += 1
        return self.feed.enter(thread, call)

    def _is_wanted(self, thread: Thread) -> bool:
        return not self._loading and self._depths[thread.id] <= self.sink.max_depth

    def _graph_call(self, thread: Thread, operator: Operator, is_legacy: bool = False) -> Call:
        # An executor may run operators on its own threads, which have no Python stack.
        origin = self._runs[-1] if self._runs else self._origins.of(thread, self.feed.callers(thread))
        op, ports = operator.name, operator.inputs
        fed = [each for each in ports if each.role is Role.FED]
        if ports and ports[0].role is Role.UNKNOWN and not _OPTIMISER.match(op):
            fed.insert(0, ports[0])
        fresh = [
            each._replace(parameter=None, alias=None if is_legacy else port.variable)
            for port in (fed if origin.phase != "backward" else [])
            for each in self._fresh.among(self._operands([port], is_legacy))
        ]
        origin = origin._replace(phase="backward") if re.search("_grad_?$", op) else origin
        return Call(op, thread.id, origin, model_inputs=lambda: fresh)

    def _instruction(self, thread: Thread) -> bool:
        instruction = argument(self.process, thread, 0)
        class_name = self.process.class_at(instruction) or ""
        if not self._is_wanted(thread):
            return False
        if _MOVES_DATA_ONLY.match(instruction_name(self.process, instruction)):
            return False
        operator = instruction_operator(self.process, instruction)
        call = self._graph_call(thread, operator)
        call.implementation = "onednn" if "OneDNN" in class_name else "cpu"
        if self._run_threads and thread.id not in self._run_threads:
            # On the executor's own threads the order varies, so only a number can pair two runs.
            call.name = f"{call.op}#{self.process.memory.pointer(instruction + _INSTRUCTION_NUMBER)}"
        return self._follow(thread, call, operator)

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
        address, scope = (argument(self.process, thread, number) for number in (0, 1))
        op = legacy.operator_type(self.process, address)
        if _MOVES_DATA_ONLY.match(op) or op in ("while", "conditional_block", "conditional_block_infer"):
            return False
        operator = self._scopes.operator(address, scope, self._predictors.get(thread.id, {}))
        return self._follow(
            thread, self._graph_call(thread, operator, is_legacy=True), operator, is_legacy=True
        )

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
                offset = facts_for(self.process, KERNEL_SCHEMA)[VARIADIC_FUNCTION]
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
            return self._operand(slot, python_object + PYTHON_HEADER)._replace(name=name)

        style = ModuleStyle(
            "nn/layer/layers.py", "__call__", "Layer", "_sub_layers", as_operand, self._weights
        )
        for method in taking_methods(self.process) if self.sink.reads_weights else ():
            self.feed.break_at(method, self._taking)
        return hooked_modules(self.feed, self._origins.python, style) if self._origins.python else None

    def _taking(self, thread: Thread) -> bool:
        stack = self._origins.python_stack(thread)
        label = value_label(self._origins.in_python(stack), stack, HANDING_OUT)
        if label and self._modules and self._modules.is_outside(stack):
            found = self._as_input(self._operand(0, argument(self.process, thread, 0) + PYTHON_HEADER))
            if found.error_code != NotAllocated.code:
                self.sink.results_seen(thread, self.feed.step, [found._replace(labels=(label,))])
        return False

    def _position(self, thread: Thread, op: str) -> tuple[Origin, Position]:
        stack = self._origins.python_stack(thread)
        if not (stack and self._modules):
            return self._origins.of(thread, self.feed.callers(thread)), Position()
        is_backward = any(
            each.code.name in ("backward", "grad") and "/paddle/" in each.code.file for each in stack
        )
        position = self._modules.locate(thread, stack, op, is_backward)
        phase = "backward" if is_backward else position.phase
        return self._origins.in_python(stack)._replace(scope=position.scope, phase=phase), position

    def _outside_a_kernel(self, op: str, read: tuple[int, ...], written: int, thread: Thread) -> bool:
        if not self._is_wanted(thread) or self._runs:
            return False
        inputs = [Port(argument(self.process, thread, number), name) for number, name in zip(read, "xy")]
        outputs = [Port(argument(self.process, thread, written), "out")]
        return self._eager(thread, Operator(op, inputs, lambda: outputs, {}))

    def _kernel(self, name: str, signature: str, thread: Thread) -> bool:
        if not self._is_wanted(thread):
            return False
        op = self._kernel_names.pop(thread.id, name)  # several operators can share one function
        operator = kernel_operator(self.process, thread, op, signature)
        self._fresh.new_step()
        return self._eager(thread, operator, "onednn" if "OneDNNContext" in signature else "cpu")

    def _eager(self, thread: Thread, operator: Operator, implementation: str | None = None) -> bool:
        origin, position = self._position(thread, operator.name)
        call = Call(operator.name, thread.id, origin, model_inputs=position.model_inputs)
        call.implementation = implementation
        return self._follow(thread, call, operator) or position.stop
