"""The operators of Paddle's legacy executors, which find their tensors by name."""

from __future__ import annotations

import contextlib
import functools
import re
from typing import Any

from dbgext.native.process import Process
from dbgext.native.stl import MAP_SIZE, STRING_SIZE, map_items, read_string, unordered_map_items, vector_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runtimes.paddle.attributes import LEGACY_VARIANT, note_value, read_value, variant_type
from dbgext.runtimes.paddle.ports import Operator, Port, Role
from dbgext.support.errors import DbgextError

_SCOPE_PARENT = 80
# An OperatorBase has its type, then maps of its inputs, its outputs and two kinds of attribute.
_TYPE = 8
_INPUTS = _TYPE + STRING_SIZE
_OUTPUTS = _INPUTS + MAP_SIZE
_ATTRIBUTES = _OUTPUTS + MAP_SIZE
_HASH_MAP_SIZE = 56
_NODE_PADDING = 8  # an attribute is aligned to 16 bytes
_BOOKKEEPING = ("op_callstack", "op_device", "op_namescope", "op_role", "op_role_var", "with_quant_attr")
# Outputs that a kernel allocates but, in some modes, never writes.
_UNWRITTEN = re.compile(r"batch_norm (Saved|Reserve)|dropout Mask|empty |\w+ XShape")
_LARGEST_PREDICTOR = 1 << 14


def operator_type(process: Process, operator: int) -> str:
    return read_string(process.memory, operator + _TYPE)


def _attributes(process: Process, operator: int) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for table in (operator + _ATTRIBUTES + _HASH_MAP_SIZE, operator + _ATTRIBUTES):
        try:
            for item in unordered_map_items(process.memory, table):
                name, value = (
                    read_string(process.memory, item + _NODE_PADDING),
                    item + _NODE_PADDING + STRING_SIZE,
                )
                if name not in _BOOKKEEPING and not name.startswith("@"):
                    kind = variant_type(process, value, LEGACY_VARIANT)
                    note_value(found, name, kind, functools.partial(read_value, process, kind, value))
        except DbgextError:
            found["others"] = UNREADABLE
    return dict(sorted(found.items()))


def predictor_roles(process: Process, predictor: int) -> dict[str, Role]:
    """The variables that an AnalysisPredictor feeds and fetches, from its two maps of numbered names."""
    memory, lists = process.memory, []
    size = min(memory.pointer(predictor - 8) & ~7, _LARGEST_PREDICTOR)  # malloc's header
    words = memory.unpack(f"{size // 8 - 1}Q", predictor)
    for word in range(len(words) - MAP_SIZE // 8 + 1):
        table, root, count = predictor + 8 * word, words[word + 2], words[word + 5]
        with contextlib.suppress(DbgextError):
            if root and 0 < count < 1 << 12 and memory.pointer(root + 8) == table + 8:
                items = map_items(memory, table)
                if list(map(memory.pointer, items)) == list(range(count)):
                    lists.append([read_string(memory, item + 8) for item in items])
    if len(lists) != 2:
        return {}
    return {**dict.fromkeys(lists[1], Role.FETCHED), **dict.fromkeys(lists[0], Role.FED)}


class Scopes:
    """Finds the variables of legacy operators by name."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._known: dict[int, tuple[int, dict[str, int]]] = {}

    def forget(self) -> None:
        self._known = {}

    def _variable(self, scope: int, name: str) -> tuple[int, int]:
        """Its address, and that of the scope which holds it."""
        memory = self._process.memory
        while scope:
            count = memory.pointer(scope + 24)
            if self._known.get(scope, (None,))[0] != count:
                items = unordered_map_items(memory, scope)
                self._known[scope] = count, {read_string(memory, item): item + STRING_SIZE for item in items}
            if name in self._known[scope][1]:
                return memory.pointer(self._known[scope][1][name]), scope
            scope = memory.pointer(scope + _SCOPE_PARENT)
        raise DbgextError(f"the scope has no variable {name}")

    def _port(self, scope: int, slot: str, name: str, roles: dict[str, Role]) -> Port:
        if name == "@EMPTY@":
            return Port(0)
        memory = self._process.memory
        variable, owner = self._variable(scope, name)
        holder = memory.pointer(variable)
        if holder and "Placeholder" not in (self._process.class_at(holder) or ""):
            raise DbgextError("this Paddle's variable layout is not supported")
        # An executor keeps what persists between runs in the outermost scope, and the rest in its own.
        persists = owner != scope and not memory.pointer(owner + _SCOPE_PARENT)
        role = roles.get(name) or (Role.WEIGHT if persists else Role.COMPUTED if roles else Role.UNKNOWN)
        return Port(memory.pointer(holder + 8) if holder else 0, slot, role, name)

    def operator(self, operator: int, scope: int, roles: dict[str, Role]) -> Operator:
        """The main input and the main output come first."""
        memory, op = self._process.memory, operator_type(self._process, operator)

        def ports(table: int, main: tuple[str, ...]) -> list[Port]:
            slots = {
                read_string(memory, item): item + STRING_SIZE for item in map_items(memory, operator + table)
            }
            return [
                self._port(scope, slot, read_string(memory, name), roles)
                for slot in sorted(slots, key=lambda slot: (slot not in main, slot))
                for name in vector_items(memory, slots[slot], STRING_SIZE)
            ]

        def outputs() -> list[Port]:
            found = ports(_OUTPUTS, ("Out", "Output", "Y", "out"))
            return [
                each._replace(is_unwritten=bool(_UNWRITTEN.match(f"{op} {each.parameter}"))) for each in found
            ]

        return Operator(
            op, ports(_INPUTS, ("X", "Input", "Ids", "x")), outputs, _attributes(self._process, operator)
        )
