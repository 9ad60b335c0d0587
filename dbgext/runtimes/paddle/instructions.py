"""The default executor's instructions. Their classes are private, so each field is found or checked."""

from __future__ import annotations

import contextlib
import functools
import re
import struct
from typing import Any

from dbgext.capture.calls import Label
from dbgext.native.facts import facts_for
from dbgext.native.process import Process
from dbgext.native.rtti import member_getters
from dbgext.native.stl import read_string, vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.paddle.attributes import (
    ATTRIBUTES,
    INPUT_RANGES,
    INPUTS,
    KERNEL_SCHEMA,
    KERNEL_VARIANT,
    OUTPUT_RANGES,
    OUTPUTS,
    VARIANT_SIZE,
    note_value,
    read_value,
    variant_type,
)
from dbgext.runtimes.paddle.pir import Operation, Source
from dbgext.runtimes.paddle.ports import Operator, Port, Role
from dbgext.runtimes.paddle.signatures import Signature, signature_of
from dbgext.support.errors import DbgextError

_INLINE_ITEMS = 16  # where a small_vector's own storage starts


def _name_offset(process: Process, instruction: int) -> int:
    """The virtual Name() is a single `lea`, which gives the string's offset away."""
    for offset in member_getters(process.memory, instruction):
        with contextlib.suppress(DbgextError):
            if re.fullmatch(r"\w+\.[\w.]+", read_string(process.memory, instruction + offset)):
                return offset
    raise DbgextError(f"{process.class_at(instruction)} has no readable name")


def _operation(process: Process, instruction: int) -> Operation:
    """So does the virtual Operation(), which is a single `mov`."""
    memory = process.memory
    key = ("paddle operation", memory.pointer(instruction))
    if key not in process.cache:
        process.cache[key] = None
        for offset in member_getters(memory, instruction, loads=True):
            with contextlib.suppress(DbgextError):
                if Operation(process, memory.pointer(instruction + offset)).name:
                    process.cache[key] = offset
    if process.cache[key] is None:
        raise DbgextError("the instruction has no readable operation")
    return Operation(process, memory.pointer(instruction + process.cache[key]))


def _context_offset(process: Process, instruction: int) -> int | None:
    """A KernelContext starts with a device context, and its small vectors point into themselves."""
    facts, memory = facts_for(process, KERNEL_SCHEMA), process.memory
    size = min(memory.pointer(instruction - 8) & ~7, 1 << 14)  # malloc's header
    words = struct.unpack(f"<{size // 8 - 1}Q", memory.read(instruction, size - 8))
    ranges = (facts[INPUT_RANGES], facts[OUTPUT_RANGES])
    for offset in range(0, size - 8 - max(ranges), 8):
        is_inline = [words[(offset + at) // 8] == instruction + offset + at + _INLINE_ITEMS for at in ranges]
        if all(is_inline) and (process.class_at(words[offset // 8]) or "").endswith("Context"):
            return offset
    return None


def instruction_name(process: Process, instruction: int) -> str:
    key = ("paddle name", process.memory.pointer(instruction))
    if key not in process.cache:
        process.cache[key] = _name_offset(process, instruction)
    return read_string(process.memory, instruction + process.cache[key])


class _Context:
    """A phi::KernelContext."""

    def __init__(self, process: Process, address: int) -> None:
        self._process, self._address, self._facts = process, address, facts_for(process, KERNEL_SCHEMA)

    def items(self, member: str, size: int) -> range:
        first, count = self._process.memory.unpack("QI", self._address + self._facts[member])
        return range(first, first + size * min(count, 1 << 16), size)

    def tensors(self, member: str, ranges: str) -> list[list[int]]:
        """For each parameter."""
        memory = self._process.memory
        found = list(map(memory.pointer, self.items(member, 8)))
        return [found[slice(*memory.unpack("ii", each))] for each in self.items(ranges, 8)]

    def attributes(self) -> range:
        return self.items(ATTRIBUTES, self._facts[VARIANT_SIZE])


def _attributes(
    process: Process, context: _Context, signature: Signature
) -> tuple[dict[str, Any], list[Port]]:
    """Their values, and the tensors of those that other operators computed, such as a shape."""
    memory, values, ports = process.memory, dict[str, Any](), []
    for name, address in zip(signature.attributes, context.attributes()):
        kind = variant_type(process, address, KERNEL_VARIANT)
        note_value(values, name, kind, functools.partial(read_value, process, kind, address))
        if kind == "TensorRef" and name in signature.scalars and len(values[name]) == 1:
            (values[name],) = values[name]
        if kind.startswith("TensorRef"):
            places = vector_items(memory, address, 8) if kind.endswith("[]") else [address]
            ports += [Port(memory.pointer(each), name, Role.COMPUTED) for each in places]
    return values, ports


def instruction_operator(process: Process, instruction: int) -> Operator:
    name, key = (
        instruction_name(process, instruction),
        ("paddle context", process.memory.pointer(instruction)),
    )
    if process.cache.get(key) is None:
        process.cache[key] = _context_offset(process, instruction)
    if process.cache[key] is None:
        raise DbgextError(f"{name} is not a phi kernel, so its tensors cannot be found")
    context = _Context(process, instruction + process.cache[key])
    read, written = context.tensors(INPUTS, INPUT_RANGES), context.tensors(OUTPUTS, OUTPUT_RANGES)
    signature = signature_of(name, len(read), len(context.attributes()), len(written))
    arguments, computed = _attributes(process, context, signature) if signature else ({}, [])
    is_whole = not name.startswith("onednn") if signature else not context.attributes()
    sources: dict[str | None, list[Source]] = {}
    fetched: dict[tuple[int, int], list[Label]] = {}
    with contextlib.suppress(DbgextError):  # tensors are worth having without their roles
        operation = _operation(process, instruction)
        fetched = operation.fetched()
        if signature:
            sources = dict(zip(signature.operands, operation.sources()))
            if not is_whole:  # it lists the attributes that its kernel gets through the context
                listed = operation.attributes("extra_args").get("extra_args", ())
                arguments.update(operation.attributes(*dict.fromkeys([*signature.extras, *listed])))
                is_whole = True
    arguments.update({} if is_whole else {"others": UNREADABLE})

    inputs = []
    for number, tensors in enumerate(read):
        parameter = signature.inputs[number] if signature else None
        known = sources.get(parameter, [])
        known = known if len(known) == len(tensors) else [(Role.UNKNOWN, None)] * len(tensors)
        inputs += [Port(tensor, parameter, *source) for tensor, source in zip(tensors, known)]
    outputs = [
        Port(
            tensor,
            signature.outputs[number] if signature else None,
            Role.COMPUTED,
            labels=tuple(fetched.get((number, part), ())),
        )
        for number, tensors in enumerate(written)
        for part, tensor in enumerate(tensors)
    ]
    return Operator(name, inputs + computed, lambda: outputs, arguments)
