"""The program's objects as a user's adapter sees them, the same in both debuggers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.host.values import Value
from dbgext.debugger.values import cxx
from dbgext.debugger.values.member_formulas import MAX_LISTED, named_in
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType


class Enumerator(int):
    name: str | None


class Struct:
    """`object.member`, or `object["member"]`; `object["$2"]` is its second template argument."""

    def __init__(self, process: Debuggee, value: Value) -> None:
        self.__process, self.__value = process, value

    def __getitem__(self, name: str) -> Any:
        return wrapped(self.__process, named_in(self.__value, name))

    __getattr__ = __getitem__

    def __call__(self) -> Value:
        """Any attribute could be a member's name, so this is how dbgext gets the value back."""
        return self.__value


class Array:
    """A pointer or a container: an address that has items, and a `dtype` if they are numbers."""

    def __init__(self, process: Debuggee, address: int, element: Type, length: int | None) -> None:
        self.__process, self.__address, self.__element, self.__length = process, address, element, length

    def __call__(self) -> tuple[int, Type, int | None]:
        return self.__address, self.__element, self.__length

    def __index__(self) -> int:
        return self.__address

    def __bool__(self) -> bool:
        return bool(self.__address if self.__length is None else self.__length)

    def __add__(self, count: int) -> Array:
        address = self.__address + count * (self.__element.size or 1)
        return Array(self.__process, address, self.__element, self.__length and self.__length - count)

    def __sub__(self, other: Array | int) -> Array | int:
        if isinstance(other, Array):
            return (self.__address - other.__address) // (self.__element.size or 1)
        return self + -other

    def __len__(self) -> int:
        if self.__length is None:
            raise DbgextError("a pointer has no length", "write p[:n]")
        return self.__length

    def __iter__(self) -> Iterator[Any]:
        yield from self[:]

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            stop = len(self) if index.stop is None or index.stop < 0 else index.stop
            if stop > MAX_LISTED:
                raise DbgextError(f"a list of {stop} sizes is not plausible", "it may not be constructed yet")
            return [self[number] for number in range(stop)[index]]
        index += len(self) if index < 0 else 0
        if self.__length is not None and not 0 <= index < self.__length:
            raise DbgextError(
                f"index {index} is outside {self.__length} items", "check the type's description"
            )
        if not self.__address:
            raise DbgextError("a pointer inside it is null", "stop after it has been assigned")
        return wrapped(self.__process, self.__process.host.value_at(int(self + index), self.__element))

    def __getattr__(self, name: str) -> Any:
        dtype: DType | None = cxx.array_layout(self.__element)[1]
        if name == "dtype" and dtype:
            return dtype
        if dtype or self.__element.kind != "struct":
            raise DbgextError(
                f"{self.__element.names[-1]} has no member {name}", "check the type's description"
            )
        return self[0][name]


def wrapped(process: Debuggee, value: Value) -> Any:
    value = cxx.without_wrapper(value)
    holder = value.type
    if holder.kind == "enum":
        number = Enumerator(value.integer())
        number.name = next((name for name, each in holder.enumerators().items() if each == number), None)
        return number
    if holder.kind in ("int", "uint", "bool"):
        return value.integer()
    if holder.kind == "float" and holder.size in (4, 8):
        return value.real()
    if holder.kind == "pointer":
        return Array(process, value.integer(), holder.target, None)
    if items := cxx.items_of(value):
        return Array(process, items.address, items.element, items.length)
    return Struct(process, value)
