"""The expressions of tensor-type: members, indices and arithmetic.

They run inside `print` and inside breakpoints, where neither debugger can safely evaluate its own.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from dbgext.debugger.values.objects import Array, Struct
from dbgext.support.errors import DbgextError

_PREFIX = "_"  # goes before every name, since a member may be called `in` or `lambda`
_MAX_LENGTH = 1000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: lambda left, right: left + -right, ast.Mult: operator.mul,
    ast.Div: operator.floordiv, ast.Mod: operator.mod, ast.BitAnd: operator.and_,
}  # fmt: skip
_CALLS: dict[str, Callable[[Any], Any]] = {
    "size": len,
    "data": lambda array: array,
    "get": lambda array: array,
}
_Step = Callable[[Struct], Any]


def _standard_call(name: str, owner: Any) -> Any:
    if isinstance(owner, Array) and name != "get" and owner()[2] is None:
        owner = owner[0]  # `p->data()`
    if not isinstance(owner, Array) or (name != "get" and owner()[2] is None):
        raise DbgextError(f"{name}() works only on standard containers", "name the member that it returns")
    return _CALLS[name](owner)


def _compiled(node: ast.expr) -> _Step:
    """Raises ValueError for anything else."""
    if isinstance(node, ast.Constant) and isinstance(number := node.value, int):
        return lambda this: number
    if isinstance(node, ast.Name):
        name = re.sub(r"^ARGUMENT", "$", node.id).removeprefix(_PREFIX)
        return lambda this: this if name == "this" else this[name]
    if isinstance(node, ast.Attribute):
        owner, name = _compiled(node.value), node.attr.removeprefix(_PREFIX)
        return lambda this: getattr(owner(this), name)
    if isinstance(node, ast.Subscript):
        owner, index = _compiled(node.value), _compiled(node.slice)
        return lambda this: owner(this)[operator.index(index(this))]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        inner = _compiled(node.operand)
        return lambda this: -inner(this)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        combine, left, right = _OPERATORS[type(node.op)], _compiled(node.left), _compiled(node.right)
        return lambda this: combine(left(this), right(this))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.args:
        owner, name = _compiled(node.func.value), node.func.attr.removeprefix(_PREFIX)
        if name in _CALLS:
            return lambda this: _standard_call(name, owner(this))
    raise ValueError


def formula(text: str) -> _Step:
    spelled = re.sub(r"\b[A-Za-z_]\w*", _PREFIX + r"\g<0>", text.strip().replace("->", ".")).replace(
        "$", "ARGUMENT"
    )
    try:
        if len(text) <= _MAX_LENGTH:
            return _compiled(ast.parse(spelled, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        pass
    raise DbgextError(
        f"'{text[:100]}' is not made of members, indices and arithmetic",
        "name the members that a function or cast would use, or write a Python adapter",
    )


def _repeated(text: str) -> _Step:
    first, at, count = text.partition("@")
    if not at:
        return formula(text)
    array, length = formula(re.sub(r"^\s*\*|\[0\]\s*$", "", first)), formula(count)
    return lambda this: array(this)[: operator.index(length(this))]


def list_formula(text: str) -> Callable[[Struct], tuple[int, ...]]:
    """A comma list of numbers, containers and `p[0]@N`."""
    steps = [_repeated(part) for part in text.split(",")]

    def evaluate(this: Struct) -> tuple[int, ...]:
        values = (step(this) for step in steps)
        numbers = [
            each for value in values for each in (value if isinstance(value, (Array, list)) else [value])
        ]
        if not all(isinstance(each, int) for each in numbers):
            raise DbgextError(f"'{text}' is not a list of integers", "name the members that hold them")
        return tuple(map(int, numbers))

    return evaluate
