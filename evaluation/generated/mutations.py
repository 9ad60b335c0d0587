"""Changes to one expression of a model's source, which keep the file's name and its line numbers."""

from __future__ import annotations

import ast
import contextlib
import copy
import functools
import gc
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, NamedTuple

MARK = "is_the_changed_layer"  # an attribute of the one module that takes a change
_OPERATORS = {
    ast.Add: (ast.Sub, ast.Mult),
    ast.Sub: (ast.Add,),
    ast.Mult: (ast.Div, ast.Add),
    ast.Div: (ast.Mult,),
    ast.Gt: (ast.GtE, ast.Lt),
    ast.GtE: (ast.Gt,),
    ast.Lt: (ast.LtE, ast.Gt),
    ast.LtE: (ast.Lt,),
    ast.Eq: (ast.NotEq,),
    ast.NotEq: (ast.Eq,),
}
_FUNCTIONS = {
    "cos": "sin", "sin": "cos", "rsqrt": "sqrt", "sqrt": "rsqrt", "mean": "sum", "sum": "mean",
    "softmax": "log_softmax", "sigmoid": "tanh", "tanh": "sigmoid", "exp": "sigmoid", "log": "log1p",
    "silu": "gelu", "gelu": "silu", "relu": "gelu", "softplus": "relu", "tril": "triu", "triu": "tril",
    "min": "max", "max": "min", "zeros": "ones", "ones": "zeros", "zeros_like": "ones_like",
}  # fmt: skip
_ACTIVATION = re.compile(r"(^|_)(act|activation|nonlinearity|gelu|relu|silu)(_fn|_function)?\d?$")
_ACTIVATIONS = ("relu(x)", "gelu(x)", "silu(x)", "gelu(x, approximate='tanh')")


class Mutation(NamedTuple):
    kind: str
    module: str  # as Python imports it
    owner: str  # the class that has the function, or else the function's own name
    function: int  # the first line of the function, with its decorators
    span: tuple[int, int, int, int]  # of the expression: line, column, last line, last column
    lines: tuple[int, int]  # the first and last of its statement
    before: str
    after: str


def _but(node: Any, **fields: Any) -> Any:
    changed = copy.copy(node)
    vars(changed).update(fields)
    return changed


def _swapped(items: list[ast.expr], first: int) -> list[ast.expr]:
    return [*items[:first], items[first + 1], items[first], *items[first + 2 :]]


def _of_constant(node: ast.Constant) -> Iterator[tuple[str, ast.AST]]:
    value = node.value
    if isinstance(value, bool):
        yield "constant", _but(node, value=not value)
    elif isinstance(value, int):
        yield from (("axis or count", _but(node, value=value + step)) for step in (1, -1))
    elif isinstance(value, float):
        for other in (value * 2, value * 1.05) if value else (0.1,):
            yield "constant", _but(node, value=other)


def _of_call(node: ast.Call) -> Iterator[tuple[str, ast.AST]]:
    name = getattr(node.func, "attr", getattr(node.func, "id", ""))
    if node.args and not isinstance(node.args[0], (ast.Starred, ast.Constant)):
        yield "dropped call", node.args[0]
        for text in _ACTIVATIONS if _ACTIVATION.search(name) else ():
            call = ast.parse(f"torch.nn.functional.{text}", mode="eval").body
            for part in ast.walk(call):
                ast.copy_location(part, node)
            yield "another function", _but(call, args=node.args[:1])
    if isinstance(node.func, ast.Attribute):
        yield "dropped call", node.func.value
        if name in _FUNCTIONS:
            yield "another function", _but(node, func=_but(node.func, attr=_FUNCTIONS[name]))
    for first in range(len(node.args) - 1):
        yield "swapped operands", _but(node, args=_swapped(node.args, first))
    for keyword in node.keywords:
        yield "dropped argument", _but(node, keywords=[kept for kept in node.keywords if kept is not keyword])


def _variants(node: ast.AST, variables: list[str], members: list[str]) -> Iterator[tuple[str, ast.AST]]:
    """Yield each kind of change that fits a node, with the node that replaces it."""
    if isinstance(node, (ast.BinOp, ast.AugAssign)):
        for operator in _OPERATORS.get(type(node.op), ()):
            yield "swapped operator", _but(node, op=operator())
    if isinstance(node, ast.BinOp):
        yield from (("dropped term", node.left), ("dropped term", node.right))
        if not isinstance(node.op, (ast.Add, ast.Mult)):
            yield "swapped operands", _but(node, left=node.right, right=node.left)
    elif isinstance(node, ast.AugAssign):
        yield "dropped term", ast.copy_location(ast.Pass(), node)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, (ast.USub, ast.Invert)):
        yield "axis or count" if ast.unparse(node.operand).isdigit() else "dropped term", node.operand
    elif isinstance(node, ast.Compare) and len(node.ops) == 1:
        for operator in _OPERATORS.get(type(node.ops[0]), ()):
            yield "swapped operator", _but(node, ops=[operator()])
    elif isinstance(node, ast.Constant):
        yield from _of_constant(node)
    elif isinstance(node, ast.Call):
        yield from _of_call(node)
    elif isinstance(getattr(node, "ctx", None), ast.Load):
        if isinstance(node, (ast.Tuple, ast.List)) and len(node.elts) > 1:
            yield "swapped operands", _but(node, elts=_swapped(node.elts, 0))
        elif isinstance(node, ast.Name) and node.id in variables:
            yield from (("swapped variable", _but(node, id=name)) for name in variables if name != node.id)
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            alike = (name for name in members if name != node.attr and _are_siblings(name, node.attr))
            yield from (("swapped variable", _but(node, attr=name)) for name in alike)


def _are_siblings(one: str, other: str) -> bool:
    return one[-4:] == other[-4:] or one[:-1] == other[:-1]


@functools.cache
def _tree(module: str) -> ast.Module:
    return ast.parse(Path(sys.modules[module].__file__).read_text())


def _first_line(function: ast.FunctionDef) -> int:
    return min(node.lineno for node in (function, *function.decorator_list))


def _functions(module: str) -> Iterator[tuple[ast.stmt, ast.FunctionDef]]:
    """Yield each function and method, with the top-level statement that holds it."""
    for top in _tree(module).body:
        for node in top.body if isinstance(top, ast.ClassDef) else [top]:
            if isinstance(node, ast.FunctionDef):
                yield top, node


def _span(node: Any) -> tuple[int, int, int, int]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


@functools.cache
def _candidates(module: str, top: Any, function: Any) -> dict[Mutation, tuple[ast.AST, ast.AST]]:
    """Return every mutation of a function, with the old node and the new one."""
    found = {}
    inside = list(ast.walk(function))
    assigned = {node.arg: 0 for node in inside if isinstance(node, ast.arg) and node.arg != "self"}
    for node in inside:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned[node.id] = min(node.lineno, assigned.get(node.id, node.lineno))
    members = sorted(
        {n.attr for n in inside if isinstance(n, ast.Attribute) and getattr(n.value, "id", "") == "self"}
    )
    for statement in inside:
        if isinstance(statement, (ast.Assign, ast.AugAssign, ast.Return, ast.Expr)):
            lines = statement.lineno, statement.end_lineno
            variables = [name for name, line in assigned.items() if line < statement.lineno]
            for node in ast.walk(statement):
                variants = list(_variants(node, variables, members))
                before = ast.unparse(node) if variants else ""
                for kind, new in variants:
                    place = module, top.name, _first_line(function), _span(node), lines
                    found[Mutation(kind, *place, before, ast.unparse(new))] = node, new
    return found


def mutations_of(module: str, executed: set[int]) -> list[Mutation]:
    """Return the mutations of those statements of a module that have an executed line."""
    return [
        mutation
        for top, function in _functions(module)
        if not executed.isdisjoint(range(function.lineno, function.end_lineno + 1))
        for mutation in _candidates(module, top, function)
        if not executed.isdisjoint(range(mutation.lines[0], mutation.lines[1] + 1))
    ]


def _guarded(old: Any, new: Any) -> ast.AST:
    """Return code that takes the new node only in the marked module."""
    test = ast.parse(f"hasattr(self, {MARK!r})", mode="eval").body
    for part in ast.walk(test):
        ast.copy_location(part, old)
    choice = ast.If(test, [new], [old]) if isinstance(old, ast.stmt) else ast.IfExp(test, new, old)
    return ast.copy_location(choice, old)


def _replaced(node: Any, old: ast.AST, new: ast.AST) -> Any:
    """Return a copy of a tree with one node replaced."""
    if isinstance(node, list):
        return [_replaced(item, old, new) for item in node]
    if node is old:
        return new
    if not isinstance(node, ast.AST):
        return node
    return _but(node, **{name: _replaced(value, old, new) for name, value in ast.iter_fields(node)})


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _code_objects(constant)


@functools.cache
def _live_functions(file: str) -> list[FunctionType]:
    """Return a file's functions, however decorators have wrapped them."""
    return [f for f in gc.get_objects() if type(f) is FunctionType and f.__code__.co_filename == file]


@contextlib.contextmanager
def applied(mutation: Mutation, only_where_marked: bool) -> Iterator[None]:
    """Replace the function's code for the time of a `with` block."""
    top, function = next(f for f in _functions(mutation.module) if _first_line(f[1]) == mutation.function)
    old, new = _candidates(mutation.module, top, function)[mutation]
    changed = _replaced(function, old, _guarded(old, new) if only_where_marked else new)
    tree = ast.Module([changed if top is function else _but(top, body=[changed])], [])
    file = sys.modules[mutation.module].__file__

    def is_it(code: CodeType) -> bool:
        return (code.co_name, code.co_firstlineno) == (function.name, mutation.function)

    live = next(f for f in _live_functions(file) if is_it(f.__code__))
    original = live.__code__
    live.__code__ = next(filter(is_it, _code_objects(compile(tree, file, "exec"))))
    try:
        yield
    finally:
        live.__code__ = original
