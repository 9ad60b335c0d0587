"""GDB's types and values."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

import gdb

from dbgext.debugger.host.base import cannot_evaluate, needs_a_call, optimised_out, refuse_assignment
from dbgext.debugger.host.gdb_cuda import held_address, is_in_kernel, read, space_of
from dbgext.debugger.host.spaces import REGISTER, address_in, space_and_offset
from dbgext.debugger.host.values import FortranArray, Value, Variable
from dbgext.support.debug_types import Field, Type
from dbgext.support.errors import DbgextError, UnreadableMemory

_KINDS = {
    gdb.TYPE_CODE_PTR: "pointer",
    gdb.TYPE_CODE_REF: "reference",
    gdb.TYPE_CODE_RVALUE_REF: "reference",
    gdb.TYPE_CODE_ARRAY: "array",
    gdb.TYPE_CODE_STRUCT: "struct",
    gdb.TYPE_CODE_UNION: "struct",
    gdb.TYPE_CODE_ENUM: "enum",
    gdb.TYPE_CODE_FLAGS: "uint",
    gdb.TYPE_CODE_BOOL: "bool",
    gdb.TYPE_CODE_FLT: "float",
    gdb.TYPE_CODE_COMPLEX: "complex",
    gdb.TYPE_CODE_VOID: "void",
}

_CANNOT_CALL = re.compile(r"[\w$.]+")  # nearly any operator may be overloaded
_FORTRAN_NUMBER = re.compile(r"(real|integer|logical)($|[(*])|complex[(*]", re.IGNORECASE)


def _instance_fields(owner: gdb.Type) -> list[gdb.Field]:
    if _KINDS.get(owner.code) != "struct":
        return []
    return [field for field in owner.fields() if hasattr(field, "bitpos")]


def _field_name(field: gdb.Field) -> str:
    return "" if field.is_base_class else field.name or ""


def _spelled(holder: gdb.Type) -> str:
    """In a Fortran frame, GDB 13 crashes on printing a type that has no name, even inside another."""
    if holder.name:
        return holder.name
    inner = holder
    while _KINDS.get(inner.code) in ("pointer", "reference", "array") and not inner.name:
        inner = inner.target()
    if inner.name:
        return str(holder)
    name = "function" if inner.code in (gdb.TYPE_CODE_FUNC, gdb.TYPE_CODE_METHOD) else "{...}"
    return name + {"pointer": " *", "reference": " &", "array": " []"}.get(_KINDS.get(holder.code, ""), "")


def bytes_of(value: gdb.Value) -> bytes:
    """Return the bytes of a value that has no address, whatever the frame's language calls a byte."""
    size, byte = value.type.sizeof, gdb.selected_inferior().architecture().integer_type(8, False)
    raw = value.cast(byte.array(size - 1))
    return bytes(int(raw[number]) for number in range(size))


class GdbType:
    def __init__(self, declared: gdb.Type) -> None:
        self._declared = declared
        self._real = declared.strip_typedefs().unqualified()

    @property
    def names(self) -> list[str]:
        names, current = [], self._declared
        while current.code == gdb.TYPE_CODE_TYPEDEF:
            names.append(current.name or "")
            current = current.target()
        return [*names, _spelled(self._real)]

    @property
    def kind(self) -> str:
        if self._real.code in (gdb.TYPE_CODE_INT, gdb.TYPE_CODE_CHAR):
            return "int" if gdb.Value(-1).cast(self._real) < 0 else "uint"
        return _KINDS.get(self._real.code, "other")

    @property
    def size(self) -> int:
        return self._real.sizeof

    @property
    def target(self) -> Type:
        return GdbType(self._real.target())

    def fields(self) -> list[Field]:
        return [
            Field(_field_name(field), (field.bitpos or 0) // 8, GdbType(field.type), field.bitsize > 0)
            for field in _instance_fields(self._real)
            if field.type is not None and field.bitpos is not None
        ]

    def bases(self) -> list[Type]:
        return [
            GdbType(each.type) for each in _instance_fields(self._real) if each.is_base_class and each.type
        ]

    def enumerators(self) -> dict[str, int]:
        return {(field.name or "").rpartition("::")[2]: field.enumval for field in self._real.fields()}

    def argument(self, number: int) -> Type | None:
        try:
            found = self._real.template_argument(number)
        except (gdb.error, RuntimeError):
            return None
        return GdbType(found) if isinstance(found, gdb.Type) else None

    def holding(self, data: bytes) -> Value:
        return GdbValue(gdb.Value(data, self._declared), "the value")

    def at(self, address: int) -> Value:
        if is_in_kernel():
            space, address = space_and_offset(address)
            if space == REGISTER:
                return GdbValue(gdb.Value(read(space, address, self.size), self._declared), "the tensor")
            if space != space_of(self._declared):  # cuda-gdb would go by the type
                raise DbgextError(f"this {self.names[0]} is not known to lie in {space} memory")
        return GdbValue(
            gdb.Value(address % (1 << 64)).cast(self._declared.pointer()).dereference(), "the tensor"
        )


class GdbValue:
    def __init__(self, value: gdb.Value, what: str) -> None:
        self._value = value
        self._what = what

    @property
    def type(self) -> Type:
        return GdbType(self._value.type)

    @property
    def address(self) -> int | None:
        address = self._address()
        if not is_in_kernel():
            return address
        space = space_of(self._value.type)
        # A register that a callee has saved has an address, but not in a space that its type names.
        return (
            held_address(self._value) if address is None or space == REGISTER else address_in(space, address)
        )

    def _address(self) -> int | None:
        address = self._value.address
        try:
            # A pointer to a value that lives in registers is synthetic, and reads as 0.
            is_real = address is not None and "synthetic" not in address.format_string(raw=True)[:200]
            return int(address) if address is not None and is_real else None
        except gdb.error:
            return None

    def integer(self) -> int:
        try:
            if self._value.is_optimized_out:
                raise optimised_out(f"'{self._what}'")
            number = int(self._value)
            if number == 0 and "<synthetic pointer>" in self._value.format_string(raw=True):
                raise optimised_out(f"'{self._what}'")
        except gdb.MemoryError:
            raise UnreadableMemory(self.address or 0) from None
        except gdb.error as error:
            raise cannot_evaluate(self._what, str(error)) from None
        if is_in_kernel() and self.type.kind == "pointer":
            return address_in(space_of(self._value.type.strip_typedefs().target()), number)
        return number

    def real(self) -> float:
        try:
            return float(self._value)
        except gdb.error as error:
            raise cannot_evaluate(self._what, str(error)) from None

    def contents(self) -> bytes:
        try:
            if self._value.is_optimized_out or self.type.kind != "array":
                raise optimised_out(f"'{self._what}'")
            return bytes_of(self._value)
        except gdb.error as error:
            raise cannot_evaluate(self._what, str(error)) from None

    def other_at(self, address: int, holder: Type) -> Value:
        assert isinstance(holder, GdbType)
        return holder.at(address)

    def dereference(self) -> Value:
        try:
            if self._value.is_optimized_out:
                raise optimised_out(f"'{self._what}'")
            return GdbValue(self._value.referenced_value(), self._what)
        except gdb.error as error:
            raise cannot_evaluate(self._what, str(error)) from None

    def members(self) -> Iterator[tuple[str, Value]]:
        for field in _instance_fields(self._value.type.strip_typedefs()):
            try:
                yield _field_name(field), GdbValue(self._value[field], self._what)
            except gdb.error as error:
                raise cannot_evaluate(self._what, str(error)) from None

    def fortran_array(self) -> FortranArray | None:
        bounds, element = [], self._value.type.strip_typedefs()
        while element.code == gdb.TYPE_CODE_ARRAY:
            bounds.append(element.range())  # the last axis comes first
            element = element.target().strip_typedefs()
        if not (bounds and _FORTRAN_NUMBER.match(element.name or "")):
            return None

        def address_at(stepped: int | None) -> int:
            item = self._value
            for axis, (low, _) in enumerate(bounds):
                item = item[low + (axis == stepped)]
            if item.address is None:
                raise optimised_out(f"'{self._what}'")
            return int(item.address)

        try:
            if "*)" in str(self._value.type):
                return FortranArray(self.address or 0, GdbType(element), None, ())
            shape = [max(high - low + 1, 0) for low, high in bounds]
            first = address_at(None)
            if "allocatable" in str(self._value.type):
                # It is contiguous by definition, and gfortran may leave its descriptor's span unset.
                dense = [element.sizeof * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
                return FortranArray(first, GdbType(element), tuple(shape[::-1]), tuple(dense[::-1]))
            strides = [address_at(axis) - first if size > 1 else 0 for axis, size in enumerate(shape)]
        except gdb.error as error:
            raise DbgextError(
                f"cannot read '{self._what}': {error}", "stop after it has been given values"
            ) from None
        # GDB gives the lowest address, which is not the first element's if an axis runs backwards.
        first -= sum(stride * (size - 1) for stride, size in zip(strides, shape) if stride < 0)
        return FortranArray(first, GdbType(element), tuple(shape[::-1]), tuple(strides[::-1]))

    def most_derived(self) -> Value:
        with contextlib.suppress(gdb.error):
            if self.type.kind == "struct" and self._value.dynamic_type != self._value.type and self.address:
                pointer: Any = self._value.address
                return GdbValue(pointer.cast(pointer.dynamic_type).dereference(), self._what)
        return self

    def entries(self) -> Iterator[tuple[Value | None, Value]] | None:
        printer: Any = gdb.default_visualizer(self._value)
        # The printer of an optional or a variant shows its value's children, where that has a printer too.
        if (
            held := getattr(printer, "contained_value", getattr(printer, "_contained_value", None))
        ) is not None:
            return iter([(None, GdbValue(held, self._what))])
        return self._entries(printer) if hasattr(printer, "children") else None

    def _entries(self, printer: Any) -> Iterator[tuple[Value | None, Value]]:
        is_map = getattr(printer, "display_hint", str)() == "map"
        try:
            children = (GdbValue(gdb.Value(child), self._what) for _, child in printer.children())
            yield from zip(children if is_map else itertools.repeat(None), children)
        except gdb.error as error:
            raise cannot_evaluate(self._what, str(error)) from None


def function_argument(value: gdb.Value) -> Value | str:
    holder = GdbType(value.type)
    if holder.kind == "array" and holder.target.names[-1] == "char":  # a literal's address would call malloc
        return value.string()
    return GdbValue(value, "the tensor")


def frame_variables() -> list[Variable]:
    frame = gdb.selected_frame()
    try:
        block: gdb.Block | None = frame.block()
    except RuntimeError:
        return []
    line, found = frame.find_sal().line, []
    while block is not None and not block.is_static:
        for symbol in reversed([each for each in block if each.is_argument or each.is_variable]):
            with contextlib.suppress(gdb.error):
                value = GdbValue(symbol.value(frame), symbol.name)
                found.append(Variable(symbol.name, value, None if symbol.is_argument else line - symbol.line))
        block = None if block.function else block.superblock
    return found[::-1]


def without_calls(expression: str, as_typed: str) -> gdb.Value:
    """Evaluate an expression unless that would call a function of the program."""
    is_guarded = not _CANNOT_CALL.fullmatch(expression) and gdb.parameter("may-call-functions")
    try:
        if is_guarded:
            gdb.execute("set may-call-functions off", to_string=True)
        return gdb.parse_and_eval(expression)
    except gdb.error as error:
        if "may-call-functions" in str(error):
            raise needs_a_call(as_typed, "set $x") from None
        raise
    finally:
        if is_guarded:
            gdb.execute("set may-call-functions on", to_string=True)


def evaluate(expression: str, may_call: bool = False) -> Value:
    refuse_assignment(expression)
    try:
        value = gdb.parse_and_eval(expression) if may_call else without_calls(expression, expression)
        if value.type.code == gdb.TYPE_CODE_VOID:
            raise DbgextError(f"'{expression}' has no value", "check its spelling")
        return GdbValue(value, expression)
    except gdb.error as error:
        raise cannot_evaluate(expression, str(error)) from None
