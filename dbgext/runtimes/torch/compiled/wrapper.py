"""The Python module that Inductor generates: which values each of its lines reads and writes."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import NamedTuple

_LIBRARY_CALL = re.compile(r"(?:extern_kernels|aten|torch\.ops\.\w+)\.(\w+)")
_SIGNATURE = re.compile(r"\bkernel\(([^)]*)\)")
_SAME_MEMORY = ("reinterpret_tensor", "copy_misaligned")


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


@dataclass(eq=False)
class Statement:
    op: str
    is_kernel: bool
    parameters: list[Parameter] = field(default_factory=list)

    @property
    def reads(self) -> list[Value]:
        return [each.read for each in self.parameters if each.read]

    @property
    def writes(self) -> list[Value]:
        return [each.written for each in self.parameters if each.written]


class _Declared(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool
    is_loaded_first: bool


def _declarations(code: str) -> list[_Declared]:
    signature, found = _SIGNATURE.search(code), []
    for text in signature[1].split(",") if signature else []:
        assert signature
        name = re.findall(r"\w+", text)[-1]
        first_use = re.search(rf".*\b{name}\b.*", code[signature.end() :])
        is_stored = first_use and re.search(
            rf"store\({name}\b|^\s*{name}\[.*\] = |transpose_mxn", first_use[0]
        )
        found.append(_Declared(name, "*" in text, "*" in text and "const" not in text, not is_stored))
    return found


class Wrapper:
    def __init__(self, text: str) -> None:
        self._lines = text.splitlines()
        self._kernels: dict[str, list[_Declared]] = {}
        self._buffers: dict[str, _Buffer] = {}
        self.statements: dict[int, Statement] = {}  # by line, in order
        self.results: list[Value | None] = []
        self.changed_inputs: list[tuple[str, Value]] = []
        self.other_kernels: set[str] = set()  # their kinds, such as "triton"
        module = ast.parse(text)
        for each in module.body:
            if isinstance(each, ast.Assign) and isinstance(each.value, ast.Call):
                self._define(ast.unparse(each.targets[0]), each.value)
        for function in ast.walk(module):
            if isinstance(function, ast.FunctionDef) and not function.name.startswith(
                ("get_args", "benchmark")
            ):
                self._buffers = {}
                self._run(function.body)

    def _define(self, name: str, call: ast.Call) -> None:
        owner, _, kind = ast.unparse(call.func).partition(".")
        code = call.args[-1] if call.args else None
        if owner == "async_compile" and kind == "cpp_pybinding" and isinstance(code, ast.Constant):
            self._kernels[name] = _declarations(str(code.value))
        elif owner == "async_compile":
            self.other_kernels.add(kind)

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
            if isinstance(each, ast.Return) and isinstance(each.value, ast.Tuple):
                buffers = map(self._buffer, each.value.elts)
                self.results = [buffer.value if buffer else None for buffer in buffers]
            elif isinstance(each, ast.Assign) and isinstance(target := each.targets[0], ast.Name):
                self._assign(target.id, each.value, self._lines[each.lineno - 1])
            elif isinstance(each, ast.Expr) and isinstance(each.value, ast.Call):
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

    def _write(self, buffer: _Buffer, statement: Statement) -> Value:
        if buffer.value is None or buffer.is_reused or not buffer.has_parts:
            buffer.value = Value()
            self.changed_inputs += [(buffer.name, buffer.value)] if buffer.name else []
        buffer.value.writers.append(statement)
        buffer.is_reused = False
        return buffer.value

    def _call(self, call: ast.Call) -> Statement | None:
        name = ast.unparse(call.func)
        if name in self._kernels:
            statement = self._kernel_call(name, call)
        elif found := _LIBRARY_CALL.match(name):
            statement = self._library_call(found[1], call)
        else:
            return None
        self.statements[call.lineno] = statement
        return statement

    def _library_call(self, op: str, call: ast.Call) -> Statement:
        statement = Statement(op, is_kernel=False)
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

    def _kernel_call(self, name: str, call: ast.Call) -> Statement:
        statement, declarations = Statement(name, is_kernel=True), self._kernels[name]
        buffers = [
            self._buffer(given) if each.is_tensor else None for each, given in zip(declarations, call.args)
        ]
        filled = [buffer for each, buffer in zip(declarations, buffers) if each.is_written]
        for each, buffer in zip(declarations, buffers):
            if buffer is None:
                statement.parameters.append(Parameter(each.name, each.is_tensor))
                continue
            # A kernel may change only a part of a live tensor, so the rest is among its inputs.
            is_live = not (buffer.is_reused or buffer.has_parts)
            is_read = is_live or (each.is_loaded_first if each.is_written else not buffer.is_reused)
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
