"""The Python module that Inductor generates: which values each of its lines reads and writes."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.runtimes.torch.compiled.kernels import Kernel, kernels_in

_LIBRARY_CALL = re.compile(r"(?:extern_kernels|aten|torch\.ops\.\w+)\.(\w+)")
_SAME_MEMORY = ("reinterpret_tensor", "copy_misaligned", "copy_if_misaligned")
_PARTITION = "partition_"  # a part of the graph that can be a CUDA graph. It keeps the graph's variables
_PARTITION_CALL = re.compile(r"self\.partitions\[(\d+)\]")


@dataclass(eq=False)
class Value:
    """What a buffer holds between two writes."""

    writers: list[Statement] = field(default_factory=list)  # several, if they write it part by part
    name: str | None = None  # if it is one of the graph's inputs


@dataclass(eq=False)
class _Buffer:
    value: Value | None = None
    name: str | None = None
    is_reused: bool = False  # its value is dead, unless the next kernel works on it in place
    has_parts: bool = False


class Parameter(NamedTuple):
    name: str
    is_tensor: bool
    read: Value | None = None
    written: Value | None = None
    is_unfinished: bool = False  # the kernel itself fills a part of it before reading it
    is_a_whole_input: bool = False  # of the graph
    is_none: bool = False  # whatever number stands in for it


@dataclass(eq=False)
class Statement:
    op: str
    kernel: Kernel | None = None
    parameters: list[Parameter] = field(default_factory=list)
    numbers: list[Value] = field(default_factory=list)  # tensors on the CPU, which it is given as numbers

    @property
    def reads(self) -> list[Value]:
        return [each.read for each in self.parameters if each.read] + self.numbers

    @property
    def writes(self) -> list[Value]:
        return [each.written for each in self.parameters if each.written]


class Wrapper:
    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()
        module = ast.parse(text)
        self.kernels, self.other_kernels = kernels_in(module, text)
        self._buffers: dict[str, _Buffer] = {}
        self.statements: dict[int, Statement] = {}  # by line, in order
        self.results: list[Value | None] = []
        self.changed_inputs: list[tuple[str, Value]] = []
        methods = [each for node in module.body if isinstance(node, ast.ClassDef) for each in node.body]
        self._functions = {
            each.name: each
            for each in [*module.body, *methods]
            if isinstance(each, ast.FunctionDef) and not each.decorator_list
        }
        for name, function in self._functions.items():
            if not name.startswith(("get_args", "benchmark", _PARTITION)):
                self._buffers = {}
                self._run(function.body)
                if name == "call":
                    self.results = [each.value if each else None for each in self._returned(function)]

    def _returned(self, function: ast.FunctionDef) -> list[_Buffer | None]:
        returns = (each.value for each in ast.walk(function) if isinstance(each, ast.Return))
        return list(map(self._buffer, getattr(next(returns, None), "elts", [])))

    def _buffer(self, expression: ast.expr) -> _Buffer | None:
        if isinstance(expression, ast.Call) and ast.unparse(expression.func) in _SAME_MEMORY:
            return self._buffer(expression.args[0])
        if isinstance(expression, ast.Subscript):
            results = self._buffer(expression.value)
            return results and _Buffer(results.value)
        if not isinstance(expression, ast.Name):
            return None
        if expression.id not in self._buffers:  # a constant, or what no known line made
            self._buffers[expression.id] = _Buffer(Value(name=expression.id), expression.id)
        return self._buffers[expression.id]

    def _run(self, body: list[ast.stmt]) -> None:
        for each in body:
            if isinstance(each, ast.Assign) and isinstance(target := each.targets[0], ast.Name):
                self._assign(target.id, each.value, self._lines[each.lineno - 1])
            elif isinstance(each, (ast.Assign, ast.Expr)) and isinstance(each.value, ast.Call):
                self._call(each.value)
            elif isinstance(each, (ast.If, ast.While, ast.For, ast.With)):
                self._run([*each.body, *getattr(each, "orelse", [])])

    def _assign(self, name: str, expression: ast.expr, line: str) -> None:
        if buffer := self._buffer(expression):
            if line.endswith("# reuse"):
                buffer = _Buffer(buffer.value, buffer.name, is_reused=True)
            buffer.has_parts |= line.endswith("# alias")
            self._buffers[name] = buffer
        elif isinstance(expression, ast.Call):
            if statement := self._call(expression):
                self._buffers[name] = _Buffer(Value([statement]))
                statement.parameters.append(Parameter("", True, written=self._buffers[name].value))
            elif ast.unparse(expression.func).startswith(("empty", "alloc_from_pool")):
                self._buffers[name] = _Buffer()
            elif whole := self._receiver(
                expression
            ):  # it finishes a kernel's work, as by adding partial sums
                self._buffers[name] = _Buffer(whole.value)

    def _receiver(self, node: ast.expr) -> _Buffer | None:
        """Return the buffer at which a chain of methods begins."""
        while isinstance(node, (ast.Call, ast.Attribute, ast.Subscript)):
            node = node.func if isinstance(node, ast.Call) else node.value
        return self._buffers.get(node.id) if isinstance(node, ast.Name) else None

    def _write(self, buffer: _Buffer, statement: Statement) -> Value:
        if buffer.value is None or buffer.is_reused or not buffer.has_parts:
            buffer.value = Value()
            self.changed_inputs += [(buffer.name, buffer.value)] if buffer.name else []
        buffer.value.writers.append(statement)
        buffer.is_reused = False
        return buffer.value

    def _call(self, call: ast.Call) -> Statement | None:
        name = ast.unparse(call.func)
        kernel = self.kernels.get(name.removesuffix(".run"))
        if kernel:
            statement = self._kernel_call(kernel, call)
        elif found := _LIBRARY_CALL.match(name):
            statement = self._library_call(found[1], call)
        elif name.endswith(".copy_") and (target := self._receiver(call)):  # to another device
            statement = self._library_call("device_put", call)
            statement.parameters.append(Parameter("out", True, written=self._write(target, statement)))
        else:
            if found := _PARTITION_CALL.fullmatch(name):
                self._run(self._functions[_PARTITION + found[1]].body)
            return None
        self.statements[call.lineno] = statement
        return statement

    def _library_call(self, op: str, call: ast.Call) -> Statement:
        statement = Statement(op)
        for name, given in [
            *(("", each) for each in call.args),
            *((each.arg, each.value) for each in call.keywords),
        ]:
            for buffer in filter(
                None, map(self._buffer, given.elts if isinstance(given, ast.List) else [given])
            ):
                if name == "out":
                    statement.parameters.append(Parameter(name, True, written=self._write(buffer, statement)))
                else:
                    statement.parameters.append(Parameter("", True, buffer.value))
        return statement

    def _kernel_call(self, kernel: Kernel, call: ast.Call) -> Statement:
        statement, declarations = Statement(kernel.op, kernel), kernel.parameters_for(len(call.args))
        buffers = [
            self._buffer(given) if each.is_tensor and not each.is_scratch else None
            for each, given in zip(declarations, call.args)
        ]
        for given in call.args:
            if isinstance(given, ast.Call) and isinstance(method := given.func, ast.Attribute):
                tensor = self._buffer(method.value) if method.attr == "item" else None
                statement.numbers += [tensor.value] if tensor and tensor.value else []
        filled = [buffer for each, buffer in zip(declarations, buffers) if each.is_written]
        for each, buffer in zip(declarations, buffers):
            if buffer is None:
                statement.parameters.append(Parameter(each.name, each.is_tensor, is_none=each.is_none))
                continue
            if buffer.value is None and buffer not in filled and each.is_loaded_first:
                buffer.value = Value()  # a line that is not understood has written it
            # A kernel may change only a part of a live tensor, so the rest is among its inputs.
            is_live = not (buffer.is_reused or buffer.has_parts)
            is_refilled = buffer.is_reused and buffer in filled
            is_read = is_live or (each.is_loaded_first if each.is_written else not is_refilled)
            is_unfinished = buffer.has_parts and not each.is_written and buffer in filled
            statement.parameters.append(
                Parameter(each.name, True, buffer.value if is_read else None, is_unfinished=is_unfinished)
            )
        for place, (each, buffer) in enumerate(zip(declarations, buffers)):
            if buffer and each.is_written:
                written = self._write(buffer, statement)
                statement.parameters[place] = statement.parameters[place]._replace(
                    written=written, is_a_whole_input=ast.unparse(call.args[place]) == buffer.name
                )
        return statement
