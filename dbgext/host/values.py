"""Types and values of the debugged program, as either debugger gives them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol


class Type(Protocol):
    @property
    def names(self) -> list[str]:
        """Each typedef on the way to the real type, and last the real name, without qualifiers."""

    @property
    def kind(self) -> str:
        """pointer, reference, array, struct, enum, bool, int, uint, float, complex, void or other."""

    @property
    def size(self) -> int:
        """In bytes; 0 when the debug info only declares the type."""

    @property
    def target(self) -> Type:
        """What a pointer, reference or array holds."""

    def fields(self) -> list[Field]:
        """Base classes and data members, without the static ones."""

    def enumerators(self) -> dict[str, int]: ...


class Field(NamedTuple):
    name: str  # empty for a base class or an anonymous union
    offset: int
    type: Type


class Value(Protocol):
    @property
    def type(self) -> Type: ...

    @property
    def address(self) -> int | None:
        """None when the value is not in memory."""

    def integer(self) -> int:
        """A number or a pointer. Raises if it was optimised out or cannot be read."""

    def dereference(self) -> Value:
        """Follow a pointer or a reference."""

    def afresh(self) -> Value:
        """The object at the same address, read anew, after its frame has gone."""

    def members(self) -> Iterator[tuple[str, Value]]:
        """As `Type.fields`."""


def find_field(owner: Type, name: str) -> Field | None:
    """A member of the type or its bases, with its offset from the start of `owner`."""
    for field in owner.fields():
        if field.name == name:
            return field
        if not field.name and (inner := find_field(field.type, name)):
            return inner._replace(offset=field.offset + inner.offset)
    return None


def nested_members(owner: Value) -> Iterator[tuple[str, Value]]:
    """Every member at any depth, in order of declaration."""
    for name, member in owner.members():
        yield name, member
        if member.type.kind == "struct":
            yield from nested_members(member)
