"""The tensors that go into and come out of a call through PyTorch's dispatcher."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, Optional

from dbgext.host.base import Thread
from dbgext.native.arguments import REGISTERS, Home, homes_after_call
from dbgext.native.elf import Symbol
from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Process
from dbgext.native.stack import Frame
from dbgext.native.stl import STRING_SIZE, read_string, vector_items
from dbgext.runtimes import torch
from dbgext.runtimes.torch.schemas import Parameter, Signature
from dbgext.support.errors import DbgextError

Tensors = list[Optional[int]]  # addresses of tensors or of handles to them; None for one that is absent

_IVALUE_SIZE = 16
_LIST_ITEMS = 16  # c10::detail::ListImpl's vector, after its vtable and reference counts
_ENTRY_SCHEMA = 2 * STRING_SIZE  # OperatorEntry starts with its name and overload
_ARGUMENTS, _RETURNS = "c10::FunctionSchema.arguments_", "c10::FunctionSchema.returns_"
BOXED_SCHEMA = Schema(
    "torch-boxed",
    torch.SCHEMA.library,
    ("ATen/core/function_schema.h",),
    (_ARGUMENTS, _RETURNS, "c10::Argument."),
    torch.version,
    torch.SCHEMA.flags,
)


class Dispatch(NamedTuple):
    op: str
    inputs: Callable[[], Tensors]
    outputs: Callable[[Thread], Tensors]
    is_view: bool = False


class _Arguments:
    """The arguments of the function that called the hook, which it has long since moved elsewhere."""

    def __init__(self, process: Process, thread: Thread, function: Symbol, frame: Frame) -> None:
        self._process = process
        self._thread = thread
        self._function = function
        self._frame = frame

    @functools.cached_property
    def _homes(self) -> dict[int, Home]:
        key, (_, start, size) = ("argument homes", self._frame.pc), self._function
        if key not in self._process.cache:
            self._process.cache[key] = homes_after_call(
                self._process.host, range(start, start + size), key[1]
            )
        homes: dict[int, Home] = self._process.cache[key]
        return homes

    def word(self, number: int | None) -> int:
        caller = self._frame.caller() if number is not None and number >= len(REGISTERS) else None
        if number is not None and caller is not None:
            return self._process.memory.pointer(caller.sp + 8 * (number - len(REGISTERS)))
        if number is None or number not in self._homes:
            raise DbgextError("an argument could not be located")
        home = self._homes[number]
        if isinstance(home, str):
            return self._thread.register(home)
        base = self._frame.sp if home[0] == "rsp" else self._thread.register(home[0])
        return self._process.memory.pointer(base + home[1])


def _boxed_tensors(process: Process, values: range) -> Tensors:
    """The tensors among IValues, and in lists among them."""
    found: Tensors = []
    for value in values:
        payload, tag = process.memory.unpack("Qi", value)
        class_name = process.class_at(payload) if tag and payload >> 12 else None
        if class_name == "c10::detail::ListImpl":
            found += _boxed_tensors(
                process, vector_items(process.memory, payload + _LIST_ITEMS, _IVALUE_SIZE)
            )
        elif class_name and torch.find_impl(process, payload):
            found.append(payload)
    return found


def _parameter_tensors(process: Process, arguments: _Arguments, parameter: Parameter) -> Tensors:
    memory, name, first = process.memory, parameter.cxx_type, arguments.word(parameter.word)
    if name.startswith("at::Tensor"):
        return [first]
    if name.startswith("std::optional<at::Tensor>"):
        return [first if memory.integer(first + 8, 1) else None]
    if name.startswith("c10::ArrayRef") and parameter.word is not None:
        return [first + 8 * number for number in range(min(arguments.word(parameter.word + 1), 1 << 16))]
    if name.startswith("c10::IListRef"):
        data, count, tag = memory.unpack("QQi", first)
        if tag == 0:  # unboxed: an ArrayRef
            return [data + 8 * number for number in range(min(count, 1 << 16))]
        first = data  # boxed: a pointer to a c10::List
    items = memory.pointer(first)
    if process.class_at(items) != "c10::detail::ListImpl":
        raise DbgextError(f"an argument of type {name} cannot be read")
    return _boxed_tensors(process, vector_items(memory, items + _LIST_ITEMS, _IVALUE_SIZE))


def unboxed(
    process: Process, thread: Thread, function: Symbol, frame: Frame, signature: Signature
) -> Dispatch:
    arguments = _Arguments(process, thread, function, frame)

    def tensors(parameters: list[Parameter]) -> Tensors:
        return [
            each for parameter in parameters for each in _parameter_tensors(process, arguments, parameter)
        ]

    # An operator that returns nothing, such as _foreach_add_, has the arguments that it writes as outputs.
    written = [] if signature.results else tensors([each for each in signature.tensors if each.is_written])

    def outputs(thread: Thread) -> Tensors:
        found, result = list(written), thread.register("rax")
        for kind, offset in signature.results:
            if kind == "list":
                found += vector_items(process.memory, result + offset, 8)
            elif kind != "other":
                found.append(process.memory.pointer(result + offset))
        return found

    return Dispatch(signature.op, lambda: tensors(signature.tensors), outputs, signature.is_view)


def boxed(
    process: Process, thread: Thread, function: Symbol, frame: Frame, schemas: dict[str, str]
) -> Dispatch:
    """TorchScript, torch.ops and custom operators pass their arguments on a stack of IValues."""
    memory, facts = process.memory, facts_for(process, BOXED_SCHEMA)
    arguments = _Arguments(process, thread, function, frame)
    first = 0 if ".isra" in function.name or ".constprop" in function.name else 1  # a clone drops `this`
    entry, stack = memory.pointer(arguments.word(first)), arguments.word(first + 1)
    name, overload = read_string(memory, entry), read_string(memory, entry + STRING_SIZE)
    if "::" not in name or read_string(memory, entry + _ENTRY_SCHEMA) != name:
        raise DbgextError("a boxed operator's schema could not be located")
    taken, returned = (
        len(vector_items(memory, entry + _ENTRY_SCHEMA + facts[member], facts["c10::Argument."]))
        for member in (_ARGUMENTS, _RETURNS)
    )

    def top(count: int) -> Tensors:
        return _boxed_tensors(process, vector_items(memory, stack, _IVALUE_SIZE)[-count:]) if count else []

    op = ".".join(filter(None, (name.removeprefix("aten::"), overload)))
    result = schemas.get(op.replace(".", "_"), "").rpartition(") -> ")[2]
    written = [] if returned else top(taken)

    def outputs(thread: Thread) -> Tensors:
        # The call has dropped its own references, so a temporary among these is gone.
        return top(returned) + [each for each in written if each and torch.find_impl(process, each)]

    return Dispatch(op, lambda: top(taken), outputs, is_view="(a" in result and "!" not in result)
