"""The arguments and results of `at::_ops::NAME::call`, which takes them as any C++ function does."""

from __future__ import annotations

import re
import struct
from typing import Any, NamedTuple

from dbgext.debugger.host.base import Thread
from dbgext.native.arguments import REGISTERS, Passing, assign_words, parameter_types
from dbgext.native.process import Process
from dbgext.native.stl import vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.torch.boxed import listed_tensors
from dbgext.runtimes.torch.calls import Dispatch, Tensors
from dbgext.runtimes.torch.enums import device_name, enum_name
from dbgext.runtimes.torch.frame import STACK, SavedArguments
from dbgext.runtimes.torch.schemas import Argument, OperatorSchema, schema_named
from dbgext.support.demangle import demangle
from dbgext.support.errors import DbgextError
from dbgext.support.log import logger
from dbgext.tensor.memory import Memory

_MOST_ITEMS = 1 << 20
_SYMBOLIC_BELOW = -(1 << 62)
_SCALAR_SIZE, _SCALAR_VALUE = 32, 16
_SCALAR_FORMATS = ("d", "q", "Q", "dd", "?")  # by c10::Scalar::Tag
# Types that lie in their registers. A std::optional has its flag right behind the value.
_PLAIN = {
    "bool": "?", "long": "q", "double": "d", "signed char": "b", "c10::Device": "bb", "c10::ScalarType": "b",
    "c10::Layout": "b", "c10::MemoryFormat": "b", "c10::QScheme": "b", "c10::Stream": "qq",
    "std::basic_string_view": "QQ", "c10::ArrayRef": "QQ",
    **{f"std::array<bool, {count}ul>": "?" * count for count in range(2, 5)},
}  # fmt: skip
# Types that are passed by address, with their sizes.
_BY_ADDRESS = {"c10::SymInt": 8, "c10::Scalar": _SCALAR_SIZE, "at::Generator": 8, "c10::Storage": 8}


class Parameter(NamedTuple):
    declared: Argument
    type: str  # in C++, without std::optional and without a template's arguments
    item: str  # the type of a list's items
    is_optional: bool
    words: tuple[tuple[str, int], ...]  # the register or place on the stack of each eight bytes


class Signature(NamedTuple):
    schema: OperatorSchema
    parameters: list[Parameter]
    results: list[tuple[str, int]]  # "tensor", "reference" or "list", and an offset
    numbers: list[str]  # see layouts_of
    optional_numbers: list[str]


def _split_type(cxx: str) -> tuple[str, str, bool]:
    cxx = cxx.removesuffix("&").removesuffix(" const").replace(" >", ">")
    cxx = re.sub(r"^c10::OptionalArrayRef<(.*)", r"std::optional<c10::ArrayRef<\1>", cxx)
    inner = re.fullmatch(r"(?:std|c10)::optional<(.*)>", cxx)
    cxx = inner[1] if inner else cxx
    name, _, item = (cxx, "", "") if cxx in _PLAIN else cxx.partition("<")
    return name, item[:-1], inner is not None


def _passing(cxx: str) -> Passing | None:
    name, _, is_optional = _split_type(cxx)
    if name not in _PLAIN:
        return Passing(1) if name in _BY_ADDRESS else None
    words = (struct.calcsize(_PLAIN[name]) + is_optional + 7) // 8
    return Passing(words - 1, 1) if name == "double" else Passing(words, in_memory=words > 2)


def _parameters(schema: OperatorSchema, types: list[str], taken: int) -> list[Parameter]:
    parameters, floats, is_lost = [], 0, False
    for declared, cxx, word in zip(schema.arguments, types, assign_words(types, _passing, taken)):
        need = Passing(1) if cxx.endswith("&") else _passing(cxx)
        is_lost |= need is None
        if need is None or is_lost:
            words = []
        elif word is not None and word >= len(REGISTERS):
            words = [(STACK, 8 * (word - len(REGISTERS) + n)) for n in range(need.integers + need.floats)]
        else:
            words = [(f"xmm{floats}", 0)] * need.floats
            words += [(name, 0) for name in REGISTERS[word:][: need.integers]]
            floats += need.floats
        parameters.append(Parameter(declared, *_split_type(cxx), tuple(words)))
    return parameters


def _results(returns: tuple[Argument, ...]) -> list[tuple[str, int]]:
    """libstdc++ stores the members of a tuple in reverse."""
    results, offset = [], 0
    for each in reversed(returns):
        is_list = each.type == "Tensor[]"
        if each.type.startswith("Tensor"):
            is_reference = each.is_written and len(returns) > 1
            results.append(("list" if is_list else "reference" if is_reference else "tensor", offset))
        offset += 24 if is_list else 8
    return results[::-1]


def signature_of(symbol: str, schemas: dict[str, str]) -> Signature:
    cxx = demangle(symbol)
    schema = schema_named(cxx.removeprefix("at::_ops::").partition("::call(")[0], schemas)
    in_memory = len(schema.returns) > 1 or any(
        "[]" in each.type
        or each.type == "Scalar"
        or (each.type.startswith(("Tensor", "Sym")) and not each.is_written)
        for each in schema.returns
    )
    parameters = _parameters(schema, parameter_types(cxx), int(in_memory))
    numbers: tuple[list[str], list[str]] = ([], [])
    for each in parameters:
        if each.type == "c10::SymInt" and each.words and each.words[0][0] != STACK:
            numbers[each.is_optional].append(each.words[0][0])
    return Signature(schema, parameters, _results(schema.returns), *numbers)


def _scalar(raw: bytes) -> Any:
    if raw[0] >= len(_SCALAR_FORMATS):
        raise DbgextError("a number is symbolic")
    parts = struct.unpack_from(_SCALAR_FORMATS[raw[0]], raw, _SCALAR_VALUE)
    return complex(*parts) if len(parts) > 1 else parts[0]


def _items(memory: Memory, item: str, data: int, count: int) -> list[Any]:
    if count > _MOST_ITEMS:
        raise DbgextError("a list is too long to be one")
    if item == "at::Tensor":
        return list(range(data, data + 8 * count, 8))
    if item == "c10::Scalar":
        return [_scalar(memory.read(data + _SCALAR_SIZE * n, _SCALAR_SIZE)) for n in range(count)]
    found = list(memory.unpack(f"{count}{'d' if item == 'double' else 'q'}", data))
    if item == "c10::SymInt" and min(found, default=0) < _SYMBOLIC_BELOW:
        raise DbgextError("a size is symbolic")
    return found


def _plain_value(memory: Memory, saved: SavedArguments, parameter: Parameter) -> Any:
    def read(start: int, size: int) -> bytes:
        name, offset = parameter.words[start // 8]
        return saved.read(name, offset + start % 8, size)

    layout = _PLAIN[parameter.type]
    size = struct.calcsize(layout)
    if parameter.is_optional and read(size, 1) == b"\0":
        return None
    parts = struct.unpack(layout, read(0, 8) + read(8, 8) if size > 8 else read(0, size))
    if parameter.type == "c10::ArrayRef":
        return _items(memory, parameter.item, *parts)
    if parameter.type == "std::basic_string_view":
        return memory.read(parts[1], min(parts[0], _MOST_ITEMS)).decode("utf-8", "replace")
    if parameter.type == "c10::Device":
        return device_name(*parts)
    return list(parts) if len(parts) > 1 else enum_name(parameter.declared.type, parts[0])


def _addressed_value(saved: SavedArguments, parameter: Parameter) -> Any:
    (name, offset), size = parameter.words[0], _BY_ADDRESS[parameter.type]
    if parameter.is_optional and saved.pointed_to(name, size, 1, offset) == b"\0":
        return None
    if parameter.type == "c10::Scalar":
        return _scalar(saved.pointed_to(name, 0, size, offset))
    if parameter.type != "c10::SymInt":
        return parameter.declared.type.rstrip("?").lower()
    number = int.from_bytes(saved.pointed_to(name, 0, size, offset), "little", signed=True)
    if number < _SYMBOLIC_BELOW:
        raise DbgextError("a size is symbolic")
    return number


def _tensors(process: Process, saved: SavedArguments, parameter: Parameter) -> list[tuple[str, int | None]]:
    memory, name, first = process.memory, parameter.declared.name, saved.pointer(*parameter.words[0])
    if parameter.type == "at::Tensor":
        return [(name, None if parameter.is_optional and not memory.integer(first + 8, 1) else first)]
    if parameter.type == "c10::ArrayRef":
        listed = _items(memory, "at::Tensor", first, saved.pointer(*parameter.words[1]))
    elif parameter.type == "c10::IListRef":
        data, count, is_boxed = memory.unpack("QQi", first)
        listed = (
            listed_tensors(process, memory.pointer(data))
            if is_boxed
            else _items(memory, "at::Tensor", data, count)
        )
    else:
        listed = listed_tensors(process, memory.pointer(first))
    return [(f"{name}[{n}]", each) for n, each in enumerate(listed) if each is not None]


def unboxed(process: Process, saved: SavedArguments, signature: Signature) -> Dispatch:
    memory, failure = process.memory, None
    arguments: dict[str, Any] = {}
    inputs: list[tuple[str, int | None]] = []
    for parameter in signature.parameters:
        name, is_tensor = parameter.declared.name, parameter.declared.type.startswith("Tensor")
        try:
            if not parameter.words:
                raise DbgextError("an argument could not be located")
            if is_tensor:
                inputs += _tensors(process, saved, parameter)
            elif parameter.type in _PLAIN:
                arguments[name] = _plain_value(memory, saved, parameter)
            elif parameter.type in _BY_ADDRESS:
                arguments[name] = _addressed_value(saved, parameter)
            else:
                raise DbgextError(f"an argument has the unknown type {parameter.type}")
        except DbgextError as error:
            logger(__name__).info("%s of %s: %s", name, signature.schema.op, error.cause)
            failure = error.cause if is_tensor else failure
            if not is_tensor:
                arguments[name] = UNREADABLE

    def results(thread: Thread) -> Tensors:
        found: Tensors = []
        result = thread.register("rax")
        for kind, offset in signature.results:
            at = result + offset
            found += vector_items(memory, at, 8) if kind == "list" else [memory.pointer(at)]
        return found

    return Dispatch(signature.schema, arguments, inputs, results, failure)
