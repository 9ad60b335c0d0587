"""What an x86-64 function has done before the place where a debugger stops in it."""

from __future__ import annotations

import contextlib
import itertools

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.footprints.decoding import RBP, RDI, REGISTERS, RSP, Address, Operand, Register, decoded
from dbgext.debugger.hooks.flow import Instruction, function_around
from dbgext.debugger.host.base import Thread
from dbgext.support.errors import DbgextError

_ONLY_READS = ("push", "cmp", "test")
_KEPT_BY_CALLS = ("rbx", "rbp", "r12", "r13", "r14", "r15")


def _prologue(process: Debuggee, pc: int) -> dict[int, Instruction]:
    """Return the instructions that lie before an address in its function, or none if they cannot be read."""
    cache, key = process.cache, ("code before", pc)
    if key not in cache:
        cache[key] = {}
        with contextlib.suppress(DbgextError):
            code = function_around(process, pc)
            cache[key] = {each: code[each] for each in itertools.takewhile(pc.__ne__, code)}
    return dict(cache[key])


def skipped_accesses(process: Debuggee, pc: int) -> list[int]:
    """Return the loads and stores that a debugger takes for a part of the prologue."""
    return [at for at, each in _prologue(process, pc).items() if each.loads or each.stores]


def earlier_stop(process: Debuggee, pc: int) -> int | None:
    """Return the first of `skipped_accesses`, unless parameters have yet to be stored in the frame."""
    if not (skipped := skipped_accesses(process, pc)):
        return None
    before = _prologue(process, pc).items()
    is_unsafe = any(each.stores_in_frame or (each.directs and at < skipped[0]) for at, each in before)
    return None if is_unsafe else skipped[0]


def _outlasts(place: Operand, mnemonic: str, target: Operand) -> bool:
    """Return whether a register or a slot of the frame keeps its value through an instruction."""
    written = target.number if isinstance(target, Register) and mnemonic not in _ONLY_READS else None
    if isinstance(place, Address):
        is_moved = place.base == written or (place.base == RSP and mnemonic in ("push", "pop"))
        return not is_moved and (place != target or mnemonic in _ONLY_READS)
    assert isinstance(place, Register)
    return place.number != written and (mnemonic != "call" or REGISTERS[place.number] in _KEPT_BY_CALLS)


def _copies_of_first_argument(process: Debuggee, pc: int) -> list[Operand]:
    places: list[Operand] = [Register(RDI, 8)]
    for instruction in (decoded(process, at) for at in _prologue(process, pc)):
        target, source, *_ = *instruction.operands, None, None
        is_copy = instruction.mnemonic == "mov" and source in places
        places = [each for each in places if _outlasts(each, instruction.mnemonic, target)]
        is_slot = isinstance(target, Address) and target.base in (RSP, RBP) and target.scaled is None
        places += [target] * (is_copy and (is_slot or isinstance(target, Register)))
    return places


def first_argument(process: Debuggee, thread: Thread) -> int | None:
    """Return what rdi held when the function was called, if the prologue has kept it."""
    pc, cache = thread.register("pc"), process.cache
    if ("first argument", pc) not in cache:
        cache["first argument", pc] = _copies_of_first_argument(process, pc)
    for place in cache["first argument", pc]:
        if isinstance(place, Register):
            return thread.register(REGISTERS[place.number])
        return process.memory.pointer(thread.register(REGISTERS[place.base]) + place.displacement)
    return None
