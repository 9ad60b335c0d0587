"""tensor-type, and the decorator that does the same from Python."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from dbgext.debugger.commands.registry import types_changed
from dbgext.debugger.commands.session import Session
from dbgext.debugger.commands.syntax import parser_for
from dbgext.debugger.values.own_types import Description, add_description, add_function
from dbgext.debugger.values.resolve import OWN_ADAPTERS
from dbgext.support.errors import DbgextError

_Function = TypeVar("_Function", bound=Callable[[Any], Any])


def adapter(*type_names: str) -> Callable[[_Function], _Function]:
    """Decorates a function that takes an object of these C++ classes and gives its TensorView."""
    if not type_names or not all(isinstance(name, str) for name in type_names):
        raise DbgextError("dbgext.adapter needs the name of a class", 'write @dbgext.adapter("nn::Blob")')

    def register(function: _Function) -> _Function:
        for name in type_names:
            add_function(name, function)
        types_changed()
        return function

    return register


def execute(session: Session, words: list[str]) -> None:
    if not words:
        session.host.write("\n".join(sorted(OWN_ADAPTERS)) or "no type has been described")
        return
    arguments = vars(parser_for("tensor-type").parse(words))
    name, description = arguments.pop("name"), Description(**arguments)
    if sum(map(bool, (description.strides, description.byte_strides, description.layout))) > 1:
        raise DbgextError("--strides, --byte-strides and --layout each give the order", "use one of them")
    if (description.axis or description.group) and not (description.scale or description.zero_point):
        raise DbgextError("--axis and --group say where scales belong", "add --scale")
    add_description(name, description)
    types_changed()
