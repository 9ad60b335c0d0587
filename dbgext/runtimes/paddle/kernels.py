"""A call of a phi kernel by dygraph, read from the kernel's C++ signature and the calling convention."""

from __future__ import annotations

import functools
import struct
from typing import Any, NamedTuple

from dbgext.debugger.host.base import Thread
from dbgext.native.arguments import Passing, assign_words, parameter_types
from dbgext.native.process import Process
from dbgext.native.stack import argument
from dbgext.native.stl import vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.paddle.attributes import NUMBERS, dtype_name, note_value, read_value, type_of
from dbgext.runtimes.paddle.ports import Operator, Port
from dbgext.runtimes.paddle.signatures import signature_of

_OPTIONAL_VALUE = 16  # paddle::optional aligns its storage for any type


class _Parameter(NamedTuple):
    cxx_type: str
    kind: str  # as `type_of` names it
    place: int | str  # an argument's number, or a floating-point register


def _passing(cxx_type: str) -> Passing:
    # Any other class that a kernel takes by value is a vector or a string, which goes by hidden pointer.
    return Passing(0, 1) if cxx_type in ("float", "double") else Passing(2 if cxx_type == "phi::Place" else 1)


@functools.lru_cache(maxsize=4096)
def _parameters(signature: str) -> tuple[list[_Parameter], list[_Parameter], list[_Parameter]]:
    """The inputs, the attributes and the outputs."""
    types, floats = parameter_types(signature), 0
    inputs, attributes, outputs = groups = list[_Parameter](), list[_Parameter](), list[_Parameter]()
    for name, word in list(zip(types, assign_words(types, _passing)))[1:]:  # after the device's context
        is_tensor = ("Tensor" in name or "SelectedRows" in name) and not (
            "ScalarBase" in name or "IntArray" in name
        )
        group = attributes if not is_tensor else inputs if "const" in name else outputs
        group.append(_Parameter(name, type_of(name), f"xmm{floats}" if word is None else word))
        floats += word is None
    return groups


def _tensors(process: Process, thread: Thread, parameter: _Parameter) -> list[int]:
    memory, address = process.memory, argument(process, thread, int(parameter.place))
    if parameter.cxx_type.startswith("paddle::optional"):
        address = address + _OPTIONAL_VALUE if memory.integer(address, 1) else 0
    if "std::vector" in parameter.cxx_type and address:
        return [memory.pointer(item) for item in vector_items(memory, address, 8)]
    return [address]


def _value(process: Process, thread: Thread, parameter: _Parameter) -> Any:
    if isinstance(parameter.place, str):
        return struct.unpack_from(NUMBERS[parameter.kind][0], thread.wide_register(parameter.place))[0]
    word = argument(process, thread, parameter.place)
    if parameter.cxx_type in NUMBERS:
        return struct.unpack_from(NUMBERS[parameter.kind][0], word.to_bytes(8, "little"))[0]
    if parameter.cxx_type == "phi::DataType":
        return dtype_name(process, word & 0xFFFFFFFF).lower()
    return read_value(process, parameter.kind, word)


def kernel_operator(process: Process, thread: Thread, op: str, cxx_signature: str) -> Operator:
    """At the kernel's first instruction."""
    inputs, attributes, outputs = _parameters(cxx_signature)
    signature = signature_of(f"kernel.{op}", len(inputs), len(attributes), len(outputs))

    def ports(parameters: list[_Parameter], names: tuple[str, ...] | None) -> list[Port]:
        return [
            Port(address, names[number] if names else None)
            for number, each in enumerate(parameters)
            for address in _tensors(process, thread, each)
        ]

    arguments = {"others": UNREADABLE} if attributes and not signature else {}
    for name, each in zip(signature.attributes if signature else (), attributes):
        note_value(arguments, name, each.kind, functools.partial(_value, process, thread, each))
    written = ports(outputs, signature.outputs if signature else None)
    return Operator(op, ports(inputs, signature.inputs if signature else None), lambda: written, arguments)
