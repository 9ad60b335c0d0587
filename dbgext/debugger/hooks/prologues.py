"""What an x86-64 function has done before the place where a debugger stops in it."""

from __future__ import annotations

import contextlib
import itertools

from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.hooks.flow import Instruction, function_around
from dbgext.debugger.host.base import Thread
from dbgext.native.homes import Place, contents_after_call
from dbgext.support.errors import DbgextError


def _prologue(process: Debuggee, pc: int) -> dict[int, Instruction]:
    """Return the instructions that lie before an address in its function, or none if they cannot be read."""
    cache, key = process.cache, ("code before", pc)
    if key not in cache:
        cache[key] = {}
        with contextlib.suppress(DbgextError):
            code = function_around(process, pc)
            cache[key] = {each: code[each] for each in itertools.takewhile(pc.__ne__, code)}
    before: dict[int, Instruction] = cache[key]
    return before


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


def _homes_of_first_argument(process: Debuggee, pc: int) -> list[Place]:
    """Return the general registers and the slots of the frame that hold it whole."""
    if not (prologue := _prologue(process, pc)):
        return [("rdi", 0)]
    try:
        held = contents_after_call(process.host.instruction, range(next(iter(prologue)), pc + 1), pc)
    except DbgextError:
        return []
    return [
        (name, offset)
        for name, offset in held
        if not name.startswith("xmm") and all(held.get((name, offset + n)) == ("rdi", n) for n in range(8))
    ]


def first_argument(process: Debuggee, thread: Thread) -> int | None:
    """Return what rdi held when the function was called, if the prologue has kept it."""
    pc, cache = thread.register("pc"), process.cache
    if ("first argument", pc) not in cache:
        cache["first argument", pc] = _homes_of_first_argument(process, pc)
    for name, offset in cache["first argument", pc]:
        word = thread.register(name.lstrip("*"))
        return process.memory.pointer(word + offset) if name.startswith("*") else word
    return None
