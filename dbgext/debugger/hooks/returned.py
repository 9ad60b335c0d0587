"""Returned: a function's return value, from the registers that its calling convention puts it in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.prologues import first_argument
from dbgext.debugger.host.base import Thread
from dbgext.debugger.host.values import Scope, Value, nested_members
from dbgext.debugger.values import cxx
from dbgext.debugger.values.computed import computed_number
from dbgext.debugger.values.devices import CopiedView
from dbgext.debugger.values.registers import held
from dbgext.native.stack import convention_of
from dbgext.support.debug_types import Type
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType

RETURN = "return"
_IN_REGISTERS = 16  # bytes, at most


def _scalars(holder: Type, offset: int = 0) -> Iterator[tuple[int, Type]]:
    """Yield the numbers and pointers in a type, each with its offset."""
    if holder.kind == "struct":
        for field in holder.fields():
            yield from _scalars(field.type, offset + field.offset)
    elif holder.kind == "array" and holder.target.size:
        for at in range(0, holder.size, holder.target.size):
            yield from _scalars(holder.target, offset + at)
    else:
        yield offset, holder


def _passed_words(scope: Scope) -> set[int | None]:
    found: set[int | None] = set()
    for _, parameter in scope.parameters():
        with contextlib.suppress(DbgextError):
            members = (
                [each for _, each in nested_members(parameter)] if parameter.type.kind == "struct" else []
            )
            found.add(parameter.address)
            for each in (parameter, *members):
                if each.type.kind == "reference":
                    found.add(each.dereference().address)
                elif each.type.kind in ("pointer", "int", "uint"):
                    found.add(each.integer())
    return found


class Returned:
    """Made when a call begins, and told when it returns."""

    def __init__(self, process: Debuggee, scope: Scope) -> None:
        self._process, self.type = process, scope.result_type()
        self._is_x86 = process.architecture == "x86_64"
        self._word, self._bytes = 0, b""
        self.room: int | None = None  # where the caller has it written, if not to registers
        if self.type and self.type.kind == "struct":
            thread = process.host.current_thread()
            word = first_argument(process, thread) if self._is_x86 else thread.register("x8")
            # Debug info does not say whether a small class is returned in memory, but a hidden argument does.
            if self.type.size > _IN_REGISTERS or (self._is_x86 and word not in _passed_words(scope)):
                self.room = word

    def note(self, thread: Thread) -> None:
        """Read the registers, just after the return."""
        self._word = thread.register(convention_of(self._process).result)
        holder = self.type
        if holder and self._is_x86 and holder.size > _IN_REGISTERS:
            self.room = self.room or self._word  # a function that only its own file calls may not return it
        elif self._is_x86 and self.room != self._word:  # a function that fills a room returns its address
            self.room = None
        if holder and self.room is None and holder.kind != "void":
            self._bytes = self._from_registers(thread, holder)

    def _from_registers(self, thread: Thread, holder: Type) -> bytes:
        if holder.kind == "array" or (holder.kind in ("float", "complex") and not self._is_x86):
            return thread.wide_register("v0" if not self._is_x86 else "ymm0" if holder.size > 16 else "xmm0")
        if not self._is_x86:
            return b"" if holder.kind == "struct" else self._word.to_bytes(8, "little")
        integers, floats, found = iter(("rax", "rdx")), iter(("xmm0", "xmm1")), b""
        for start in range(0, holder.size, 8):
            inside = [each for at, each in _scalars(holder) if at < start + 8 and start < at + each.size]
            if any(each.kind == "float" and each.size > 8 for each in inside):
                return b""
            is_float = all(each.kind in ("float", "complex") for each in inside)
            found += (
                thread.wide_register(next(floats))[:8]
                if is_float
                else thread.register(next(integers)).to_bytes(8, "little")
            )
        return found

    def value(self) -> Value:
        host = self._process.host
        if self.type is None:
            return computed_number(self._word)
        if self.type.kind == "void":
            raise DbgextError("the function returns nothing, so name the tensor that it writes")
        if self.room is not None:
            return host.value_at(self.room, self.type)
        if len(self._bytes) < self.type.size:
            raise DbgextError(f"a returned {self.type.names[0]} cannot be read", "name a line after the call")
        if self.type.kind == "reference":
            return host.value_at(self._word, self.type.target)
        return host.value_from(self._bytes[: self.type.size], self.type)

    @property
    def layout(self) -> tuple[tuple[int, ...], DType] | None:
        """The shape and dtype of the value, if it is a number or a few of them."""
        if self.type is None:
            return None
        shape, dtype = cxx.struct_layout(self.type) or cxx.array_layout(self.type)[:2]
        return (shape, dtype) if dtype else None

    def in_registers(self) -> CopiedView | None:
        """Return such numbers, if they lie in no memory."""
        if self.type and self.room is None and len(self._bytes) >= self.type.size and (layout := self.layout):
            return held(self._bytes[: self.type.size], *layout, self.type.names[0])
        return None
