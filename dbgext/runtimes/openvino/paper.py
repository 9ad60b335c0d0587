"""Calls of OpenVINO's own getters, followed on paper. The program runs nothing, and its memory is only read.

A getter's code knows where its class keeps things in this very build, so dbgext need not.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.decoding import RAX, RDI, RDX, REGISTERS, RSI, RSP, Decoded, Operand
from dbgext.debugger.footprints.instructions import Action
from dbgext.debugger.footprints.libraries import DeadEnd, Libraries
from dbgext.debugger.footprints.loops import Endless, Irregular
from dbgext.debugger.footprints.machine import UNKNOWN_FLAGS, Machine
from dbgext.debugger.footprints.numbers import WORD, CannotFollow, Number, Root, Roots
from dbgext.debugger.footprints.walk import Code, Walk

StandIn = Callable[["Paper"], Number]

_ARGUMENTS = (RDI, RSI, RDX)
_STACK = 1 << 46  # Linux maps nothing near it
_MOST_STEPS = 1 << 16
_LONGEST_TEXT = 256
_UNIT = 64  # of the room for a made-up object


def _share_text(paper: Paper) -> Number:
    paper.store(paper.argument(0), paper.argument(1))
    return None


# A string of the old ABI is a pointer to its text, so the literal itself will do.
_LIBRARY_FUNCTIONS: dict[str, StandIn] = {
    r"strlen": lambda paper: len(paper.text(paper.argument(0))),
    r"__tls_get_addr": lambda paper: paper.made_up(),
    r"pthread_once": lambda paper: 0,
    r"_ZNSsC[12]EPKcRKSaIcE": _share_text,
    r"_ZNSsD[12]Ev|_ZNSs4_Rep10_M_(destroy|dispose)ERKSaIcE": lambda paper: None,
}


def _swap_if_equal(machine: Machine, target: Operand, source: Operand) -> None:
    """On paper no other thread comes between, so the swap that counts a reference always succeeds."""
    machine.put(target, machine.get(source))
    machine.flags = 0, 0


class _Code(Code):
    """Has stand-ins for made-up addresses, and for a few functions of the system's libraries."""

    def __init__(self, process: Debuggee) -> None:
        super().__init__(process)
        self.papers: list[Paper] = []  # a stand-in may follow a call of its own
        self._imported: dict[int, StandIn | None] = {}

    def read(self, pc: int) -> tuple[Decoded, Action | None]:
        found, _ = super().read(pc)
        if found.mnemonic == "cmpxchg":
            self.instructions[pc] = found, _swap_if_equal
        return self.instructions[pc]

    def _import_at(self, slot: int) -> StandIn | None:
        if slot not in self._imported:
            module = self._process.module_at(slot)
            name = module.file.imports.get(slot - module.bias, "") if module else ""
            known = (each for pattern, each in _LIBRARY_FUNCTIONS.items() if re.fullmatch(pattern, name))
            self._imported[slot] = next(known, None)
        return self._imported[slot]

    def callee(self, address: int, is_slot: bool) -> Callable[[Libraries], Number] | int | None:
        paper = self.papers[-1]
        stand_in = self._import_at(address) if is_slot else paper.stand_ins.get(address)
        return (lambda _: stand_in(paper)) if stand_in else super().callee(address, is_slot)


class Paper:
    """One call. Its methods raise CannotFollow."""

    def __init__(self, process: Debuggee) -> None:
        self._process = process
        self.stand_ins: dict[int, StandIn] = {}  # by their made-up addresses
        roots = Roots()
        registers: list[Number] = [None] * len(REGISTERS)
        registers[RSP] = roots.tagged(Root(_STACK, register=RSP))
        self._machine = Machine(process, roots, registers, UNKNOWN_FLAGS, frozenset())
        self._free = _STACK + _UNIT

    def made_up(self, *words: int) -> int:
        """Return the address of a new object that begins with these words."""
        address = self._free
        self._free += _UNIT + 8 * len(words)
        for number, word in enumerate(words):
            self.store(address + 8 * number, word)
        return address

    def function(self, stand_in: StandIn) -> int:
        """Return a made-up address at which a call reaches `stand_in`."""
        address = _UNIT + len(self.stand_ins)
        self.stand_ins[address] = stand_in
        return address

    def store(self, address: int, word: int) -> None:
        self._machine.memory.store(address, 8, word)

    def load(self, address: int, size: int = 8) -> int:
        return _known(self._machine.memory.load(address, size, None))

    def argument(self, number: int) -> int:
        return _known(self._machine.registers[_ARGUMENTS[number]])

    def text(self, address: int) -> str:
        letters = bytearray()
        while len(letters) < _LONGEST_TEXT and (letter := self.load(address + len(letters), 1)):
            letters.append(letter)
        return letters.decode(errors="replace")

    def run(self, function: int, *arguments: int) -> None:
        key, machine = ("openvino code",), self._machine
        if key not in self._process.cache:
            self._process.cache[key] = _Code(self._process)
        code = self._process.cache[key]
        code.papers.append(self)
        code.tops.clear()  # no loop here is long enough to be worth a forecast
        for register, value in zip(_ARGUMENTS, arguments):
            machine.registers[register] = machine.roots.tagged(Root(value)) if value >> 22 else value
        machine.push(None)  # the return address
        try:
            Walk(self._process, code, machine, _MOST_STEPS).run(function)
        except (DeadEnd, Endless, Irregular):
            raise CannotFollow("it does not return") from None
        finally:
            code.papers.pop()

    def result(self, function: int, *arguments: int) -> int:
        """Return what a function returns, if no branch on the way had to be guessed."""
        self.run(function, *arguments)
        return _known(None if self._machine.guessed else self._machine.registers[RAX])


def _known(number: Number) -> int:
    if number is None:
        raise CannotFollow("it depends on memory that cannot be read")
    return number & WORD
