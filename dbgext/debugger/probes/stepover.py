"""Running a trapped instruction again with its trap masked, so that it gives the IEEE result."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.debugger.probes import fpu
from dbgext.native.x86 import memory_operand
from dbgext.support.places import Instruction

# These write only to the x87 stack, which nothing can have read before the trap arrived.
_X87_ARITHMETIC = re.compile(r"fi?(add|sub|mul|div)|fsqrt|fyl2x|fld|fscale|frndint|fxtract|f2xm1")
_X87_TEST = re.compile(r"f[iu]?com|ftst")
X87_ALWAYS_REPEATABLE = fpu.KINDS["divzero"]  # nothing but arithmetic raises it
_X87_WRITES_NOTHING = fpu.KINDS["invalid"] | fpu.KINDS["denormal"] | fpu.KINDS["divzero"]


class _Step(NamedTuple):
    end: int
    registers: dict[str, int]  # to put back afterwards
    done: Callable[[Thread], None]


def can_repeat_x87(instruction: Instruction, raised: int, is_next: bool) -> bool:
    """`is_next`: the trap arrived at the very next instruction, so nothing has used a comparison yet."""
    is_unused = _X87_ARITHMETIC.match(instruction.text) or (is_next and _X87_TEST.match(instruction.text))
    return not raised & ~_X87_WRITES_NOTHING and bool(is_unused)


def _rewind(thread: Thread, pc: int, instruction: Instruction) -> dict[str, int]:
    """Go back to an x87 instruction, whose operand's base register may have moved on since."""
    registers = {"pc": thread.register("pc")}
    operand = memory_operand(instruction.text)
    if operand and operand.base not in (None, "rip", operand.index_register):
        drift = fpu.x87_operand(thread) - operand.address(thread, pc + instruction.length)
        registers[str(operand.base)] = base = thread.register(str(operand.base))
        thread.set_register(str(operand.base), base + drift)
    thread.set_register("pc", pc)
    return registers


class StepOvers:
    """Only the trapping thread's own masks change, so the other threads need not be held."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self._lifecycle = lifecycle
        self._steps: dict[int, _Step] = {}
        self._ends: dict[int, Breakpoint] = {}

    def __contains__(self, thread_id: int) -> bool:
        return thread_id in self._steps

    def begin(
        self, thread: Thread, pc: int, instruction: Instruction, done: Callable[[Thread], None]
    ) -> None:
        """The caller has masked the trap. `done` runs once the instruction has."""
        end = pc + instruction.length
        registers = {} if pc == thread.register("pc") else _rewind(thread, pc, instruction)
        self._steps[thread.id] = _Step(end, registers, done)
        if end not in self._ends:
            self._ends[end] = self._lifecycle.break_at(end, lambda thread: self._reached(thread, end))

    def _reached(self, thread: Thread, end: int) -> bool:
        step = self._steps.get(thread.id)
        if step is not None and step.end == end:
            del self._steps[thread.id]
            if all(other.end != end for other in self._steps.values()):
                self._lifecycle.remove(self._ends.pop(end))
            for name, value in step.registers.items():
                thread.set_register(name, value)
            step.done(thread)
        return False
