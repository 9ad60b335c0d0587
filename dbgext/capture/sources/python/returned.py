"""The tensors in what a Python model returns, each with its path."""

from __future__ import annotations

from collections.abc import Iterator

from dbgext.capture.calls import Label, Operand
from dbgext.capture.sources.python.wrappers import AsOperand, unwrapped
from dbgext.native.python_objects import PythonObjects
from dbgext.runs.graph import OUTPUT
from dbgext.support.errors import DbgextError

_MOST_OBJECTS, _MOST_NESTING = 1 << 14, 8
_LONGEST_MIXED = 64  # a longer sequence that starts with a plain value is taken to hold only such values
_PLAIN_TYPES = ("int", "float", "bool", "str", "bytes")


def _key_text(objects: PythonObjects, key: int, position: int) -> str:
    if objects.type_name(key) == "str":
        return f".{objects.text(key)}"
    number = objects.number(key)
    return f"[{position if number is None else number}]"


def _parts(objects: PythonObjects, value: int) -> list[tuple[str, int]]:
    """Return what a container holds, each with its step of a path. Any other object holds nothing."""
    if items := objects.dict_items(value):
        return [(_key_text(objects, key, position), item) for position, (key, item) in enumerate(items)]
    if sequence := objects.sequence(value):
        if len(sequence) > _LONGEST_MIXED and objects.type_name(sequence[0]) in _PLAIN_TYPES:
            return []
        fields = objects.class_attribute(value, "_fields") or objects.class_attribute(value, "__match_args__")
        names = objects.sequence(fields) if fields else ()
        if len(names) == len(sequence):
            return [(f".{objects.text(name)}", item) for name, item in zip(names, sequence)]
        return [(f"[{position}]", item) for position, item in enumerate(sequence)]
    if objects.type_name(value).endswith("Cache"):
        return []
    declared = objects.dict_items(objects.class_attribute(value, "__dataclass_fields__"))
    found = [(name, objects.field(value, name)) for name in (objects.text(key) for key, _ in declared)]
    return [(f".{name}", item) for name, item in found if item]


def outputs_in(objects: PythonObjects, returned: int, as_operand: AsOperand) -> list[Operand]:
    """Return its tensors in order, labelled as a model's outputs. Raises if it has too many objects."""

    def walk(value: int, path: str, outer: tuple[int, ...]) -> Iterator[tuple[str, Operand | None]]:
        is_plain = objects.type_name(value) in (*_PLAIN_TYPES, "NoneType")
        tensors = [] if is_plain else unwrapped(objects, as_operand, value)
        if not tensors:
            yield path, None  # it counts towards the limit
        yield from ((path + each.path, each.operand) for each in tensors)
        for step, part in [] if tensors or is_plain or value in outer else _parts(objects, value):
            if len(outer) == _MOST_NESTING:
                raise DbgextError(f"what a model returned is nested more than {_MOST_NESTING} deep")
            yield from walk(part, path + step, (*outer, value))

    found: list[Operand] = []
    for count, (path, tensor) in enumerate(walk(returned, "", ())):
        if count == _MOST_OBJECTS:
            raise DbgextError(f"a model returned more than {_MOST_OBJECTS} objects")
        if tensor:
            found.append(tensor._replace(labels=(Label(OUTPUT, path.removeprefix(".") or None, len(found)),)))
    return found
