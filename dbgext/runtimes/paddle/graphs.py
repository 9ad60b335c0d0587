"""The operators of Paddle's graph executors. These classes are private, so each field is found or checked."""

from __future__ import annotations

import re
import struct
from typing import NamedTuple, Optional

from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Process
from dbgext.native.stl import MAP_SIZE, STRING_SIZE, map_items, read_string, unordered_map_items, vector_items
from dbgext.runtimes import paddle
from dbgext.support.errors import DbgextError

Tensors = list[tuple[Optional[str], int]]  # a name and an address, which is 0 for an absent tensor

_INPUTS, _OUTPUTS, _INPUT_RANGES, _OUTPUT_RANGES = (
    f"phi::KernelContext.{name}" for name in ("inputs_", "outputs_", "input_range_", "output_range_")
)
VARIADIC_FUNCTION = "phi::Kernel.variadic_fn_"
KERNEL_SCHEMA = Schema(
    "paddle-kernels",
    paddle.LIBRARIES,
    ("paddle/phi/core/kernel_context.h", "paddle/phi/core/kernel_factory.h"),
    (_INPUTS, _OUTPUTS, _INPUT_RANGES, _OUTPUT_RANGES, VARIADIC_FUNCTION),
    paddle.version,
    lambda include: ["-std=c++17"],
)

_INLINE_ITEMS = 16  # where a small_vector's own storage starts
_MEMBER_GETTER = re.compile(
    rb"(?:\xf3\x0f\x1e\xfa)?\x48\x8d\x87(....)\xc3", re.DOTALL
)  # lea N(%rdi),%rax; ret
_SCOPE_PARENT = 80
_OPERATOR_TYPE = 8


class Variable(NamedTuple):
    slot: str
    name: str


class Operator(NamedTuple):
    name: str
    inputs: Tensors
    outputs: Tensors


def _name_offset(process: Process, instruction: int) -> int:
    """The virtual Name() is a single `lea`, which gives the string's offset away."""
    memory = process.memory
    for function in memory.unpack("8Q", memory.pointer(instruction)):
        try:
            if found := _MEMBER_GETTER.match(memory.read(function, 12)):
                offset = int.from_bytes(found[1], "little")
                if re.fullmatch(r"\w+\.[\w.]+", read_string(memory, instruction + offset)):
                    return offset
        except DbgextError:
            continue
    raise DbgextError(f"{process.class_at(instruction)} has no readable name")


def _context_offset(process: Process, instruction: int) -> int | None:
    """A KernelContext starts with a device context, and its small vectors point into themselves."""
    facts, memory = facts_for(process, KERNEL_SCHEMA), process.memory
    size = min(memory.pointer(instruction - 8) & ~7, 1 << 14)  # malloc's header
    words = struct.unpack(f"<{size // 8 - 1}Q", memory.read(instruction, size - 8))
    ranges = (facts[_INPUT_RANGES], facts[_OUTPUT_RANGES])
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


def instruction_operator(process: Process, instruction: int) -> Operator:
    facts, memory = facts_for(process, KERNEL_SCHEMA), process.memory
    name, key = instruction_name(process, instruction), ("paddle context", memory.pointer(instruction))
    if process.cache.get(key) is None:
        process.cache[key] = _context_offset(process, instruction)
    if process.cache[key] is None:
        raise DbgextError(f"{name} is not a phi kernel, so its tensors cannot be found")

    def tensors(member: str) -> Tensors:
        items, count = memory.unpack("QI", instruction + process.cache[key] + facts[member])
        return [(None, address) for address in memory.unpack(f"{min(count, 1 << 16)}Q", items)]

    return Operator(name, tensors(_INPUTS), tensors(_OUTPUTS))


class Scopes:
    """Finds the variables of legacy operators by name."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._known: dict[int, tuple[int, dict[str, int]]] = {}

    def forget(self) -> None:
        self._known = {}

    def _variable(self, scope: int, name: str) -> int:
        memory = self._process.memory
        while scope:
            count = memory.pointer(scope + 24)
            if self._known.get(scope, (None,))[0] != count:
                items = unordered_map_items(memory, scope)
                self._known[scope] = count, {read_string(memory, item): item + STRING_SIZE for item in items}
            if name in self._known[scope][1]:
                return memory.pointer(self._known[scope][1][name])
            scope = memory.pointer(scope + _SCOPE_PARENT)
        raise DbgextError(f"the scope has no variable {name}")

    def tensor(self, scope: int, name: str) -> int:
        """0 for a variable that is empty."""
        memory = self._process.memory
        holder = memory.pointer(self._variable(scope, name)) if name != "@EMPTY@" else 0
        if holder and "Placeholder" not in (self._process.class_at(holder) or ""):
            raise DbgextError("this Paddle's variable layout is not supported")
        return memory.pointer(holder + 8) if holder else 0


def legacy_operator(process: Process, operator: int) -> tuple[str, list[Variable], list[Variable]]:
    """The type, the inputs and the outputs, with the main one of each first."""
    memory = process.memory

    def variables(table: int, main: tuple[str, ...]) -> list[Variable]:
        slots = {read_string(memory, item): item + STRING_SIZE for item in map_items(memory, table)}
        return [
            Variable(slot, read_string(memory, name))
            for slot in sorted(slots, key=lambda slot: (slot not in main, slot))
            for name in vector_items(memory, slots[slot], STRING_SIZE)
        ]

    inputs = operator + _OPERATOR_TYPE + STRING_SIZE
    return (
        read_string(memory, operator + _OPERATOR_TYPE),
        variables(inputs, ("X", "Input", "Ids", "x")),
        variables(inputs + MAP_SIZE, ("Out", "Output", "Y", "out")),
    )
