"""PyTorch's operators, from one breakpoint.

Every dispatch first asks at::getStepCallbacksUnlessEmpty for profiler callbacks. Its return address
names the operator, and one more frame gives the operator's own return address.
"""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from dbgext.capture.calls import Call, Label, Operand, Origin, Trained, tensors_of
from dbgext.capture.sources.python.eager import Modules, ModuleStyle, Position
from dbgext.capture.sources.python.origins import Origins, symbol_names
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.hooks.step_results import hooked_modules
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.arguments import REGISTERS
from dbgext.native.elf import Symbol
from dbgext.native.process import Module
from dbgext.native.python import PythonFrame
from dbgext.native.stack import Frame, argument
from dbgext.runs.kinds import Kind
from dbgext.runtimes import torch
from dbgext.runtimes.torch.autograd import EVALUATES_A_NODE, ForwardOperators
from dbgext.runtimes.torch.boxed import boxed
from dbgext.runtimes.torch.calls import Dispatch
from dbgext.runtimes.torch.collective_hooks import CollectiveHooks
from dbgext.runtimes.torch.collectives import InFlight
from dbgext.runtimes.torch.compiled.launches import (
    GENERATED_LIBRARY,
    Launch,
    Launches,
    is_compiling,
    unseen_kernels_in,
)
from dbgext.runtimes.torch.effects import Effects, set_outputs, takes_in_data
from dbgext.runtimes.torch.frame import SavedArguments
from dbgext.runtimes.torch.gradients import gradient_labels, labelled
from dbgext.runtimes.torch.operands import OperandReader
from dbgext.runtimes.torch.optimisers import Moment, Optimisers, may_update_by_hand
from dbgext.runtimes.torch.python_side import RUNS_BACKWARD, STYLE, displays, is_no_operator
from dbgext.runtimes.torch.schemas import OperatorSchema, load_schemas, parse_schema
from dbgext.runtimes.torch.takings import saving_at, taking_at
from dbgext.runtimes.torch.threads import DispatchingThreads
from dbgext.runtimes.torch.unboxed import Signature, signature_of, unboxed
from dbgext.support.demangle import demangle, short_name
from dbgext.support.errors import DbgextError

_CHOKE_POINT = "_ZN2at27getStepCallbacksUnlessEmptyENS_11RecordScopeE"
_OPERATOR_SCOPE = 0  # at::RecordScope::FUNCTION
_UNBOXED = re.compile(r"_ZN2at4_ops\d+\w+4callE")
_BOXED = "_ZNK3c1010Dispatcher9callBoxed"
_SCRIPTED_RUN = r"_ZNK5torch3jit6MethodclE.*"
_KERNEL_WITH_TUPLE = "_ZL9kernel_pyP7_objectS0_"  # (self, arguments)
_KERNEL_WITH_ARRAY = "_ZL9kernel_pyP7_objectPKS0_l"  # (self, arguments, count)
_STORAGE_OFFSET = "_ZN5torch8autogradL26THPVariable_storage_offsetEP7_objectS2_"
_BACKWARD_NODE = re.compile(r"_ZN5torch8autograd(?:9generated)?\d+(\w+?)5applyE")


class Hooks(RuntimeHooks):
    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._functions: dict[int, Symbol | None] = {}
        self._signatures: dict[str, Signature] = {}
        self._depths: Counter[int] = Counter()
        self._effects = Effects(process.memory)
        self._operands = OperandReader(process)
        self._forward = ForwardOperators(process)
        # The nodes being evaluated, by thread and stack depth, since passes nest.
        self._nodes: dict[tuple[int, int], int] = {}
        self._in_flight = InFlight[Thread]()
        self._works: defaultdict[int, list[int]] = defaultdict(list)  # those of each thread's open calls
        self._scripted_runs = 0
        self._is_muted = False

    def install(self, module: Module) -> None:
        address = module.find(_CHOKE_POINT)
        if address is None:
            raise self.unsupported("torch", torch.version(module), "at::getStepCallbacksUnlessEmpty")
        self._library = module
        self._choke: Breakpoint = self.feed.break_at(address, self._dispatching)
        self._threads = DispatchingThreads(self.feed, self.process, lambda: self._mute(False))
        self.hook(module, _SCRIPTED_RUN, self._scripted_run)
        self.hook(module, EVALUATES_A_NODE, self._evaluating)

    def other_module_loaded(self, module: Module) -> None:
        is_binding = module.name == "libtorch_python.so" and self.sink.reads_weights
        if is_binding and (address := module.find(_STORAGE_OFFSET)):
            self.feed.break_at(address, self._may_be_saving)
        if not GENERATED_LIBRARY.fullmatch(module.name):
            return
        if gap := unseen_kernels_in(module.file, sees_triton=False):
            self.sink.missed(gap)
        elif module.find("PyInit_kernel") and not (
            self.hook(module, _KERNEL_WITH_TUPLE, self._launching)
            or self.hook(module, _KERNEL_WITH_ARRAY, functools.partial(self._launching, has_array=True))
        ):
            self.sink.missed("a kernel of torch.compile is stripped of its symbols")

    @functools.cached_property
    def _schemas(self) -> dict[str, str]:
        return load_schemas(self._library.file)

    def _as_operand(self, slot: int, name: str, python_object: int) -> Operand | None:
        assert self._origins.python
        handle = torch.python_handle(self.process, python_object, self._origins.python.objects.header)
        return (
            self._effects.described(self._operands.one(slot, handle))._replace(name=name) if handle else None
        )

    @functools.cached_property
    def _modules(self) -> Modules | None:
        style = ModuleStyle(*STYLE, self._as_operand, weights=self._effects.weights)
        return hooked_modules(self.feed, self._origins.python, style) if self._origins.python else None

    @functools.cached_property
    def _optimisers(self) -> Optimisers | None:
        python, read = self._origins.python, functools.partial(self._operands.one, 0)
        if not (python and self._modules):
            return None
        return Optimisers(self.process, python, self._modules, self._effects.weights, read)

    def _trained(
        self, call: Call, schema: OperatorSchema, inputs: list[Operand], stack: list[PythonFrame]
    ) -> Sequence[Trained]:
        if call.depth or not (self._optimisers and self.sink.wants_step(self.feed.step)):
            return ()
        by_hand = may_update_by_hand(schema, call.origin, stack)
        written = self._effects.replaced_inputs(call, schema, inputs) if by_hand else []
        return (
            self._optimisers.at_start(stack, written, Moment(self.feed.step, self.sink.backward_calls)) or ()
        )

    def _may_be_saving(self, thread: Thread) -> bool:
        stack = self._origins.python_stack(thread)
        taking = saving_at(self._origins.in_python(stack), stack)
        if taking and self.feed.calls and self._modules and self._modules.is_outside(stack):
            found = self._as_operand(0, "", argument(self.process, thread, 0))
            self.sink.results_seen(thread, self.feed.step, taking.of_input([found] if found else []))
        return False

    def _taken(self, call: Call, stack: list[PythonFrame], inputs: list[Operand]) -> list[Operand]:
        taking, python = taking_at(call.op, call.origin, stack), self._origins.python
        if taking and taking.is_printed and python:
            return taking.of_print(call.op, python, stack, functools.partial(self._as_operand, 0, ""))
        return taking.of_input(inputs) if taking else []

    @functools.cached_property
    def _launches(self) -> Launches | None:
        python = self._origins.python
        return Launches(python, self.sink.missed, sees_triton=False) if python else None

    @functools.cached_property
    def _collectives(self) -> CollectiveHooks:
        def follow(thread: Thread, read: Callable[[], Dispatch]) -> bool:
            if self._depths[thread.id] > self.sink.max_depth:
                return False
            return self._follow(
                thread, read(), self.feed.caller(thread), self._origins.python_stack(thread), None
            )

        def waiting(thread: Thread) -> bool:
            work, caller = argument(self.process, thread, 0), self.feed.caller(thread)
            self.feed.on_leave(
                thread, caller, lambda at, returned: returned and self._in_flight.waited(at, work)
            )
            return self._pass_over(
                thread, caller, self._depths[thread.id]
            )  # what it runs is the collective's

        return CollectiveHooks(self, self._library, self._schemas, follow, waiting, self._works)

    def _mute(self, muted: bool) -> None:
        if muted != self._is_muted:
            self._is_muted = muted
            self._choke.enable(not muted)

    def _scripted_run(self, thread: Thread) -> bool:
        """A TorchScript model that C++ calls. Under Python its module's call is the step."""
        if self._scripted_runs or self._origins.python_stack(thread):
            return False

        def ended() -> None:
            self._scripted_runs -= 1

        self._scripted_runs += 1
        self.feed.follow_run(thread, ended)
        return self.feed.begin_step(thread)

    def _evaluating(self, thread: Thread) -> bool:
        if caller := self.feed.caller(thread):
            self._nodes[thread.id, caller.sp] = argument(self.process, thread, 2)
        return False

    def _function_at(self, pc: int) -> Symbol | None:
        if pc not in self._functions:
            module = self.process.module_at(pc)
            self._functions[pc] = module.symbol_at(pc) if module else None
        return self._functions[pc]

    def _dispatching(self, thread: Thread) -> bool:
        depth = self._depths[thread.id]
        if depth > self.sink.max_depth:
            return False
        frame = self.feed.caller(thread)
        function = self._function_at(frame.place) if frame else None
        name = function.name if function else ""
        is_known = name.startswith(_BOXED) or _UNBOXED.match(name)
        if not is_known and thread.register("rsi") & 0xFF != _OPERATOR_SCOPE:
            return False
        if depth == 0 and self._threads.is_inside_a_kernel(thread, self._origins):
            return False
        if frame and "4c10d" in name:
            self._collectives.expect_a_kernel(thread, frame.caller())
            return False
        if not (frame and function and is_known):
            if not name.startswith("_ZN2at14RecordFunction"):
                where = short_name(demangle(name)) or "a function with no symbol"
                self.sink.missed(f"an operator was called in a way that cannot be read, from {where}")
            return False
        caller, stack = frame.caller(), self._origins.python_stack(thread)
        if is_compiling(stack):
            return self._pass_over(thread, caller, depth)
        dispatch = self._read_call(thread, function, (frame, caller))
        if is_no_operator(dispatch.schema.op):
            return False
        launch = self._launches.library_call(stack) if self._launches and depth == 0 else None
        return self._follow(thread, dispatch, caller, stack, launch)

    def _pass_over(self, thread: Thread, caller: Frame | None, depth: int) -> bool:
        """Leaves out an operator and all that it calls."""

        def left(thread: Thread, returned: bool) -> bool:
            self._depths[thread.id] = depth
            self._mute(False)
            return False

        self.feed.on_leave(thread, caller, left)
        self._depths[thread.id] = self.sink.max_depth + 1
        self._mute(self._threads.is_alone(thread))
        return False

    def _launching(self, thread: Thread, has_array: bool = False) -> bool:
        """A generated kernel, which is called past the dispatcher."""
        python, stack = self._origins.python, self._origins.python_stack(thread)
        if self._depths[thread.id] > self.sink.max_depth or is_compiling(stack):
            return False
        if not (python and self._launches):
            raise DbgextError("a generated kernel ran in a Python that cannot be read")
        launch, objects = self._launches.kernel(stack), python.objects
        items, count = (argument(self.process, thread, number) for number in (1, 2))
        arguments = self.process.memory.unpack(f"{count}Q", items) if has_array else objects.sequence(items)
        given = list(zip(launch.parameters, arguments))
        sizes = {each.name: objects.number(at) for each, at in given if not each.is_tensor}
        tensors = [
            (each.name, torch.python_handle(self.process, at, objects.header))
            for each, at in given
            if each.is_tensor
        ]
        dispatch = Dispatch(parse_schema(launch.schema), sizes, tensors, lambda thread: [])
        return self._follow(thread, dispatch, self.feed.caller(thread), stack, launch)

    def _read_call(self, thread: Thread, function: Symbol, frames: tuple[Frame, Frame | None]) -> Dispatch:
        name, process = function.name, self.process
        if name.startswith(_BOXED):
            saved = SavedArguments(process, thread, function, frames)
            first = 0 if ".isra" in name or ".constprop" in name else 1  # a clone drops `this`
            handle, stack = map(saved.pointer, REGISTERS[first : first + 2])
            return boxed(process, handle, stack, self._schemas)
        if name not in self._signatures:
            self._signatures[name] = signature_of(name, self._schemas)
        signature = self._signatures[name]
        saved = SavedArguments(
            process, thread, function, frames, signature.numbers, signature.optional_numbers
        )
        return unboxed(process, saved, signature)

    def _custom_node(self, stack: list[PythonFrame], is_python_node: bool) -> str | None:
        """To the engine, every function that is written in Python is a PyNode."""
        python = self._origins.python
        for frame in stack:
            if frame.code.name == RUNS_BACKWARD and not is_python_node:
                break
            if (
                python
                and frame.code.name.startswith("apply")
                and frame.code.file.endswith("autograd/function.py")
            ):
                name = python.objects.type_name(python.local(frame, 0))
                if name.endswith("Backward"):
                    return name
        return None

    def _position(
        self, thread: Thread, op: str, caller: Frame | None, stack: list[PythonFrame]
    ) -> tuple[Origin, Position, tuple[Label, ...]]:
        """The labels are those of its output."""
        in_backward = any(frame.code.name == RUNS_BACKWARD for frame in stack)
        position = (
            self._modules.locate(thread, stack, op, in_backward, self._depths[thread.id] > 0)
            if self._modules and stack
            else Position()
        )
        frames = list(caller.outward()) if caller and (in_backward or not stack) else []
        origin = (
            self._origins.in_python(stack) if stack else self._origins.native(each.place for each in frames)
        )
        names = list(symbol_names(self.process, frames))
        if not any(name.startswith("_ZN5torch8autograd6Engine") for name in names):
            return origin._replace(scope=position.scope, phase=position.phase), position, ()
        node = next(filter(None, map(_BACKWARD_NODE.match, names)), None)
        evaluator = next((at for at, name in zip(frames, names) if re.match(EVALUATES_A_NODE, name)), None)
        caller = evaluator and evaluator.caller()
        current = self._nodes.get((thread.id, caller.sp)) if caller and not position.scope else None
        forward = self._forward.of(current, self.feed.step, self.feed.joined_late) if current else None
        name = node[1] if node else None
        scope = position.scope or self._custom_node(stack, name == "PyNode") or name
        origin = origin._replace(scope=scope, phase="backward", forward=forward)
        if not current or self._depths[thread.id]:
            return origin, position, ()
        read, weights = functools.partial(self._operands.one, 0), self._effects.weights
        labels = gradient_labels(self.process, op, origin, stack, current, read, weights, self.sink.missed)
        return origin, position, labels

    def _follow(
        self,
        thread: Thread,
        dispatch: Dispatch,
        caller: Frame | None,
        stack: list[PythonFrame],
        launch: Launch | None,
    ) -> bool:
        schema, depth = dispatch.schema, self._depths[thread.id]
        operands, works = self._operands.all(dispatch.inputs), self._works[thread.id]
        if any(each.error_code == torch.Wrapper.code for each in operands):
            return False  # what a wrapper runs on its own tensors is recorded instead
        origin, position, labels = self._position(thread, schema.op, caller, stack)
        call = Call(schema.op, thread.id, origin, model_inputs=position.model_inputs, depth=depth)
        call.arguments = dispatch.arguments
        # The backward pass reads tensors that no operator returned, and that may lie where another one did.
        is_plain = origin.phase == "forward" and not (depth or launch)
        call.finds_writes = is_plain and not takes_in_data(schema.op, origin)
        call.displays = any(displays(each.code.file, each.code.name) for each in stack[:4])
        should_stop, first_work = self._in_flight.before(thread, schema, call.arguments, operands), len(works)
        inputs = self._effects.began(call, schema, operands)
        call.trained = self._trained(call, schema, inputs, stack)
        should_stop |= self._in_flight.read(thread, tensors_of(call.trained))
        if call.kind is Kind.COLLECTIVE:
            self._collectives.install()
        lost = [Operand(len(dispatch.inputs), None, error=dispatch.error)] if dispatch.error else []
        given = self._in_flight.veiled(inputs)
        call.inputs = lambda: given + lost
        if depth == 0:
            call.results = lambda: self._taken(call, stack, inputs)
        if launch:
            given = launch.inputs(given, self._effects.weights)
            launch.describe(call, inputs)

        def left(thread: Thread, returned: bool) -> bool:
            self._depths[call.thread] = depth
            self._mute(False)
            outputs = labelled(self._outputs(thread, call, dispatch, inputs), labels) if returned else []
            if depth == 0:
                self._forward.returned(call, [each.handle for each in outputs])
            started = works[first_work:]
            if depth == 0:
                works.clear()

            def end(thread: Thread, outputs: list[Operand]) -> bool:
                set_outputs(call, launch.outputs(outputs) if launch else outputs)
                return self.feed.leave(thread, call, returned)

            return self._in_flight.returned(thread, call.kind, started, outputs, end)

        self.feed.on_leave(thread, caller, left)
        self._depths[thread.id] = depth + 1
        # Calls nest five deep. The breakpoint is shared, so it may rest only if no other thread needs it.
        self._mute(depth == self.sink.max_depth and self._threads.is_alone(thread))
        return self.feed.enter(thread, call) or position.stop or should_stop

    def _outputs(
        self, thread: Thread, call: Call, dispatch: Dispatch, inputs: list[Operand]
    ) -> list[Operand]:
        """What it returned, and then the arguments that it wrote without returning them."""
        schema, tensors = dispatch.schema, dispatch.results(thread)
        outputs = self._operands.all([(None, at) for at in tensors])
        returned = {each.handle for each in outputs}
        changed = [
            each.handle
            for each in self._effects.changed_inputs(call, schema, inputs)
            # A boxed call has dropped its own references, so a temporary among these is gone.
            if each.handle and each.handle not in returned and torch.find_impl(self.process, each.handle)
        ]
        outputs += [self._operands.one(slot, at) for slot, at in enumerate(changed, len(tensors))]
        return self._effects.ended(call, schema, inputs, outputs)
