"""Lasting: gives a function's names their values again at its return, when its own variables are gone."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator

from dbgext.debugger.host.base import Host
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.computed import computed_number, computed_pointer
from dbgext.debugger.values.expressions import Evaluate, TensorExpression
from dbgext.support.errors import DbgextError

_NAME = re.compile(r"(?<![\w.$])(?<!->)(?:\$\w+|[A-Za-z_]\w*(?:::\w+)*)")
_FOLLOWS_A_POINTER = re.compile(r"->|[.[]|(^|[-+*/(])\s*\*")
_CAST_NUMBER = re.compile(r"\([\w:\s*]+\)[-\d.e]+")


class Gone(DbgextError):
    """An expression needs a variable of a function that has returned."""


def _texts(given: object) -> Iterator[str]:
    if isinstance(given, str):
        yield given
    elif isinstance(given, tuple):
        for each in given:
            yield from _texts(each)


@functools.cache
def names_in(given: TensorExpression | str) -> frozenset[str]:
    """Return the variables that an expression and its flags begin from."""
    return frozenset(name for text in _texts(given) for name in _NAME.findall(text))


class Lasting:
    """A parameter keeps the value that it came with. Whatever it leads to, and any global, is read again."""

    def __init__(self, host: Host, evaluate: Evaluate, frame: range) -> None:
        """`frame` is the stack that will be gone."""
        self._host, self._frame = host, frame
        self.on_entry = functools.cache(evaluate)
        self._values: dict[str, Callable[[], Value]] = {}
        self._copied: set[str] = set()

    def define(self, name: str, value: Callable[[], Value]) -> None:
        self._values[name] = value

    def keep(self, tensor: TensorExpression) -> None:
        for name in names_in(tensor) - self._values.keys():
            with contextlib.suppress(DbgextError):  # it may be a type's name, or be optimised out
                self._keep(name, cxx.referent(self.on_entry(name)))

    def _keep(self, name: str, value: Value) -> None:
        holder, address = value.type, value.address
        if address is not None and address not in self._frame:
            self.define(name, functools.partial(self._host.value_at, address, holder))
            return
        if holder.kind == "pointer":
            copy: Value = computed_pointer(value, value.integer(), holder.target)
        elif holder.kind in ("int", "uint", "enum", "bool", "float"):
            copy = computed_number(value.real() if holder.kind == "float" else value.integer())
        else:
            return
        self.define(name, lambda: copy)
        self._copied.add(name)

    def can_change(self, given: TensorExpression | str) -> bool:
        """Return whether an expression reads memory that the call could write."""
        return not names_in(given) <= self._copied or any(map(_FOLLOWS_A_POINTER.search, _texts(given)))

    def on_return(self, text: str) -> Value:
        """Evaluate a name. `value_of` works out all else from those."""
        if text in self._values:
            return self._values[text]()
        if _CAST_NUMBER.fullmatch(text):
            return self._host.evaluate(text)
        raise Gone(f"'{text}' cannot be evaluated once the function has returned")
