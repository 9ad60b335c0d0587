"""TorchScript, torch.ops and custom operators pass their arguments on a stack of IValues."""

from __future__ import annotations

import struct
from typing import Any

from dbgext.debugger.host.base import Thread
from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Process
from dbgext.native.stl import STRING_SIZE, read_string, vector_items
from dbgext.runtimes import torch
from dbgext.runtimes.torch.calls import Dispatch, Tensors
from dbgext.runtimes.torch.enums import device_name, enum_name
from dbgext.runtimes.torch.schemas import Argument, OperatorSchema, parse_schema
from dbgext.support.errors import DbgextError

_IVALUE_SIZE = 16
_PAYLOAD = 16  # a list's vector, a string or a complex number, after its vtable and reference counts
_ENTRY_SCHEMA = 2 * STRING_SIZE  # OperatorEntry starts with its name and overload
_ARGUMENTS, _RETURNS = "c10::FunctionSchema.arguments_", "c10::FunctionSchema.returns_"
_ALIAS, _IS_WRITE, _TAG = "c10::Argument.alias_info_", "c10::AliasInfo.isWrite_", "c10::IValue::Tag"
_TAGS = (
    "None", "Tensor", "Double", "ComplexDouble", "Int", "Bool", "String", "GenericList", "Device",
    "Generator", "Storage", "Object",
)  # fmt: skip
SCHEMA = Schema(
    "torch-boxed",
    torch.SCHEMA.library,
    ("ATen/core/function_schema.h",),
    (_ARGUMENTS, _RETURNS, "c10::Argument.", _ALIAS, _IS_WRITE, *(f"{_TAG}.{name}" for name in _TAGS)),
    torch.version,
    torch.SCHEMA.flags,
    enums=frozenset([_TAG]),
)


class _Tensor(int):
    """The address of a TensorImpl, as opposed to a number."""


def listed_tensors(process: Process, items: int) -> Tensors:
    """Of a c10::List whose items are tensors or None."""
    if process.class_at(items) != "c10::detail::ListImpl":
        raise DbgextError("a list of tensors cannot be read")
    values = vector_items(process.memory, items + _PAYLOAD, _IVALUE_SIZE)
    return [payload if tag else None for payload, tag in (process.memory.unpack("Qi", at) for at in values)]


def _value(process: Process, address: int) -> Any:
    memory = process.memory
    raw, number = memory.unpack("8si", address)
    tag, payload = facts_for(process, SCHEMA).names(_TAG).get(number), int.from_bytes(raw, "little")
    if tag in ("Double", "Int", "Bool"):
        return struct.unpack_from({"Double": "<d", "Int": "<q", "Bool": "?"}[tag], raw)[0]
    if tag == "Tensor":
        return _Tensor(payload)
    if tag == "GenericList":
        return [_value(process, at) for at in vector_items(memory, payload + _PAYLOAD, _IVALUE_SIZE)]
    if tag == "String":
        text, length = memory.unpack("QQ", payload + _PAYLOAD)
        return memory.read(text, length).decode("utf-8", "replace")
    if tag == "Device":
        return device_name(*struct.unpack_from("bb", raw))
    if tag == "ComplexDouble":
        return complex(*memory.unpack("dd", payload + _PAYLOAD))
    return None if tag == "None" else (tag or "object").lower()


def _tensors_in(name: str, value: Any) -> list[tuple[str, int | None]]:
    if isinstance(value, list):
        return [found for n, each in enumerate(value) for found in _tensors_in(f"{name}[{n}]", each)]
    return [(name, int(value))] if isinstance(value, _Tensor) else []


def _schema_at(process: Process, entry: int, texts: dict[str, str]) -> OperatorSchema:
    memory, facts = process.memory, facts_for(process, SCHEMA)
    name, overload = read_string(memory, entry), read_string(memory, entry + STRING_SIZE)
    if "::" not in name or read_string(memory, entry + _ENTRY_SCHEMA) != name:
        raise DbgextError("a boxed operator's schema could not be located")
    op = ".".join(filter(None, (name.removeprefix("aten::"), overload)))

    def declared(member: str) -> list[Argument]:
        found = []
        for at in vector_items(memory, entry + _ENTRY_SCHEMA + facts[member], facts["c10::Argument."]):
            alias = memory.pointer(at + facts[_ALIAS])
            is_written = bool(alias and memory.integer(alias + facts[_IS_WRITE], 1))
            found.append(Argument(read_string(memory, at), "", is_written, bool(alias)))
        return found

    # The text has the types, but another registration may have the same name.
    text = texts.get(op.replace(".", "_"))
    types = {each.name: each.type for each in parse_schema(text).arguments} if text else {}
    arguments = tuple(each._replace(type=types.get(each.name, "")) for each in declared(_ARGUMENTS))
    return OperatorSchema(op, arguments, tuple(declared(_RETURNS)))


def boxed(process: Process, handle: int, stack: int, texts: dict[str, str]) -> Dispatch:
    """`handle` and `stack` are the arguments of Dispatcher::callBoxed."""
    schema = _schema_at(process, process.memory.pointer(handle), texts)

    def top(count: int) -> list[Any]:
        values = vector_items(process.memory, stack, _IVALUE_SIZE)
        return [_value(process, at) for at in values[len(values) - count :]]

    def results(thread: Thread) -> Tensors:
        return [tensor for _, tensor in _tensors_in("", top(len(schema.returns)))]

    arguments: dict[str, Any] = {}
    inputs: list[tuple[str, int | None]] = []
    for declared, value in zip(schema.arguments, top(len(schema.arguments))):
        inputs += (tensors := _tensors_in(declared.name, value))
        if value is None and declared.type == "Tensor?":  # it keeps its slot, as in an unboxed call
            inputs.append((declared.name, None))
        if not (tensors or declared.type.startswith("Tensor")):
            arguments[declared.name] = enum_name(declared.type, value)
    return Dispatch(schema, arguments, inputs, results)
