"""Calling conventions, and walking a thread's stack."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from dbgext.native.cfi import Location, Rule, rule_at
from dbgext.native.process import Process
from dbgext.native.threads import ThreadState
from dbgext.support.errors import DbgextError, UnreadableMemory

_MAX_FRAMES = 400


class Convention(NamedTuple):
    arguments: tuple[str, ...]
    result: str
    dwarf_names: tuple[str, ...]
    call_pushes: int  # bytes between the stack pointer on entry and the caller's


_X86_NAMES = ("rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "sp", *(f"r{n}" for n in range(8, 16)))
_ARM_NAMES = (*(f"x{n}" for n in range(31)), "sp")
_CONVENTIONS = {
    "x86_64": Convention(("rdi", "rsi", "rdx", "rcx", "r8", "r9"), "rax", _X86_NAMES, 8),
    "aarch64": Convention(_ARM_NAMES[:8], "x0", _ARM_NAMES, 0),
}


def convention_of(process: Process) -> Convention:
    if Convention not in process.cache:
        architecture = process.architecture
        if architecture not in _CONVENTIONS:
            raise DbgextError(f"calls cannot be followed on {architecture}", "use x86-64 or aarch64")
        process.cache[Convention] = _CONVENTIONS[architecture]
    convention: Convention = process.cache[Convention]
    return convention


def argument(process: Process, thread: ThreadState, number: int) -> int:
    """An integer or pointer argument, counted from 0, at a function's first instruction."""
    convention = convention_of(process)
    if number < len(convention.arguments):
        return thread.register(convention.arguments[number])
    on_stack = number - len(convention.arguments)
    return process.memory.pointer(thread.register("sp") + convention.call_pushes + 8 * on_stack)


class Frame:
    """For every frame but the innermost, `pc` is a return address."""

    def __init__(
        self,
        process: Process,
        thread: ThreadState,
        pc: int,
        sp: int,
        callee: tuple[Frame, Rule] | None = None,
    ) -> None:
        self._process = process
        self._thread = thread
        self._callee = callee
        self.pc = pc
        self.sp = sp

    @property
    def place(self) -> int:
        """An address inside the instruction that the frame is executing."""
        return self.pc - 1 if self._callee else self.pc

    def register(self, number: int) -> int:
        """By DWARF number. Raises LookupError when the unwind tables do not tell."""
        names = convention_of(self._process).dwarf_names
        if number < len(names) and names[number] == "sp":
            return self.sp
        if self._callee is None:
            return self._thread.register(names[number])
        callee, rule = self._callee
        if number not in rule.saved:
            return callee.register(number)
        return callee._locate(rule.saved[number], self.sp)

    def _locate(self, location: Location | None, cfa: int) -> int:
        if location is None:
            raise LookupError
        value = (cfa if location.base is None else self.register(location.base)) + location.offset
        return self._process.memory.pointer(value) if location.indirect else value

    def caller(self) -> Frame | None:
        process, key = self._process, ("unwind", self.place)
        try:
            if key not in process.cache:
                module = process.module_at(self.place)
                process.cache[key] = rule_at(process.memory, module, self.place) if module else None
            rule: Rule | None = process.cache[key]
            if rule is None:
                return None
            caller = Frame(process, self._thread, 0, self._locate(rule.cfa, 0), (self, rule))
            caller.pc = caller.register(rule.return_register)
        except (LookupError, UnreadableMemory):
            return None
        return caller if caller.pc and caller.sp >= self.sp else None

    def outward(self) -> Iterator[Frame]:
        """This frame and its callers, as far as there are unwind tables."""
        frame: Frame | None = self
        for _ in range(_MAX_FRAMES):
            if frame is None:
                return
            yield frame
            frame = frame.caller()


def places_from(frame: Frame | None) -> Iterator[int]:
    """Yield an address in a frame and in each of its callers."""
    for each in frame.outward() if frame else ():
        yield each.place


def innermost_frame(process: Process, thread: ThreadState) -> Frame:
    return Frame(process, thread, thread.register("pc"), thread.register("sp"))
