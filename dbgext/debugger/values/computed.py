"""Computed: a number or a pointer that dbgext has worked out itself, as a Value."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from dbgext.debugger.host.values import Value
from dbgext.support.debug_types import Field, Type
from dbgext.support.errors import DbgextError


@dataclass(frozen=True)
class _Scalar:
    name: str
    kind: str
    pointee: Type | None = None
    size: int = 8

    @property
    def names(self) -> list[str]:
        return [self.name]

    @property
    def target(self) -> Type:
        assert self.pointee
        return self.pointee

    def fields(self) -> list[Field]:
        return []

    def bases(self) -> list[Type]:
        return []

    def enumerators(self) -> dict[str, int]:
        return {}

    def argument(self, number: int) -> None:
        return None


@dataclass(frozen=True)
class Computed:
    type: Type
    number: float
    origin: Value | None = None  # the value that a pointer was made from
    length: int | None = None  # how many items are known to follow a pointer
    address: None = None

    def integer(self) -> int:
        return int(self.number)

    def real(self) -> float:
        return float(self.number)

    def contents(self) -> bytes:
        raise DbgextError("a number is no vector")

    def other_at(self, address: int, holder: Type) -> Value:
        assert self.origin
        return self.origin.other_at(address, holder)

    def dereference(self) -> Value:
        return self.other_at(self.integer(), self.type.target)

    def members(self) -> Iterator[tuple[str, Value]]:
        return iter(())

    def fortran_array(self) -> None:
        return None

    def most_derived(self) -> Value:
        return self

    def entries(self) -> None:
        return None


class Lost(Computed):
    """A variable of which only the type is known."""

    def integer(self) -> int:
        raise DbgextError("the debugger has misplaced it")

    real = integer


def computed_number(number: float) -> Computed:
    return Computed(_Scalar("long", "int") if isinstance(number, int) else _Scalar("double", "float"), number)


def pointer_to(element: Type) -> Type:
    return _Scalar(f"{element.names[0]} *", "pointer", element)


def computed_pointer(origin: Value, address: int, element: Type, length: int | None = None) -> Computed:
    return Computed(pointer_to(element), address, origin, length)
