"""Types of a program, as its debug info describes them."""

from __future__ import annotations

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
        """Base classes and data members, without the static ones. A virtual base may be missing."""

    def bases(self) -> list[Type]: ...

    def enumerators(self) -> dict[str, int]: ...

    def argument(self, number: int) -> Type | None:
        """A template argument, if it is a type."""


class Field(NamedTuple):
    name: str  # empty for a base class or an anonymous union
    offset: int
    type: Type
    is_bit_field: bool = False


def find_field(owner: Type, name: str) -> Field | None:
    """A member of the type, or else of its bases, with its offset from the start of `owner`."""
    for field in sorted(owner.fields(), key=lambda field: not field.name):
        if field.name == name:
            return field
        if not field.name and (inner := find_field(field.type, name)):
            return inner._replace(offset=field.offset + inner.offset)
    return None
