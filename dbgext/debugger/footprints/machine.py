"""Machine: the registers and memory of a call that is followed on paper, and the log of what it does."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.decoding import RBP, RSP, Address, Decoded, Operand, Register, Vector
from dbgext.debugger.footprints.numbers import MASKS, WORD, CannotFollow, Number, Root, Roots, tag_of
from dbgext.debugger.footprints.scratch import Scratch

Lanes = Sequence[Number]  # a vector register, eight bytes at a time
Flags = tuple[Number, Number]  # the last comparison's difference, signed and unsigned
COMPARED: Lanes = [None]  # the result of comparing floats
UNKNOWN_FLAGS: Flags = (None, None)

STACK_SIZE = 64 << 20
# A copy up to this size may be of a struct, whose pointers and sizes are needed.
_LARGEST_STRUCT, _LARGEST_LOCAL = 512, 4096
_NEAR_THE_TOP = range(-128, 1 << 20)  # of the stack, in bytes
_SIGNED, _UNSIGNED = 0, 1
CONDITIONS: dict[str, tuple[int, Callable[[int, int], bool]]] = {
    name: (kind, test)
    for names, kind, test in (
        ("e z", _SIGNED, operator.eq),
        ("ne nz", _SIGNED, operator.ne),
        ("l s", _SIGNED, operator.lt),
        ("le", _SIGNED, operator.le),
        ("g", _SIGNED, operator.gt),
        ("ge ns", _SIGNED, operator.ge),
        ("b c", _UNSIGNED, operator.lt),
        ("be", _UNSIGNED, operator.le),
        ("a", _UNSIGNED, operator.gt),
        ("ae nc", _UNSIGNED, operator.ge),
    )
    for name in names.split()
}


class Access(NamedTuple):
    """In the log, its number is its address."""

    pc: int
    root: Root
    size: int
    is_store: bool
    floats: str | None
    is_bulk: bool  # as in memcpy


class Decision(NamedTuple):
    """In the log, its number is the difference that it tests. A guess has no test."""

    pc: int
    test: Callable[[int, int], bool] | None
    outcome: bool


class Machine:
    now: Decoded

    def __init__(
        self, process: Debuggee, roots: Roots, registers: list[Number], flags: Flags, taken: frozenset[int]
    ) -> None:
        """`taken` has the branches that go their other way if they depend on the values."""
        self._process, self._taken = process, taken
        self.roots = roots
        self.registers, self.flags = list(registers), flags
        self.vectors: dict[int, Lanes] = {}
        self.memory = Scratch(process.memory, roots)
        self.events: list[Access | Decision | int] = []  # an integer is the top of a loop
        self.numbers: list[int] = []  # one for each event
        self.fresh: set[tuple[Root, int]] = set()  # loads of what the call has not written itself
        self.guessed: set[int] = set()
        self.compares_integers = False  # in vectors, so a guess may be about a counter and not the values
        self.hidden: dict[object, set[int]] = {}  # addresses whose contents count as unknown for a while
        self._stack_tag = tag_of(registers[RSP] or 0)

    def log(self, event: Access | Decision | int, number: int) -> None:
        self.events.append(event)
        self.numbers.append(number)

    def knows(self, condition: str) -> bool:
        return condition in CONDITIONS and self.flags[CONDITIONS[condition][0]] is not None

    def holds(self, condition: str) -> bool:
        """Return whether a condition holds. One that depends on floating-point values is guessed."""
        kind, test = CONDITIONS.get(condition, (_SIGNED, None))
        difference = self.flags[kind]
        if test is None or difference is None:
            test, difference, outcome = None, 0, self.now.pc in self._taken
            self.guessed.add(self.now.pc)
        else:
            outcome = test(difference, 0)
        self.log(Decision(self.now.pc, test, outcome), difference)
        return outcome

    def is_on_stack(self, number: Number) -> bool:
        return number is not None and tag_of(number) == self._stack_tag

    def own_root(self, number: int) -> int:
        """Return the address of a global or a local variable, as a pointer of its own."""
        return self.roots.tagged(Root(number & WORD))

    def address_of(self, place: Address) -> Number:
        base = 0 if place.base is None else self.registers[place.base]
        index = 0 if place.scaled is None else self.registers[place.scaled]
        if base is None or index is None or not place.is_known:
            return None
        start = base + place.displacement
        if place.base is None and place.scaled is None:
            return self.own_root(start)
        if place.scaled is not None and self.is_on_stack(base):
            start = self.own_root(start)
        return start + (index if place.scale == 1 else (index & WORD) * place.scale)

    def root_for(self, number: int) -> Root:
        """Return the pointer that an address comes from, or else the variable or buffer around it."""
        if root := self.roots.of(number):
            return root
        address, top = number & WORD, (self.registers[RSP] or 0) & WORD
        if abs(address - top) < STACK_SIZE:  # an array whose size is set at run time
            return self.root_for(self.own_root(top))
        module = self._process.module_at(address)
        symbol = module.symbol_at(address) if module else None
        nearest = None if module else self.roots.nearest_below(address)
        return nearest or self.root_for(self.own_root(symbol.address if symbol else address))

    def touch(self, number: Number, size: int, is_store: bool, is_bulk: bool = False) -> Root | None:
        """Log an access, and return its root. There is none if the address is not known."""
        # A mask that depends on the values could choose any lane. Any other may cut a row short.
        if self.now.mask is not None and self.vectors.get(self.now.mask) is not COMPARED:
            raise CannotFollow("it reads or writes through a mask")
        if number is None:
            if is_store:
                raise CannotFollow("it writes to places that depend on its values")
            return None  # a table that it looks its values up in
        root, address = self.root_for(number), number & WORD
        if not (is_store or self.memory.is_written(address)):
            self.fresh.add((root, address))
        self.log(Access(self.now.pc, root, size, is_store, self.now.floats, is_bulk), address)
        return root

    def _reach(self, place: Address, is_store: bool) -> tuple[int | None, Root | None]:
        number = self.address_of(place)
        if place.base in (RSP, RBP) and number is not None and tag_of(number) == self._stack_tag:
            return number & WORD, None  # a slot of the frame
        root = self.touch(number, place.size, is_store)
        return (number & WORD, root) if root and number is not None else (None, None)

    def _is_hidden(self, address: int | None) -> bool:
        return bool(self.hidden) and any(address in each for each in self.hidden.values())

    def get(self, operand: Operand) -> Number:
        """Return an operand of up to eight bytes, or the first lane of a vector register."""
        if isinstance(operand, Register):
            number = self.registers[operand.number]
            if number is None or operand.size == 8:
                return number
            return number >> operand.shift & MASKS[operand.size]
        if isinstance(operand, Address):
            address, root = self._reach(operand, is_store=False)
            is_a_number = address is not None and 0 < operand.size <= 8 and not self._is_hidden(address)
            return self.memory.load(address or 0, operand.size, root) if is_a_number else None
        return self.lanes(operand)[0] if isinstance(operand, Vector) else operand

    def put(self, operand: Operand, number: Number) -> None:
        if isinstance(operand, Register):
            self._put_register(operand, number)
        elif isinstance(operand, Address) and operand.size <= 8:
            address, _ = self._reach(operand, is_store=True)
            self.memory.store(address or 0, operand.size or 8, number)
        elif operand is not None:
            self.put_lanes(operand, ())

    def _put_register(self, register: Register, number: Number) -> None:
        index, size, shift = register
        if number is not None and size < 8:
            number &= MASKS[size]
            if size < 4:  # the rest stays; if that is not known, the program will not look at it
                number = (self.registers[index] or 0) & WORD & ~(MASKS[size] << shift) | number << shift
        if index == RSP:
            if number is None:
                raise CannotFollow("it sizes its stack by its values")
            number = self.roots.retagged(number, self.registers[RSP] or 0)
        self.registers[index] = number

    def lanes(self, operand: Operand) -> Lanes:
        assert isinstance(operand, (Vector, Address))
        count = max(operand.size // 8, 1)
        if isinstance(operand, Vector):
            return [*self.vectors.get(operand.number, ()), *[None] * count][:count]
        address, root = self._reach(operand, is_store=False)
        address, size = None if self._is_hidden(address) else address, min(operand.size, 8)
        return [address and self.memory.load(address + 8 * lane, size, root) for lane in range(count)]

    def put_lanes(self, operand: Operand, lanes: Lanes) -> None:
        """Lanes that are not given become unknown."""
        if isinstance(operand, Vector):
            self.vectors[operand.number] = lanes
        elif isinstance(operand, Address):
            address, _ = self._reach(operand, is_store=True)
            for lane in range(max(operand.size // 8, 1)):
                number = lanes[lane] if lane < len(lanes) else None
                self.memory.store((address or 0) + 8 * lane, min(operand.size, 8), number)

    def push(self, number: Number) -> None:
        top = self.registers[RSP] = (self.registers[RSP] or 0) - 8
        self.memory.store(top & WORD, 8, number)

    def pop(self) -> Number:
        top = self.registers[RSP] or 0
        self.registers[RSP] = top + 8
        return self.memory.load(top & WORD, 8, None)

    def _is_local(self, address: int) -> bool:
        return address - ((self.registers[RSP] or 0) & WORD) in _NEAR_THE_TOP

    def blank(self, root: Root, low: int, high: int) -> None:
        """Note that a range has been written, without its contents."""
        self.memory.blank(root, low, high, self._is_local(low))

    def fill(self, target: Number, length: Number, source: Number, reads: bool = False) -> None:
        """Do what memset does with the value `source`, or with `reads` what memmove does."""
        if length is None:
            raise CannotFollow("it copies or clears an amount of memory that depends on its values")
        if not (length := length & WORD):
            return
        read = self.touch(source, length, is_store=False, is_bulk=True) if reads else None
        written, start = self.touch(target, length, is_store=True, is_bulk=True), (target or 0) & WORD
        assert written
        is_local = self._is_local(start)
        is_known = read if reads else is_local and source == 0
        if not is_known or length > (_LARGEST_LOCAL if is_local else _LARGEST_STRUCT):
            self.blank(written, start, start + length)
            return
        parts = [(at, min(8, length - at)) for at in range(0, length, 8)]
        numbers = [source and self.memory.load((source & WORD) + at, size, read) for at, size in parts]
        for (at, size), number in zip(parts, numbers):
            self.memory.store(start + at, size, number)
