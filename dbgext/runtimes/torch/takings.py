"""Where a PyTorch program takes a tensor's values out: as a number, an array, a text or a file."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.capture.calls import Label, Operand, Origin
from dbgext.capture.sources.python.takings import value_label
from dbgext.native.python import Python, PythonFrame
from dbgext.support.errors import WRAPPER

_TAKE_THEIR_INPUT = ("item", "is_nonzero", "resolve_neg")  # `numpy` and `tolist` end with the last
_PRINTER = "torch/_tensor_str.py"
# The operator that the printer runs once for a real tensor, and for a complex one, with its function.
_ONCE_IN_A_PRINT = (("reshape", "__init__"), ("imag", "_tensor_str"))
_HANDING_OUT = re.compile(r"/torch/(_tensor|_tensor_str|serialization|nn/parameter)\.py:")
PICKLES = "_reduce_ex_internal"  # it runs no operator, but asks the tensor for its `storage_offset` once


class Taking(NamedTuple):
    label: Label
    is_printed: bool = False  # then the operator's input is only some part of the tensor

    def of_input(self, inputs: list[Operand]) -> list[Operand]:
        """Return the first as a result. A wrapper is none, since it hands out its own tensors one by one."""
        return [each._replace(labels=(self.label,)) for each in inputs[:1] if each.error_code != WRAPPER]

    def of_print(
        self, op: str, python: Python, stack: list[PythonFrame], as_operand: Callable[[int], Operand | None]
    ) -> list[Operand]:
        shown = [each for each in stack if each.code.name == "_str" and each.code.file.endswith(_PRINTER)]
        found = as_operand(python.local(shown[0], 0)) if shown else None
        if not (found and found.view) or (found.view.dtype.kind == "complex") != (op == "imag"):
            return []
        return self.of_input([found])


def taking_at(op: str, origin: Origin, stack: list[PythonFrame]) -> Taking | None:
    """Return what a top-level operator hands to the program, unless it runs in a model or in its setup."""
    if origin.scope or origin.phase != "forward":
        return None
    is_printed = bool(stack) and (op, stack[0].code.name) in _ONCE_IN_A_PRINT
    if not (is_printed or op in _TAKE_THEIR_INPUT):
        return None
    if is_printed != any(each.code.file.endswith(_PRINTER) for each in stack):
        return None
    label = value_label(origin, stack, _HANDING_OUT)
    return Taking(label, is_printed) if label else None


def saving_at(origin: Origin, stack: list[PythonFrame]) -> Taking | None:
    """Return what a call of `storage_offset` hands to the program: a tensor that it pickles or saves."""
    label = value_label(origin, stack, _HANDING_OUT) if stack and stack[0].code.name == PICKLES else None
    return Taking(label) if label else None
