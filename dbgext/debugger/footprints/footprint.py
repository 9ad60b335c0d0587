"""Footprint: the memory that a call is about to read and write.

dbgext follows the call's integer instructions from the real registers and memory, and computes no
floating-point value. A branch that depends on one is taken both ways, in separate walks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.decoding import RAX, RBP, REGISTERS, RSP
from dbgext.debugger.footprints.libraries import DeadEnd
from dbgext.debugger.footprints.loops import Endless, Irregular
from dbgext.debugger.footprints.machine import STACK_SIZE, Access, Flags, Machine
from dbgext.debugger.footprints.numbers import WORD, CannotFollow, Number, Root, Roots, could_be_address
from dbgext.debugger.footprints.walk import Code, Extent, Walk
from dbgext.debugger.host.base import Thread
from dbgext.native.stack import Frame
from dbgext.support.errors import DbgextError

MANY_STEPS, FEW_STEPS = 64 << 16, 1 << 16
_MOST_WALKS = 8
_RED_ZONE = 128
_CARRY, _ZERO, _SIGN, _OVERFLOW = 1, 1 << 6, 1 << 7, 1 << 11


class Span(NamedTuple):
    """Bytes that an instruction touches, or that it passes through in turns of a loop that were skipped."""

    low: int
    high: int
    access: Access
    walk: int
    is_skipped: bool = False
    is_fresh: bool = False  # a load of what the call has not written itself


@dataclass
class Footprint:
    spans: dict[Root, list[Span]] = field(default_factory=lambda: defaultdict(list))  # by first use
    strides: dict[Root, set[int]] = field(default_factory=lambda: defaultdict(set))
    freed: set[int] = field(default_factory=set)
    pointers: dict[int, Root] = field(default_factory=dict)  # those that it stores, by where
    returned: dict[Root, int] = field(default_factory=dict)  # the pointer that it returns, by its root
    walks: int = 0
    compares_integers: bool = False  # see Machine

    def uses(self, low: int, high: int, is_store: bool) -> bool:
        """Return whether what one pointer reaches, or writes, lies inside a range or around it."""
        for spans in self.spans.values():
            if chosen := [each for each in spans if each.access.is_store or not is_store]:
                first, end = min(each.low for each in chosen), max(each.high for each in chosen)
                if (low <= first and end <= high) or (first <= low and high <= end):
                    return True
        return False

    def touches(self, low: int, high: int, is_store: bool) -> bool:
        return any(
            each.low < high and low < each.high and each.access.is_store == is_store
            for spans in self.spans.values()
            for each in spans
        )


def _flags(bits: int) -> Flags:
    is_less = bool(bits & _SIGN) != bool(bits & _OVERFLOW)
    return (0, 0) if bits & _ZERO else (-1 if is_less else 1, -1 if bits & _CARRY else 1)


def _registers(process: Debuggee, thread: Thread, caller: Frame | None, roots: Roots) -> list[Number]:
    plain = [thread.register(name) for name in REGISTERS]
    found: list[Number] = [
        roots.tagged(Root(value, register=number)) if could_be_address(value) or number == RSP else value
        for number, value in enumerate(plain)
    ]
    is_in_frame = caller and plain[RSP] <= plain[RBP] < caller.sp
    if caller and is_in_frame and process.memory.pointer(plain[RBP] + 8) == caller.pc:
        found[RBP] = roots.retagged(plain[RBP], found[RSP] or 0)
    return found


class _Walks:
    """The walks through one call, which between them take each guessed branch both ways."""

    def __init__(self, process: Debuggee, thread: Thread, caller: Frame | None, steps: int) -> None:
        self._process, self._steps_left = process, steps
        self._code: Code = process.cache.setdefault(("footprints",), Code(process))
        self._roots, self._pc = Roots(), thread.register("pc")
        self._registers = _registers(process, thread, caller, self._roots)
        self._flags = _flags(thread.register("eflags"))

    def _walk(self, taken: frozenset[int], inlined: Extent | None) -> tuple[Walk, bool]:
        """Return a walk that takes these guessed branches, and whether it got through."""
        code = self._code
        while True:
            machine = Machine(self._process, self._roots, self._registers, self._flags, taken)
            walk, known = Walk(self._process, code, machine, self._steps_left), len(code.tops)
            try:
                try:
                    walk.run(self._pc, inlined)
                finally:
                    walk.loops.check(is_final=True)  # a wrong forecast may be why it failed
            except Irregular as found:
                code.failures[found.args[0]] += 1
            except (DeadEnd, Endless):
                return walk, False
            else:
                # A loop's first turn is missed until its top is known, and a short one then shows no rows.
                if len(code.tops) == known or self._steps_left - walk.steps_left > FEW_STEPS:
                    return walk, True

    def finished(self, inlined: Extent | None) -> Iterator[Walk]:
        waiting, tried = [frozenset[int]()], set[tuple[int, bool]]()
        others: list[tuple[frozenset[int], int]] = []
        for _ in range(_MOST_WALKS):
            untried = (way ^ {pc} for way, pc in others if (pc, pc not in way) not in tried)
            if (taken := waiting.pop() if waiting else next(untried, None)) is None:
                return
            walk, is_through = self._walk(taken, inlined)
            met = walk.machine.guessed
            if is_through:
                yield walk
            if not tried and len(met) > 1:
                waiting.append(frozenset(met))  # one walk often does for all
            if is_through or taken != met:
                tried.update((pc, pc in taken) for pc in met)
            others += [(taken, pc) for pc in sorted(met)]


def footprint_of(
    process: Debuggee, thread: Thread, caller: Frame | None, inlined: Extent | None, steps: int
) -> Footprint:
    """Return the footprint of the call that a thread has just entered. Raises CannotFollow."""
    if process.architecture != "x86_64":
        raise CannotFollow("its code can be followed only on x86-64")
    top = thread.register("sp")
    private = range(top - STACK_SIZE, caller.sp if caller and not inlined else top - _RED_ZONE)
    found = Footprint()
    try:
        for walk in _Walks(process, thread, caller, steps).finished(inlined):
            _add(found, walk, private)
    except CannotFollow:
        raise
    except DbgextError as error:
        raise CannotFollow(f"its code cannot be read: {error.cause}") from None
    if not found.walks:
        raise CannotFollow("it does not return, or waits for another thread")
    return found


def _add(found: Footprint, walk: Walk, private: range) -> None:
    machine, number = walk.machine, found.walks
    found.walks += 1
    for access, low in dict.fromkeys(zip(machine.events, machine.numbers)):
        if isinstance(access, Access) and low not in private:
            is_fresh = not access.is_store and (access.root, low) in machine.fresh
            found.spans[access.root].append(Span(low, low + access.size, access, number, is_fresh=is_fresh))
            found.strides[access.root].update([access.size] * access.is_bulk)
    for access, low, high in dict.fromkeys(walk.loops.skipped):
        if low not in private:
            found.spans[access.root].append(Span(low, high, access, number, is_skipped=True))
    for root, strides in walk.loops.strides.items():
        found.strides[root] |= strides
    found.compares_integers |= machine.compares_integers
    found.freed |= walk.libraries.freed
    found.pointers.update({at: root for at, root in machine.memory.pointers().items() if at not in private})
    if returned := machine.roots.of(result := machine.registers[RAX] or 0):
        found.returned.setdefault(returned, result & WORD)
