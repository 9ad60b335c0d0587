"""GDB's pretty-printers, and what its IDE protocols are told."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gdb

from dbgext.debugger.host.gdb_values import GdbType, GdbValue
from dbgext.debugger.host.parts import TOKEN_RANK, Formatter, Part, number_for, part_numbered
from dbgext.support.debug_types import Type

_Children = Iterator[tuple[str, gdb.Value]]


def _token(part: Part) -> gdb.Value:
    holder = gdb.selected_inferior().architecture().integer_type(64, False)
    for _ in range(TOKEN_RANK):
        holder = holder.array(0)
    return gdb.Value(number_for(part).to_bytes(8, "little"), holder)


def _part_in(value: gdb.Value) -> Part | None:
    """It must not ask for the address, for which GDB would call the program's malloc."""
    if value.type.code != gdb.TYPE_CODE_ARRAY or value.type.sizeof != 8:
        return None
    with contextlib.suppress(gdb.error):
        for _ in range(TOKEN_RANK):
            if value.type.code != gdb.TYPE_CODE_ARRAY:
                return None
            value = value[0]
        return part_numbered(int(value))
    return None


class _Leaf:
    def __init__(self, text: Callable[[], str]) -> None:
        self.to_string = text


class _Branch:
    """Has children for an IDE, but none for `print` and `bt`, which would read and show them all.

    GDB does not say which it is. But to print, it asks for the hint first, and for an IDE it does not.
    """

    def __init__(self, text: Callable[[], str], children: Callable[[], _Children]) -> None:
        self._text, self._children = text, children
        self._is_printed: bool | None = None

    def display_hint(self) -> None:
        self._is_printed = self._is_printed is not False

    def to_string(self) -> str:
        self._is_printed = bool(self._is_printed)
        return self._text()

    def children(self) -> _Children:
        self._is_printed = bool(self._is_printed)
        return iter(()) if self._is_printed else self._children()


def _tokens(parts: Callable[[], list[Part]]) -> _Children:
    return ((each.name, _token(each)) for each in parts())


def _tensor_children(formatter: Formatter, value: gdb.Value) -> _Children:
    yield from _tokens(lambda: formatter.expand(GdbValue(value, "the tensor")))
    with contextlib.suppress(gdb.error):
        if GdbType(value.type).kind == "reference":
            value = value.referenced_value()
        for number, field in enumerate(value.type.strip_typedefs().fields()):
            if hasattr(field, "bitpos") and not field.artificial:
                yield field.name or f"<anonymous {number}>", value[field]


class Printers:
    """GDB's pretty-printer lookup; `disable pretty-printer global dbgext` turns it off."""

    name = "dbgext"
    enabled = True
    formatter: Formatter | None = None

    def __call__(self, value: gdb.Value) -> _Leaf | _Branch | None:
        if part := _part_in(value):
            return (
                _Branch(part.text, functools.partial(_tokens, part.parts)) if part.parts else _Leaf(part.text)
            )
        holder: Type = GdbType(value.type)
        holder = holder.target if holder.kind == "reference" else holder
        if (
            (formatter := self.formatter)
            and holder.kind == "struct"
            and any(map(formatter.accepts, holder.names))
        ):
            summary = functools.partial(formatter.summarise, GdbValue(value, "the tensor"))
            return _Branch(summary, functools.partial(_tensor_children, formatter, value))
        return None


class DapFilter:
    """GDB's DAP server tells the IDE of every breakpoint and of each hit, internal or not."""

    def __init__(self) -> None:
        self._is_installed = False
        self._is_hiding = False
        self._hidden: set[int] = set()

    @contextlib.contextmanager
    def hiding(self) -> Iterator[None]:
        """For making a catchpoint, which cannot be internal."""
        self._is_hiding = True
        try:
            yield
        finally:
            self._is_hiding = False

    def install(self, *_: object) -> None:
        server = sys.modules.get("gdb.dap.breakpoint")
        if self._is_installed or server is None:
            return
        self._is_installed = True
        for event in ("created", "modified", "deleted"):
            registry: Any = getattr(gdb.events, f"breakpoint_{event}")
            if tell := getattr(server, f"_bp_{event}", None):
                registry.disconnect(tell)
                registry.connect(functools.partial(self._tell_if_visible, tell))

    def _tell_if_visible(self, tell: Callable[[gdb.Breakpoint], None], breakpoint: gdb.Breakpoint) -> None:
        if self._is_hiding:
            self._hidden.add(breakpoint.number)
        if breakpoint.visible and breakpoint.number not in self._hidden:
            tell(breakpoint)
