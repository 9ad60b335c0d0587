"""Subclasses that keep their values in other tensors, as torchao's do."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import Operand
from dbgext.native.python_objects import PythonObjects
from dbgext.support.errors import WRAPPER

_MOST_NESTING = 4

AsOperand = Callable[[int, str, int], "Operand | None"]  # from a slot, a name and a Python object


class Part(NamedTuple):
    path: str  # of attributes, such as ".qdata"; empty for a tensor that is no wrapper
    python_object: int
    operand: Operand


def unwrapped(objects: PythonObjects, as_operand: AsOperand, value: int, path: str = "") -> list[Part]:
    """Return the tensors that hold an object's values: itself, a wrapper's attributes, or none.

    A wrapper without such attributes comes as it is, and cannot be read.
    """
    found = as_operand(0, "", value)
    if found is None:
        return []
    parts = []
    if found.error_code == WRAPPER and path.count(".") < _MOST_NESTING:
        for key, item in objects.dict_items(objects.instance_dict(value) or 0):
            parts += unwrapped(objects, as_operand, item, f"{path}.{objects.text(key)}")
    return parts or [Part(path, value, found)]
