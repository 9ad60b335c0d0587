"""Walk: follows one way through a call, instruction by instruction, without running the program."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.decoding import Address, Decoded, decoded
from dbgext.debugger.footprints.instructions import Action, action_for
from dbgext.debugger.footprints.libraries import DeadEnd, Libraries, library_function, refusal
from dbgext.debugger.footprints.loops import Loops
from dbgext.debugger.footprints.machine import Machine
from dbgext.debugger.footprints.numbers import WORD, CannotFollow, Number
from dbgext.support.errors import DbgextError

_SYSTEM = re.compile(r"(libc|libm|libgomp|libomp|libiomp5|libpthread|ld-linux\S*)[.-]")
_DIRECTS = re.compile(r"j\w+|call|ret|ud2|hlt|int3")
_DEEPEST = 100
_BETWEEN_INTERRUPTS = 0xFFFF

_Callee = Callable[[Libraries], Number]


class Code:
    """What is learnt of a process's code, and holds for every call."""

    def __init__(self, process: Debuggee) -> None:
        self._process = process
        self.instructions: dict[int, tuple[Decoded, Action | None]] = {}
        self.tops: set[int] = set()  # of loops
        self.failures: Counter[int] = Counter()  # of forecasts, by top
        self._callees: dict[tuple[int, bool], _Callee | int | None] = {}

    def read(self, pc: int) -> tuple[Decoded, Action | None]:
        found = decoded(self._process, pc)
        directs = _DIRECTS.fullmatch(found.mnemonic)
        self.instructions[pc] = found, None if directs else action_for(found)
        return self.instructions[pc]

    def _defined(self, name: str) -> int:
        """A library's function, which the loader may not have looked up yet."""
        for module in self._process.modules:
            with contextlib.suppress(DbgextError):
                if not _SYSTEM.match(module.name) and (address := module.find(name)):
                    return address
        raise refusal(name)

    def _imported_as(self, address: int) -> str | None:
        """The loader picks a variant of a function for the processor, and that has no symbol."""
        pointer = self._process.memory.pointer
        for module in self._process.modules:
            with contextlib.suppress(DbgextError):
                for slot, name in module.file.imports.items():
                    if pointer(slot + module.bias) == address:
                        return name
        return None

    def callee(self, address: int, is_slot: bool) -> _Callee | int | None:
        """Return what stands for a function's code, or where an imported one is, or else None."""
        if (address, is_slot) not in self._callees:
            module, found = self._process.module_at(address), None
            if module and is_slot and (name := module.file.imports.get(address - module.bias)):
                found = library_function(name) or self._defined(name)
            elif module and not is_slot and (symbol := module.symbol_at(address)):
                found = library_function(symbol.name) if symbol.address == address else None
            if found is None and module and not is_slot and _SYSTEM.match(module.name):
                name = self._imported_as(address)
                if not (found := library_function(name) if name else None):
                    raise refusal(name) if name else CannotFollow(f"it calls into {module.name}")
            self._callees[address, is_slot] = found
        return self._callees[address, is_slot]


class Extent(NamedTuple):
    """An inlined call's part of the function around it."""

    own: Collection[int]
    exits: Collection[int]


class Walk:
    def __init__(self, process: Debuggee, code: Code, machine: Machine, most_steps: int) -> None:
        self._process, self._code = process, code
        self.machine = machine
        self.steps_left = most_steps
        self.loops = Loops(machine, code.failures)
        self.libraries = Libraries(machine, self._call)
        self._depth = 0

    def _call(self, target: Number) -> None:
        if target is None or self._depth > _DEEPEST:
            raise CannotFollow("it calls functions that depend on its values")
        self.machine.push(None)
        self._depth += 1
        self.run(target & WORD)
        self._depth -= 1

    def _destination(self, instruction: Decoded) -> _Callee | int:
        (operand,) = instruction.operands
        is_slot = isinstance(operand, Address) and operand.base is None and operand.scaled is None
        if (
            isinstance(operand, Address)
            and is_slot
            and (found := self._code.callee(operand.displacement, True))
        ):
            return found
        if (target := self.machine.get(operand)) is None:
            raise CannotFollow("it jumps to places that depend on its values")
        return self._code.callee(target & WORD, False) or target & WORD

    def run(self, pc: int, inlined: Extent | None = None) -> None:
        """Go from an address to the function's return, or to the end of an inlined call."""
        machine, code, tops = self.machine, self._code, self._code.tops
        while not (inlined and pc in inlined.exits and machine.events):
            if pc in tops:
                self.loops.reached(pc, self._depth)
            instruction, action = code.instructions.get(pc) or code.read(pc)
            machine.now, pc = instruction, instruction.following
            self.steps_left -= 1
            if not self.steps_left & _BETWEEN_INTERRUPTS:
                self._process.host.check_interrupt()
                if self.steps_left <= 0:
                    raise CannotFollow("it has long loops whose turns are not alike")
            if action:
                action(machine, *instruction.operands)
            elif (mnemonic := instruction.mnemonic) == "ret":
                machine.pop()
                return
            elif mnemonic[0] != "j" and mnemonic != "call":
                raise DeadEnd
            elif mnemonic in ("jmp", "call") or machine.holds(mnemonic[1:]):
                target = self._destination(instruction)
                if not isinstance(target, int):
                    if mnemonic == "call":
                        machine.push(None)
                    self.libraries.run(target)
                    machine.pop()
                    if mnemonic != "call":
                        return
                elif mnemonic == "call":
                    self._call(target)
                else:
                    if target <= instruction.pc:
                        tops.add(target)
                    pc = target
