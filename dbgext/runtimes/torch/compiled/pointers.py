"""Which of its pointers a Triton kernel loads from and stores to, from its source."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping

_Pointers = frozenset[str]  # the kernel's parameters that a value may point into
_Variables = dict[str, _Pointers]
_NONE = _Pointers()
_LOADS = ("load", "gather", "load_tensor_descriptor", "_experimental_descriptor_load")
_STORES = ("store", "scatter", "store_tensor_descriptor", "_experimental_descriptor_store")
_LANGUAGE = ("tl", "triton.language")
_OPAQUE = ("inline_asm_elementwise", "extern_elementwise")


class Accesses:
    def __init__(
        self,
        kernel: ast.FunctionDef,
        pointers: Iterable[str],
        helpers: Mapping[str, ast.FunctionDef],
        constants: Mapping[str, str],
    ) -> None:
        """Follow each pointer through the kernel and its helpers. Any other function may read and write."""
        self._helpers = helpers
        self._constants = {kernel: dict(constants)}  # each function's, as they are spelled
        self._running: list[ast.FunctionDef] = []
        self._returned: list[_Pointers] = []
        self.reached: set[ast.FunctionDef] = set()
        self.loaded_first: set[str] = set()  # before any store
        self.stored: set[str] = set()
        self._enter(kernel, {name: _Pointers([name]) for name in pointers})

    def _enter(self, function: ast.FunctionDef, variables: _Variables) -> _Pointers:
        self.reached.add(function)
        self._running.append(function)
        self._constants.setdefault(function, {})
        self._returned.append(_NONE)
        self._run(function.body, variables)
        self._running.pop()
        return self._returned.pop()

    def _run(self, body: list[ast.stmt], variables: _Variables) -> None:
        constants = self._constants[self._running[-1]]
        for statement in body:
            if isinstance(statement, ast.Assign):
                for target in statement.targets:
                    self._assign(target, statement.value, variables)
            elif isinstance(statement, ast.AnnAssign) and statement.value:
                self._assign(statement.target, statement.value, variables)
                if statement in self._running[-1].body and "constexpr" in ast.unparse(statement.annotation):
                    constants[ast.unparse(statement.target)] = ast.unparse(statement.value)
            elif isinstance(statement, ast.AugAssign):
                total = ast.BinOp(statement.target, statement.op, statement.value)
                self._assign(statement.target, total, variables)
            elif isinstance(statement, ast.Return):
                self._returned[-1] |= self._value(statement, variables)
            elif isinstance(statement, ast.If):
                self._value(statement.test, variables)
                # A template is given memory for each of its optional results, and leaves it unwritten.
                is_off = isinstance(statement.test, ast.Name) and constants.get(statement.test.id) == "False"
                self._run_either([[] if is_off else statement.body, statement.orelse], variables)
            elif isinstance(statement, (ast.For, ast.While)):
                self._value(statement.iter if isinstance(statement, ast.For) else statement.test, variables)
                for _ in range(2):  # a pass may use what the one before it assigned
                    self._run_either([statement.body, []], variables)
            elif isinstance(statement, ast.With):
                self._run(statement.body, variables)
            else:
                self._value(statement, variables)

    def _run_either(self, branches: list[list[ast.stmt]], variables: _Variables) -> None:
        outcomes, before, stored = [dict(variables) for _ in branches], self.stored, set(self.stored)
        for branch, outcome in zip(branches, outcomes):
            self.stored = set(before)
            self._run(branch, outcome)
            stored |= self.stored
        self.stored = stored
        for name in set().union(*outcomes):
            variables[name] = _NONE.union(*(outcome.get(name, _NONE) for outcome in outcomes))

    def _assign(self, target: ast.expr, value: ast.expr, variables: _Variables) -> None:
        pairs = [(target, value)]
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            pairs = list(zip(target.elts, value.elts))
        for names, pointers in [(names, self._value(part, variables)) for names, part in pairs]:
            for name in ast.walk(names):
                if isinstance(name, ast.Name):
                    variables[name.id] = pointers

    def _value(self, node: ast.AST, variables: _Variables) -> _Pointers:
        if isinstance(node, ast.Name):
            return variables.get(node.id, _NONE)
        if isinstance(node, ast.Call):
            return self._call(node, variables)
        parts = [self._value(part, variables) for part in ast.iter_child_nodes(node)]
        is_a_type = isinstance(node, ast.Attribute) and node.attr in ("dtype", "type")
        return _NONE if is_a_type or isinstance(node, ast.Compare) else _NONE.union(*parts)

    def _call(self, call: ast.Call, variables: _Variables) -> _Pointers:
        function = call.func
        receiver = self._value(function, variables)
        given = [self._value(argument, variables) for argument in call.args]
        named = {keyword.arg or "": self._value(keyword.value, variables) for keyword in call.keywords}
        helper = self._helpers.get(function.id) if isinstance(function, ast.Name) else None
        if helper and helper not in self._running:
            names = [parameter.arg for parameter in helper.args.args]
            return self._enter(helper, {**dict(zip(names, given)), **named})
        pointers = receiver.union(*given, *named.values())
        if not pointers:
            return _NONE
        owner, _, name = ast.unparse(function).rpartition(".")
        is_known = (receiver or owner in _LANGUAGE) and not (name in _OPAQUE or name.startswith("atomic_"))
        if is_known and name not in _LOADS + _STORES:
            return pointers
        if not (is_known and name in _STORES):
            self.loaded_first |= pointers - self.stored
        if not is_known:
            self.stored |= pointers
        elif name in _STORES:
            self.stored |= receiver or (given[0] if given else pointers)
        return _NONE if is_known or name.startswith("atomic_") else pointers
