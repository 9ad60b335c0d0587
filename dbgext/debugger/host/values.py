"""Values of the debugged program, as either debugger gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from dbgext.support.debug_types import Type


class FortranArray(NamedTuple):
    """The axes are in Fortran's order. `shape` is None for an assumed size, as in `a(*)`."""

    address: int
    element: Type
    shape: tuple[int, ...] | None
    byte_strides: tuple[int, ...]


class Value(Protocol):
    @property
    def type(self) -> Type: ...

    @property
    def address(self) -> int | None:
        """None when the value is not in memory."""

    def integer(self) -> int:
        """A number or a pointer. Raises if it was optimised out or cannot be read."""

    def real(self) -> float:
        """A floating-point number. Raises as `integer` does."""

    def contents(self) -> bytes:
        """The bytes of a vector that is held in a register. Raises for any other value."""

    def other_at(self, address: int, holder: Type) -> Value:
        """Another value of the same program."""

    def dereference(self) -> Value:
        """Follow a pointer or a reference."""

    def members(self) -> Iterator[tuple[str, Value]]:
        """As `Type.fields`, with the virtual bases."""

    def fortran_array(self) -> FortranArray | None:
        """What its descriptor says; None for any other value."""

    def most_derived(self) -> Value:
        """The whole object that this is a base of, if it has a vtable and its class has debug info."""

    def entries(self) -> Iterator[tuple[Value | None, Value]] | None:
        """A standard container's keys and items, if the debugger has a formatter for it."""


class Variable(NamedTuple):
    name: str
    value: Value
    lines_ago: int | None  # from its declaration to the frame's line; None for an argument


class Scope(NamedTuple):
    """The names of one function, real or inlined, at a stop."""

    evaluate: Callable[[str], Value]
    parameters: Callable[[], list[tuple[str, Value]]]
    result_type: Callable[[], Type | None]  # of the real function; None without debug info


def find_member(owner: Value, *names: str) -> Value | None:
    """A member of the object, or else of its bases."""
    bases = []
    for name, member in owner.members():
        if name in names:
            return member
        if not name:
            bases.append(member)
    return next(filter(None, (find_member(base, *names) for base in bases)), None)


def nested_members(owner: Value) -> Iterator[tuple[str, Value]]:
    """Every member at any depth, in order of declaration."""
    for name, member in owner.members():
        yield name, member
        if member.type.kind == "struct":
            yield from nested_members(member)
