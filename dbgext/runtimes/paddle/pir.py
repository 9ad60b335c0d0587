"""A pir::Operation: its attributes, where its operands come from and where its results go."""

from __future__ import annotations

import re
from typing import Any

from dbgext.capture.calls import Label
from dbgext.native.facts import Schema, facts_for
from dbgext.native.process import Process
from dbgext.native.stl import STRING_SIZE, read_string, unordered_map_items
from dbgext.operators.functions import UNREADABLE
from dbgext.runs.graph import OUTPUT
from dbgext.runtimes import paddle
from dbgext.runtimes.paddle.ports import Role
from dbgext.support.errors import DbgextError

_SIZE, _ATTRIBUTES, _INFO, _RESULTS, _OPERANDS = (
    f"pir::Operation.{name}" for name in ("", "attributes_", "info_", "num_results_", "num_operands_")
)
SCHEMA = Schema(
    "paddle-pir",
    paddle.LIBRARIES,
    ("paddle/pir/include/core/operation.h",),
    (_SIZE, _ATTRIBUTES, _INFO, _RESULTS, _OPERANDS),
    paddle.version,
    lambda include: ["-std=c++17"],
)

# These classes are private. Operands follow their operation, each as value, next use, link and owner.
# Results precede it, each as type, first use and id. The first use has their number in its low bits.
_OPERAND_SIZE, _NEXT_USE, _OWNER = 32, 8, 24
_RESULT_SIZE, _FIRST_USE, _INLINE_RESULTS = 24, 8, 6
_NAME_IN_INFO = 64
_NUMBERS = {"Bool": "?", "Float": "f", "Double": "d", "Int32": "i", "Int64": "q"}
_SOURCES = {  # the attribute with the name of the tensor that it gives
    "builtin.parameter": (Role.WEIGHT, "parameter_name"),
    "builtin.constant": (Role.WEIGHT, "value"),
    "pd_op.data": (Role.FED, "name"),
    "pd_op.feed": (Role.FED, "name"),
}
_FOLDED = "constant_folding@"  # followed by the time, so it is no name that another run would have
_PASSES_ON = ("pd_op.shadow_feed", "pd_op.shadow_feed_tensors")
_SINKS = ("pd_op.fetch", "builtin.shadow_output")
_MOST_USES = 1 << 12

Source = tuple[Role, "str | None"]


class Operation:
    def __init__(self, process: Process, address: int) -> None:
        self._process, self._memory, self._address = process, process.memory, address
        self._facts = facts_for(process, SCHEMA)

    def _attribute_value(self, storage: int) -> Any:
        """An attribute's class shows only in the symbol of its type's id."""
        memory, process = self._memory, self._process
        type_id = memory.pointer(memory.pointer(storage))
        key = ("pir attribute", type_id)
        if key not in process.cache:
            found = re.search(r"pir::(\w+)Attribute>", process.function_at(type_id) or "")
            process.cache[key] = found[1] if found else None
        kind = process.cache[key]
        if kind in _NUMBERS:
            return memory.unpack(_NUMBERS[kind], storage + 8)[0]
        data, size = memory.unpack("QQ", storage + 8)
        if kind in ("Str", "TensorName") and size <= 4096:
            return memory.read(data if size > 8 else storage + 8, size).decode("utf-8", "replace")
        if kind == "Array" and size <= 4096:
            return [self._attribute_value(each) for each in (memory.unpack(f"{size}Q", data) if size else ())]
        return UNREADABLE

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those of the names that it has."""
        memory, found = self._memory, {}
        for item in unordered_map_items(memory, self._address + self._facts[_ATTRIBUTES]) if names else ():
            if (name := read_string(memory, item)) in names:
                found[name] = self._attribute_value(memory.pointer(item + STRING_SIZE))
        return {name: found[name] for name in names if name in found}

    @property
    def name(self) -> str:
        """An operation that has been given a kernel keeps its own name in an attribute."""
        memory = self._memory
        name = memory.c_string(
            memory.pointer(memory.pointer(self._address + self._facts[_INFO]) + _NAME_IN_INFO)
        )
        if not re.fullmatch(r"\w+\.[\w.()]+", name):
            raise DbgextError("this Paddle's operation layout is not supported")
        return str(self.attributes("op_name").get("op_name", name)) if "_kernel." in name else name

    def _operands(self) -> list[int]:
        count = self._memory.integer(self._address + self._facts[_OPERANDS], 4)
        places = [self._address + self._facts[_SIZE] + _OPERAND_SIZE * number for number in range(count)]
        if places and self._memory.pointer(places[-1] + _OWNER) != self._address:
            raise DbgextError("this Paddle's operation layout is not supported")
        return list(map(self._memory.pointer, places))

    def _sources_of(self, value: int) -> list[Source]:
        number = self._memory.pointer(value + _FIRST_USE) & 7 if value else _INLINE_RESULTS
        if number >= _INLINE_RESULTS:  # absent, or a block's argument, which may be anything
            return [(Role.UNKNOWN, None)]
        maker = Operation(self._process, value + _RESULT_SIZE * (number + 1))
        name = maker.name
        if name in _SOURCES:
            role, attribute = _SOURCES[name]
            variable = maker.attributes(attribute).get(attribute, "")
            return [(role, None if variable.startswith(_FOLDED) else variable or None)]
        if name == "builtin.combine" or name in _PASSES_ON:
            return [each for group in maker.sources() for each in group]
        return [(Role.COMPUTED, None)]

    def sources(self) -> list[list[Source]]:
        """For each operand, where each of its tensors comes from."""
        return list(map(self._sources_of, self._operands()))

    def _users(self, result: int) -> list[Operation]:
        memory, users = self._memory, list[Operation]()
        use = memory.pointer(self._address - _RESULT_SIZE * (result + 1) + _FIRST_USE) & ~7
        while use and len(users) < _MOST_USES:
            users.append(Operation(self._process, memory.pointer(use + _OWNER)))
            use = memory.pointer(use + _NEXT_USE)
        return users

    def _label(self) -> Label:
        """Return which output a sink gives out. Only a fetch knows its place."""
        found = self.attributes("name", "output_name", "col")
        return Label(OUTPUT, found.get("name", found.get("output_name")), found.get("col"))

    def fetched(self) -> dict[tuple[int, int], list[Label]]:
        """The results that the program gives out, each with the tensor's place in it if it is a list."""
        found: dict[tuple[int, int], list[Label]] = {}
        for result in range(
            min(self._memory.integer(self._address + self._facts[_RESULTS], 4), _INLINE_RESULTS)
        ):
            for user in reversed(self._users(result)):
                name = user.name
                if name in _SINKS:
                    found.setdefault((result, 0), []).append(user._label())
                elif name == "builtin.split":
                    for (part, _), labels in user.fetched().items():
                        found.setdefault((result, part), []).extend(labels)
        return found
