"""The kernels that a generated module defines, in C++ or in Triton: how each takes its arguments."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dbgext.runtimes.torch.compiled.pointers import Accesses

_CPP_SIGNATURE = re.compile(r"\bkernel\(([^)]*)\)")
_MULTI_KERNELS = ("multi_kernel", "size_hint_multi_kernel")  # one of several is chosen at run time
# Counters and partial results, which depend on the order of the blocks and are never read afterwards.
_SCRATCH = re.compile(r"(ws|sem)_ptr\d*:\*[iu]\d+")
# The last line of the comment above a Triton kernel.
_ENDS = re.compile(r"^# +return (%.*)\n(?:(?!# ).*\n)*?.*'kernel_name': '(\w+)'", re.MULTILINE)
_WITHOUT_TF32 = ("False", "'ieee'", "'tf32x3'")


class Declared(NamedTuple):
    name: str
    is_tensor: bool
    is_written: bool = False
    is_loaded_first: bool = False
    is_scratch: bool = False
    is_none: bool = False  # Inductor passes -1 for it


class Kernel(NamedTuple):
    op: str
    declared: list[Declared]
    is_triton: bool = False
    uses_dot: bool = False
    ends: tuple[str, ...] = ()  # the nodes that its first use finishes, as far as Inductor says
    # Only for a user's kernel: by the number of arguments in a call, the parameters that they are for.
    # Releases differ in whether they pass constants and None.
    passed: Mapping[int, list[Declared]] | None = None

    @property
    def is_users(self) -> bool:
        return self.passed is not None

    def parameters_for(self, count: int) -> list[Declared]:
        """Return the parameters of a call with so many arguments; none if they cannot be told."""
        return self.declared if self.passed is None else self.passed.get(count, [])


def _cpp_kernel(op: str, code: str) -> Kernel:
    signature, found = _CPP_SIGNATURE.search(code), []
    for text in signature[1].split(",") if signature else []:
        assert signature
        name = re.findall(r"\w+", text)[-1]
        first_use = re.search(rf".*\b{name}\b.*", code[signature.end() :])
        is_stored = first_use and re.search(
            rf"store\({name}\b|^\s*{name}\[.*\] = |transpose_mxn", first_use[0]
        )
        found.append(Declared(name, "*" in text, "*" in text and "const" not in text, not is_stored))
    return Kernel(op, found)


def _keywords(call: ast.Call) -> dict[str | None, ast.expr]:
    return {keyword.arg: keyword.value for keyword in call.keywords}


def _items(node: ast.expr | None) -> dict[object, ast.expr]:
    if not isinstance(node, ast.Dict):
        return {}
    return {key.value: value for key, value in zip(node.keys, node.values) if isinstance(key, ast.Constant)}


def _settings(function: ast.FunctionDef) -> dict[str | None, ast.expr]:
    """Return what Inductor's decorator is given; nothing for a function that is no kernel."""
    found = (_keywords(call) for call in function.decorator_list if isinstance(call, ast.Call))
    return next((keywords for keywords in found if "triton_meta" in keywords), {})


def may_use_tf32(functions: Iterable[ast.FunctionDef], constants: Mapping[str, str]) -> bool:
    """Return whether any `tl.dot` leaves Triton its default, or has a precision that is not known."""
    nodes = [node for function in functions for node in ast.walk(function)]
    dots = [
        _keywords(node)
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", "")) == "dot"
    ]
    if not dots:
        return False
    assigned = {name: {value} for name, value in constants.items()}
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            assigned.setdefault(ast.unparse(target), set()).add(ast.unparse(node.value))
    precisions = [dot.get("input_precision") or dot.get("allow_tf32") for dot in dots]
    spelled = [ast.unparse(precision) if precision else "" for precision in precisions]
    return any(value not in _WITHOUT_TF32 for text in spelled for value in assigned.get(text, [text]))


def _triton_kernel(op: str, function: ast.FunctionDef, helpers: Mapping[str, ast.FunctionDef]) -> Kernel:
    settings, parameters = _settings(function), function.args.args
    names = [parameter.arg for parameter in parameters]

    def by_name(key: str) -> dict[str, str]:  # torch 2.5 has places for names
        items = _items(_items(settings["triton_meta"]).get(key)).items()
        return {names[at] if isinstance(at, int) else str(at): ast.unparse(value) for at, value in items}

    types = {name: text.strip("'") for name, text in by_name("signature").items()}
    constants, is_users = by_name("constants"), "custom_kernel" in settings
    pointers = [name for name, text in types.items() if text.startswith("*") and name not in constants]
    accesses = Accesses(function, pointers, helpers, constants)

    def declare(name: str) -> Declared:
        if name not in pointers:
            return Declared(name, False, is_none=constants.get(name) == "None")
        if not is_users and _SCRATCH.fullmatch(f"{name}:{types[name]}"):
            return Declared(name, True, is_scratch=True)
        return Declared(name, True, name in accesses.stored, name in accesses.loaded_first)

    declared = [declare(name) for name in names if name in types or name in constants]
    fixed = {
        each.arg for each in parameters if each.annotation and "constexpr" in ast.unparse(each.annotation)
    }
    variable = [each for each in declared if each.name not in fixed]
    kernel = Kernel(op, variable, is_triton=True, uses_dot=may_use_tf32(accesses.reached, constants))
    if not is_users:
        return kernel
    given = [each for each in declared if each.name not in fixed or each.name in constants]
    without_none = [each for each in given if each.name in fixed or not each.is_none]
    grid = len(getattr(_items(settings.get("inductor_meta")).get("extra_launcher_args"), "elts", ()))
    ways = (given, variable) if "constexpr" in types.values() else (given, without_none)
    # Inductor numbers it. Without the number it has the name that it has outside a compiled graph.
    return kernel._replace(op=re.sub(r"_\d+$", "", op), passed={len(way) + grid: way for way in ways})


def _functions(module: ast.Module) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in module.body if isinstance(node, ast.FunctionDef)}


def kernels_in(module: ast.Module, text: str) -> tuple[dict[str, Kernel], set[str]]:
    """Return a module's kernels by their variables, and the kinds of those that cannot be read."""
    functions, unknown = _functions(module), set()
    # Newer releases define a Triton kernel as a function of the module, and older ones in a string.
    kernels = {
        name: _triton_kernel(name, each, functions) for name, each in functions.items() if _settings(each)
    }
    for node in module.body:
        if not (isinstance(node, ast.Assign) and isinstance(call := node.value, ast.Call)):
            continue
        name, (owner, _, kind) = ast.unparse(node.targets[0]), ast.unparse(call.func).partition(".")
        if owner != "async_compile":
            continue
        code = str(getattr(call.args[-1], "value", "")) if call.args else ""
        if kind == "cpp_pybinding":
            kernels[name] = _cpp_kernel(name, code)
        elif kind == "triton":
            inner = _functions(ast.parse(code))
            for function in filter(_settings, inner.values()):
                kernels[name] = _triton_kernel(name, function, inner)
        elif kind in _MULTI_KERNELS:
            choices = [kernels[each.id] for each in ast.walk(call.args[-1]) if isinstance(each, ast.Name)]
            kernels[name] = choices[0]._replace(op=name, uses_dot=any(each.uses_dot for each in choices))
        else:
            unknown.add(kind)
    for ends, name in _ENDS.findall(text):
        if name in kernels:
            kernels[name] = kernels[name]._replace(ends=tuple(re.findall(r"\w+", ends)))
    return kernels, unknown
