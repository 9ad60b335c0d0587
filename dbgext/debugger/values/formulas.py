"""Expressions that dbgext works out itself: members, indices, arithmetic and standard accessors.

A debugger would call the program for a container's `[]` or `size()`. And tensor-type's expressions run
inside `print`, where neither debugger can safely evaluate its own.
"""

from __future__ import annotations

import ast
import itertools
import operator
import re
from collections.abc import Callable
from typing import Any

from dbgext.debugger.host.values import Value, find_member
from dbgext.debugger.values import cxx
from dbgext.debugger.values.computed import Computed, computed_number, computed_pointer
from dbgext.support.demangle import template_name
from dbgext.support.errors import DbgextError

Evaluate = Callable[[str], Value]
Formula = Callable[[Evaluate], Value]  # takes what gives each name its value

_MAX_LENGTH = 1000
_MAX_ENTRIES = 1000
_TOKEN = re.compile(
    r"(?P<cast>\((?:[\w:\s]+\*+|int|long|unsigned|size_t|float|double)\s*\))"
    r"|(?P<number>0[xX][0-9a-fA-F]+|(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fFuUlL]*"
    r"|(?P<name>\$\w+|[A-Za-z_]\w*(?:::\w+)*)|->|--|<<|>>|\S"
)
_PREFIXES = {"*": "~", "&": "+"}  # Python's operators of the same precedence
_COUNTS, _STARTS = ("size", "len"), ("data", "begin", "as_ptr", "as_mut_ptr", "as_slice")
_ACCESSORS = (*_COUNTS, *_STARTS, "end", "front", "back", "at", "get", "value", "c_str")
CALLS_AN_ACCESSOR = re.compile(rf"(\.|->)({'|'.join(_ACCESSORS)})\(")


class NotAFormula(DbgextError):
    """Only the debugger, or the program itself, knows what it means."""

    def __init__(self, what: str) -> None:
        super().__init__(
            what, "name the members that a function or cast would use, or write a Python adapter"
        )


def _divided(left: float, right: float) -> float:
    """As in C, where a quotient of integers is rounded towards zero."""
    if isinstance(left, int) and isinstance(right, int):
        return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)
    return left / right


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: _divided,
    ast.Mod: lambda left, right: left - right * _divided(left, right), ast.BitAnd: operator.and_,
    ast.LShift: lambda left, right: left << min(right, 64), ast.RShift: operator.rshift,
}  # fmt: skip


def number_in(value: Value) -> float | None:
    """Return an integer or a float, or None for a value of any other type."""
    value = cxx.referent(value)
    if value.type.kind in ("int", "uint", "enum", "bool"):
        return value.integer()
    return value.real() if value.type.kind == "float" and value.type.size in (4, 8) else None


def _number(value: Value) -> float:
    if (number := number_in(value)) is None:
        raise NotAFormula(f"a {template_name(value.type.names[-1])} is not a number")
    return number


def as_pointer(value: Value) -> Computed | None:
    """Return the pointer that a pointer, a smart pointer or a container stands for."""
    value = cxx.without_wrapper(value)
    if isinstance(value, Computed):
        return value if value.type.kind == "pointer" else None
    if value.type.kind == "pointer":
        return computed_pointer(value, value.integer(), value.type.target)
    items = cxx.items_of(value)
    return computed_pointer(value, items.address, items.element, items.length) if items else None


def _advanced(pointer: Computed, count: float) -> Computed:
    if not isinstance(count, int):
        raise NotAFormula(f"{count} is not an index")
    element = pointer.type.target
    length = None if pointer.length is None else pointer.length - count
    return computed_pointer(pointer, pointer.integer() + count * (element.size or 1), element, length)


def _as_term(value: Value) -> Computed | None:
    """As `as_pointer`. A smart pointer that owns one container counts in that container's items."""
    pointer = as_pointer(value)
    is_owner = template_name(cxx.referent(value).type.names[-1]) in ("std::shared_ptr", "std::unique_ptr")
    if pointer and is_owner and template_name(pointer.type.target.names[-1]) in cxx.RESIZABLE:
        return as_pointer(item_of(pointer, 0))
    return pointer


def _combined(kind: type, left: Value, right: Value) -> Value:
    first, second = _as_term(left), _as_term(right)
    if first and second and kind is ast.Sub:
        return computed_number(_divided(first.integer() - second.integer(), first.type.target.size or 1))
    if first and kind in (ast.Add, ast.Sub):
        return _advanced(first, _number(right) if kind is ast.Add else -_number(right))
    if second and kind is ast.Add:
        return _advanced(second, _number(left))
    try:
        return computed_number(_OPERATORS[kind](_number(left), _number(right)))
    except ZeroDivisionError:
        raise DbgextError("an expression divides by zero", "check the values in it") from None
    except (TypeError, ValueError, OverflowError):
        raise NotAFormula("its arithmetic does not fit its numbers") from None


def _entry(container: Value, index: float) -> Value:
    """Return an item of a standard container that only the debugger's formatter can open."""
    name = template_name(container.type.names[-1])
    entries = container.entries() if name.startswith("std::") else None
    for position, (key, item) in enumerate(itertools.islice(entries or (), _MAX_ENTRIES)):
        if index == (position if key is None else number_in(key)):
            return item
    raise NotAFormula(f"no item {index} can be found in this {name}")


def item_of(owner: Value, index: float) -> Value:
    pointer = as_pointer(owner)
    if pointer is None:
        return _entry(cxx.referent(owner), index)
    if pointer.length is not None and not 0 <= index < pointer.length:
        raise DbgextError(f"index {index} is outside {pointer.length} items", "check the expression")
    if not pointer.integer():
        raise DbgextError("a pointer inside it is null", "stop after it has been assigned")
    return _advanced(pointer, index).dereference()


def _pointee(value: Value) -> Value:
    """Follow a pointer, a smart pointer or an optional, and leave anything else as it is."""
    value = cxx.without_wrapper(value)
    is_optional = template_name(value.type.names[-1]) == "std::optional"
    return item_of(value, 0) if is_optional or value.type.kind == "pointer" else value


def member_of(owner: Value, name: str) -> Value:
    owner = _pointee(owner)
    member = find_member(owner, name) if owner.type.kind == "struct" else None
    if member is None:
        members = ", ".join(field.name for field in cxx.all_fields(owner.type)) or "not in the debug info"
        raise DbgextError(
            f"{template_name(owner.type.names[-1])} has no member {name}", f"its members are {members}"
        )
    return member


def _accessed(owner: Value, name: str, arguments: list[float]) -> Value:
    """Return what a standard accessor would. A container stands for its `data()`, and so keeps its length."""
    owner = cxx.referent(owner)
    kind = template_name(owner.type.names[-1])
    if (name == "get" and cxx.is_smart_pointer(owner.type)) or (name, kind) == ("c_str", "std::basic_string"):
        return owner
    if (name, kind) == ("value", "std::optional"):
        return _pointee(owner)
    if cxx.is_smart_pointer(owner.type) or owner.type.kind == "pointer":  # Rust has no ->
        owner = _pointee(owner)
    pointer = as_pointer(owner)
    if name == "at":
        return item_of(owner, arguments[0])
    if pointer is None or pointer.length is None or name in ("get", "value", "c_str"):
        raise NotAFormula(f"{name}() works only on standard containers")
    if name in _COUNTS:
        return computed_number(pointer.length)
    if name == "end":
        return _advanced(pointer, pointer.length)
    return owner if name in _STARTS else item_of(pointer, 0 if name == "front" else pointer.length - 1)


def _prefixed(kind: type, value: Value) -> Value:
    if kind is ast.USub:
        return computed_number(-_number(value))
    if kind is ast.Invert:
        return item_of(value, 0)
    value = cxx.referent(value)
    return computed_pointer(value, cxx.address_of(value), value.type)


def _cast(cast: str, value: Value, evaluate: Evaluate) -> Value:
    pointer = as_pointer(value)
    return evaluate(f"{cast}{pointer.integer() if pointer else _number(value)}")


def _compiled(node: ast.expr, words: dict[str, str]) -> Formula:
    """Raises ValueError for anything else."""
    if isinstance(node, ast.Constant) and isinstance(number := node.value, (int, float)):
        return lambda names: computed_number(number)
    if isinstance(node, ast.Name):
        name = words[node.id]
        return lambda names: names(name)
    if isinstance(node, ast.Attribute):
        owner, name = _compiled(node.value, words), words[node.attr].removeprefix("->")
        return lambda names: member_of(owner(names), name)
    if isinstance(node, ast.Subscript):
        owner, index = _compiled(node.value, words), _compiled(node.slice, words)
        return lambda names: item_of(owner(names), _number(index(names)))
    if isinstance(node, ast.UnaryOp):
        kind, inner = type(node.op), _compiled(node.operand, words)
        return lambda names: _prefixed(kind, inner(names))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Pow) and isinstance(node.left, ast.Name):
        cast, inner = words[node.left.id], _compiled(node.right, words)
        return lambda names: _cast(cast, inner(names), names)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        sign, left, right = type(node.op), _compiled(node.left, words), _compiled(node.right, words)
        return lambda names: _combined(sign, left(names), right(names))
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.keywords:
        _, arrow, name = words[node.func.attr].rpartition("->")
        owner, arguments = _compiled(node.func.value, words), [_compiled(each, words) for each in node.args]
        if name in _ACCESSORS and len(arguments) == (name == "at"):
            return lambda names: _accessed(
                _pointee(owner(names)) if arrow else owner(names),
                name,
                [_number(each(names)) for each in arguments],
            )
    raise ValueError


def _as_python(text: str, with_casts: bool) -> tuple[str, dict[str, str]]:
    """Return the expression in Python's syntax, and what each of its new names stands for."""
    words: dict[str, str] = {}
    spelled, previous, follows_operand = [], "", False
    for token in _TOKEN.finditer(text):
        word = token[0]
        if token["name"] or (token["cast"] and with_casts):
            name = f"_{len(words)}"
            words[name] = "->" * (previous == "->") + word
            spelled.append(name + " **" * bool(token["cast"]))
        elif token["number"]:
            spelled.append(token["number"])
        elif not follows_operand and word in _PREFIXES:
            spelled.append(_PREFIXES[word])
        elif token["cast"] or word in ("~", "#", "--") or (word == "+" and not follows_operand):
            raise ValueError
        else:
            spelled.append("." if word == "->" else word)
        previous, follows_operand = word, bool(token["name"] or token["number"]) or word in (")", "]")
    return " ".join(spelled), words


def formula(text: str, with_casts: bool = False) -> Formula:
    """Compile an expression. A cast is passed, with its number, to what gives the names their values."""
    try:
        if len(text) <= _MAX_LENGTH:
            spelled, words = _as_python(text, with_casts)
            return _compiled(ast.parse(spelled, mode="eval").body, words)
    except (SyntaxError, ValueError, KeyError, RecursionError, MemoryError):
        pass
    raise NotAFormula(f"'{text[:100]}' is not made of members, indices and arithmetic")
