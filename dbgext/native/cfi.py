"""Unwind rules from a module's .eh_frame, read out of the process.

The debugger's own unwinder needs the library's symbols loaded, and costs more than a breakpoint does.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from dbgext.native.elf import PT_GNU_EH_FRAME
from dbgext.native.process import Module
from dbgext.tensor.memory import Memory

_TABLE_HEADER = b"\x01\x1b\x03\x3b"  # the only encodings that linkers write
_CFA = -1
_POINTER_SIZES = {0x0: 8, 0x2: 2, 0x3: 4, 0x4: 8, 0xA: 2, 0xB: 4, 0xC: 8}
_BREG0, _DEREF = 0x70, 0x06


class Location(NamedTuple):
    """`base + offset`, then read from memory if `indirect`. A base of None is the frame's CFA."""

    base: int | None
    offset: int
    indirect: bool


class Rule(NamedTuple):
    """How to get the caller's registers. Those not listed keep their value; None means unknown."""

    cfa: Location
    return_register: int
    saved: dict[int, Location | None]


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, count: int) -> bytes:
        self.position += count
        return self.data[self.position - count : self.position]

    def fixed(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb(self, signed: bool = False) -> int:
        value = shift = 0
        while True:
            byte = self.fixed(1)
            value |= (byte & 0x7F) << shift
            shift += 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def expression(self, indirect: bool) -> Location | None:
        """Only `register + offset`, which compilers write for realigned stacks."""
        inner = _Cursor(self.take(self.leb()))
        register, offset, rest = inner.fixed(1) - _BREG0, inner.leb(signed=True), inner.take(2)
        if not 0 <= register < 32 or rest not in (b"", b"" if indirect else bytes([_DEREF])):
            return None
        return Location(register, offset, indirect or bool(rest))


def _entry(memory: Memory, address: int) -> _Cursor:
    return _Cursor(memory.read(address + 4, min(memory.integer(address, 4, signed=False), 1 << 20)))


def _find_entry(memory: Memory, module: Module, pc: int) -> tuple[int, int] | None:
    """The start of the last function at or before `pc`, and the address of its FDE."""
    table = next((module.bias + each.address for each in module.segments if each.type == PT_GNU_EH_FRAME), 0)
    if not table or memory.read(table, 4) != _TABLE_HEADER:
        return None
    low, high, found = 0, memory.integer(table + 8, 4), None
    while low < high:
        middle = (low + high) // 2
        start, entry = struct.unpack("<ii", memory.read(table + 12 + 8 * middle, 8))
        if table + start <= pc:
            low, found = middle + 1, (table + start, table + entry)
        else:
            high = middle
    return found


class _Program:
    def __init__(self, code_unit: int, data_unit: int) -> None:
        self._code_unit = code_unit
        self._data_unit = data_unit
        self.rules: dict[int, Location | None] = {}
        self.initial: dict[int, Location | None] = {}
        self._remembered: list[dict[int, Location | None]] = []

    def run(self, code: _Cursor, distance: int) -> None:
        while code.position < len(code.data) and distance >= 0:
            operation = code.fixed(1)
            if operation >> 6 == 1:
                distance -= (operation & 0x3F) * self._code_unit
            elif operation in (2, 3, 4):
                distance -= code.fixed(1 << (operation - 2)) * self._code_unit
            else:
                self._apply(operation, code)

    def _apply(self, operation: int, code: _Cursor) -> None:
        rules, cfa = self.rules, self.rules.get(_CFA) or Location(0, 0, False)
        if operation >> 6 == 2 or operation in (0x05, 0x11):  # offset
            register = operation & 0x3F if operation >> 6 else code.leb()
            rules[register] = Location(None, code.leb(operation == 0x11) * self._data_unit, True)
        elif operation >> 6 == 3 or operation in (0x06, 0x08):  # restore, same_value
            register = operation & 0x3F if operation >> 6 else code.leb()
            rules.pop(register, None)
            if operation != 0x08 and register in self.initial:
                rules[register] = self.initial[register]
        elif operation == 0x07:  # undefined
            rules[code.leb()] = None
        elif operation == 0x09:  # register
            register = code.leb()
            rules[register] = Location(code.leb(), 0, False)
        elif operation == 0x0A:
            self._remembered.append(dict(rules))
        elif operation == 0x0B and self._remembered:
            self.rules = self._remembered.pop()
        elif operation == 0x0C:
            rules[_CFA] = Location(code.leb(), code.leb(), False)
        elif operation == 0x0D:
            rules[_CFA] = Location(code.leb(), cfa.offset, False)
        elif operation == 0x0E:
            rules[_CFA] = Location(cfa.base, code.leb(), False)
        elif operation == 0x0F:
            rules[_CFA] = code.expression(indirect=False)
        elif operation in (0x10, 0x16):  # expression, val_expression
            register = code.leb()
            rules[register] = code.expression(indirect=operation == 0x10)
        elif operation == 0x2E:  # GNU_args_size
            code.leb()
        elif operation not in (0x00, 0x2D):  # nop, AARCH64_negate_ra_state
            rules[_CFA] = None
            code.position = len(code.data)


def rule_at(memory: Memory, module: Module, pc: int) -> Rule | None:
    found = _find_entry(memory, module, pc)
    if found is None:
        return None
    start, address = found
    function = _entry(memory, address)
    common = _entry(memory, address + 4 - function.fixed(4))
    common.take(5)
    augmentation = common.take(common.data.index(0, 5) - 4)[:-1]
    program = _Program(common.leb(), common.leb(signed=True))
    return_register, pointer_size = common.leb(), 8
    extra = _Cursor(common.take(common.leb()) if augmentation else b"")
    for letter in augmentation[1:].decode():
        size = _POINTER_SIZES.get(extra.fixed(1) & 15, 8) if letter in "RPL" else 0
        extra.take(size if letter == "P" else 0)
        pointer_size = size if letter == "R" else pointer_size
    function.take(pointer_size)
    if pc >= start + function.fixed(pointer_size):
        return None
    function.take(function.leb() if augmentation else 0)
    program.run(common, 0)
    program.initial = dict(program.rules)
    program.run(function, pc - start)
    cfa = program.rules.pop(_CFA, None)
    return Rule(cfa, return_register, program.rules) if cfa else None
