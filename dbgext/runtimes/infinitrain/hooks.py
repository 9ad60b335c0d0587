"""InfiniTrain's modules and, one level down, its autograd functions, as its precision checker sees them."""

from __future__ import annotations

import collections
import contextlib
import functools
import re

from dbgext.capture.calls import Call, Label, Operand, operand
from dbgext.capture.sources.python.origins import Origins
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.feed import OperatorFeed, RuntimeHooks
from dbgext.debugger.host.base import Thread
from dbgext.native.process import Module
from dbgext.native.stack import argument
from dbgext.native.stl import STRING_SIZE, read_string, unordered_map_items, vector_items
from dbgext.runs.graph import OUTPUT
from dbgext.runs.kinds import Kind
from dbgext.runtimes.infinitrain import MODULE_CALL, function_that_made, tensor_view
from dbgext.runtimes.infinitrain.kinds import kind_of
from dbgext.support.errors import DbgextError

_APPLY = r"_ZN12infini_train8autograd8Function5ApplyERKSt6vector.*"
_BACKWARD = r"_ZN.*8BackwardERKSt6vectorISt10shared_ptrI(NS_|N12infini_train)6TensorEE.*"
_GRADIENTS = ("grad_outputs", "grad_inputs")
_SHARED_POINTER_SIZE = 16
_HASH_MAP_SIZE = 56
_LARGEST_HEAD = 512  # bytes of a module or function that may come before its type's name
_DEEPEST = 64


def _aside(outputs: list[Operand]) -> list[Operand]:
    """Records of tensors that something else made, to which no edge should lead."""
    return [each._replace(identity="module", is_alias=True) for each in outputs]


def _as_outputs(returned: list[Operand]) -> list[Operand]:
    return [
        each._replace(labels=(Label(OUTPUT, f"[{each.slot}]" if len(returned) > 1 else None, place),))
        for place, each in enumerate(returned)
    ]


class Hooks(RuntimeHooks):
    """Each hooked function takes the address of its result, the object, and a vector of tensors."""

    def __init__(self, feed: OperatorFeed, process: Debuggee) -> None:
        super().__init__(feed, process)
        self._origins = Origins(process, self.sink)
        self._name_offsets: dict[str, int] = {}
        self._paths: dict[int, str] = {}
        self._weights: dict[int, str] = {}  # each one's path, by the address of its Tensor
        self._nesting: collections.Counter[int] = collections.Counter()  # by thread
        self._roots_of_step: set[int] = set()
        self._awaiting_gradient: dict[int, list[Call]] = {}  # modules, by the function that made their output

    def install(self, module: Module) -> None:
        self.hook(module, MODULE_CALL, self._module_called)
        self.hook(module, _BACKWARD, self._going_backward)
        if self.sink.max_depth:
            self.hook(module, _APPLY, self._applied)

    def _type_name_at(self, holder: int, kind: str) -> int:
        """`type_` is the first string in both classes, and the members before it change often."""
        if kind not in self._name_offsets:
            for offset in range(8, _LARGEST_HEAD, 8):
                with contextlib.suppress(DbgextError):
                    if re.fullmatch(r"[A-Za-z]\w+", read_string(self.process.memory, holder + offset)):
                        self._name_offsets[kind] = offset
                        break
            else:
                raise DbgextError(f"this release's {kind} has no type name")
        return holder + self._name_offsets[kind]

    def _own_weights(self, module: int) -> dict[str, int]:
        """Its parameters and buffers, whose maps follow that of its children."""
        memory, children = self.process.memory, self._type_name_at(module, "module") + STRING_SIZE
        found = {
            read_string(memory, item): memory.pointer(item + STRING_SIZE)
            for table in (1, 2)
            for item in unordered_map_items(memory, children + table * _HASH_MAP_SIZE)
        }
        return {name: found[name] for name in sorted(found, reverse=True) if found[name]}  # weight, then bias

    def _name_children(self, module: int, path: str, depth: int = 0) -> None:
        memory = self.process.memory
        for name, tensor in self._own_weights(module).items():
            self._weights.setdefault(tensor, f"{path}.{name}" if path else name)
        is_wrapper = not path and "DataParallel" in (self.process.class_at(module) or "")
        for item in unordered_map_items(memory, self._type_name_at(module, "module") + STRING_SIZE):
            name, child = read_string(memory, item), memory.pointer(item + STRING_SIZE)
            # A pipeline's stages hold the same modules again, under names of their own.
            if child and depth < _DEEPEST and not name.startswith("__pp"):
                self._paths[child] = "" if is_wrapper else f"{path}.{name}" if path else name
                self._name_children(child, self._paths[child], depth + 1)

    def _tensors(self, vector: int) -> list[int]:
        memory = self.process.memory
        return [memory.pointer(item) for item in vector_items(memory, vector, _SHARED_POINTER_SIZE)]

    def _operand(self, slot: int, tensor: int, parameter: str) -> Operand:
        found = operand(slot, functools.partial(tensor_view, self.process, tensor))
        name = self._weights.get(tensor)
        return found._replace(parameter=parameter, is_weight=name is not None, weight_name=name)

    def _operands(self, vector: int, name: str) -> list[Operand]:
        tensors = enumerate(self._tensors(vector))
        return [self._operand(slot, tensor, f"{name}[{slot}]") for slot, tensor in tensors if tensor]

    def _call(self, thread: Thread, kind: str, phase: str = "forward") -> Call:
        result, holder, given = (argument(self.process, thread, number) for number in range(3))
        op = read_string(self.process.memory, self._type_name_at(holder, kind))
        origin = self._origins.of(thread, self.feed.callers(thread))._replace(phase=phase)
        read, written = ("input_tensors", "output_tensors") if phase == "forward" else _GRADIENTS
        inputs, outputs = lambda: self._operands(given, read), lambda: self._operands(result, written)
        call = Call(op, thread.id, origin, inputs, outputs, name=op, depth=int(kind == "function"))
        call.kind = kind_of(op, is_module=kind == "module")
        return call

    def _entered_root(self, thread: Thread, module: int) -> bool:
        """A step begins when an outermost module is called again."""
        is_new_step = not self._roots_of_step or module in self._roots_of_step
        if is_new_step:
            self._roots_of_step, self._paths, self._awaiting_gradient = set(), {}, {}
            self._weights = {}
        self._roots_of_step.add(module)
        self._name_children(module, self._paths.get(module, ""))
        return is_new_step and self.feed.begin_step(thread)

    def _module_called(self, thread: Thread) -> bool:
        result, module = (argument(self.process, thread, number) for number in range(2))
        is_root = not self._nesting[thread.id]
        stop = is_root and self._entered_root(thread, module)
        call = self._call(thread, "module")
        call.name = self._paths.get(module) or call.op
        call.origin = call.origin._replace(scope=self._paths.get(module) or None)
        given, made = call.inputs(), call.outputs
        weights = [
            self._operand(slot, tensor, name)
            for slot, (name, tensor) in enumerate(self._own_weights(module).items(), len(given))
        ]
        if self.sink.max_depth:  # its functions have the same inputs, and carry the edges
            call.inputs, call.outputs = list, lambda: _aside(made())
        else:
            call.inputs = lambda: given + weights

        def left(thread: Thread, returned: bool) -> bool:
            self._nesting[call.thread] -= 1
            for tensor in filter(None, self._tensors(result) if returned else []):
                if function := function_that_made(self.process, tensor):
                    self._awaiting_gradient.setdefault(function, []).append(call)
            stop = self.feed.leave(thread, call, returned)
            if is_root and returned:
                self.sink.results_seen(thread, call.step, _as_outputs(made()))
            return stop

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        self._nesting[thread.id] += 1
        return self.feed.enter(thread, call) or stop

    def _applied(self, thread: Thread) -> bool:
        return self.feed.follow(thread, self._call(thread, "function"), self.feed.caller(thread))

    def _going_backward(self, thread: Thread) -> bool:
        function, given = (argument(self.process, thread, number) for number in (1, 2))
        modules = self._awaiting_gradient.pop(function, [])
        is_leaf = (self.process.class_at(function) or "").endswith("::AccumulateGrad")
        if is_leaf or not (modules or self.sink.max_depth):
            return False
        call = self._call(thread, "function", "backward") if self.sink.max_depth else None

        def left(thread: Thread, returned: bool) -> bool:
            stop = call is not None and self.feed.leave(thread, call, returned)
            for module in modules if returned else []:  # a module's record is the gradient of its output
                origin = module.origin._replace(phase="backward")
                again = Call(
                    module.op,
                    thread.id,
                    origin,
                    list,
                    lambda: _aside(self._operands(given, _GRADIENTS[0])),
                    name=module.name,
                    kind=Kind.MODULE,
                )
                stop |= self.feed.enter(thread, again) | self.feed.leave(thread, again)
            return stop

        self.feed.on_leave(thread, self.feed.caller(thread), left)
        return call is not None and self.feed.enter(thread, call)
