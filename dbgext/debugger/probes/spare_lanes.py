"""Whether the NaN or Inf in some lanes of a vector is ever used. Compilers compute spare lanes freely."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable, Iterable

from dbgext.capture.traps import Trap
from dbgext.debugger.control.debuggee import Debuggee
from dbgext.debugger.control.lifecycle import Lifecycle
from dbgext.debugger.host.base import Breakpoint, Thread
from dbgext.native.stack import innermost_frame
from dbgext.native.x86 import memory_operand, split_operands
from dbgext.support.errors import DbgextError

_MAX_STEPS = 200
_RED_ZONE = 128
_STACK = 8 << 20
_PACKED = re.compile(r"\w+?p([sd])\b")
_WIDTHS = ((r"ss$|movd$|extractps|pextrd", 4), (r"sd$|movq$|mov[lh]p|pextrq", 8), (r"128$|32x4$|64x2$", 16))


def is_partial(trap: Trap) -> bool:
    """Whether it is arithmetic on a vector, of which only some lanes raised the exception."""
    packed = _PACKED.match(trap.instruction.text)
    if packed is None or not trap.lanes or trap.instruction.text.lstrip("v").startswith("cvt"):
        return False
    return len(trap.lanes) < _register_bytes(trap.instruction.text) // (4 if packed[1] == "s" else 8)


def _register_bytes(text: str) -> int:
    return 64 if "%zmm" in text else 32 if "%ymm" in text else 16


class LaneFollower:
    """Steps the thread on from a trap. The value counts as used if it is stored, passed on or kept."""

    def __init__(
        self, lifecycle: Lifecycle, process: Debuggee, trap: Trap, judged: Callable[[bool], None]
    ) -> None:
        self._lifecycle = lifecycle
        self._process = process
        self._thread_id = trap.thread
        self._judged = judged
        self._format = "f" if re.match(r"\w+?ps\b", trap.instruction.text) else "d"
        self._is_nan = "invalid" in trap.kinds
        self._vector = "ymm" if trap.instruction.text.startswith("v") else "xmm"
        self._stored: dict[int, int] = {}  # the widths of the stores so far, by address
        self._fresh, self._variadic = set(range(8)), 8
        self._steps = 0
        self._is_judged = False
        self._breakpoint: Breakpoint | None = None
        self._go_to(trap.pc + trap.instruction.length)

    def finish(self, is_used: bool = True) -> None:
        self._go_to(None)
        if not self._is_judged:
            self._is_judged = True
            self._judged(is_used)

    def _go_to(self, address: int | None) -> None:
        self._lifecycle.remove(*filter(None, [self._breakpoint]))
        self._breakpoint = self._lifecycle.break_at(address, self._reached) if address else None

    def _holds_it(self, raw: bytes) -> bool:
        count = len(raw) // struct.calcsize(self._format)
        values = struct.unpack_from(f"<{count}{self._format}", raw)
        return any(value != value if self._is_nan else abs(value) == float("inf") for value in values)

    def _in_memory(self, thread: Thread, beyond: int = 0) -> bool:
        """Leaves out the stack that has been given up, or all of it below `beyond`."""
        sp = thread.register("sp")
        dead = range(sp - _STACK, beyond or sp - _RED_ZONE)
        live = ((at, width) for at, width in self._stored.items() if at not in dead)
        return any(self._holds_it(self._process.memory.read(at, width)) for at, width in live)

    def _in_registers(self, thread: Thread, numbers: Iterable[int], width: int = 32) -> bool:
        return any(self._holds_it(thread.wide_register(f"{self._vector}{n}")[:width]) for n in numbers)

    def _converts_it(self, thread: Thread, mnemonic: str, operands: list[str]) -> bool:
        source = next(each for each in operands if not each.startswith("$"))
        if "mm" not in source:
            return self._in_memory(thread)
        width = 64 if re.search("p[sd]2", mnemonic) else struct.calcsize(self._format)
        return self._holds_it(thread.wide_register(source[1:])[:width])

    def _note_registers(self, mnemonic: str, operands: list[str]) -> None:
        """Which vector registers could be the arguments of the next call."""
        if mnemonic.startswith("ret"):
            self._fresh, self._variadic = {0}, 8
        elif operands and (written := re.fullmatch(r"%[xyz]mm([0-7])", operands[-1])):
            self._fresh.add(int(written[1]))
        elif len(operands) == 2 and operands[1] == "%eax":  # a variadic call's count of them
            count = re.fullmatch(r"\$(?:0x)?([0-8])", operands[0]) if mnemonic.startswith("mov") else None
            self._variadic = int(count[1]) if count else 0 if mnemonic.startswith("xor") else 8

    def _reached(self, thread: Thread) -> bool:
        if thread.id == self._thread_id and not self._is_judged:
            try:
                verdict = self._step(thread)
            except DbgextError:
                verdict = True
            if verdict is not None:
                self.finish(verdict)
        return False

    def _step(self, thread: Thread) -> bool | None:
        """Looks at the instruction that is about to run. Returns None to go on."""
        pc, lane = thread.register("pc"), struct.calcsize(self._format)
        instruction = self._process.host.instruction(pc)
        text = re.sub(r"^(bnd|notrack|repz?) |\s*<.*>|\{[^}]*\}", "", instruction.text)
        (mnemonic, operands), end = split_operands(text), pc + instruction.length
        caller = innermost_frame(self._process, thread).caller()
        self._steps += 1
        if caller is None or self._in_memory(thread, beyond=caller.sp):
            return True
        if self._steps > _MAX_STEPS or (mnemonic.startswith("j") and operands[0].startswith("*")):
            return self._in_memory(thread) or self._in_registers(thread, range(16))
        if mnemonic.startswith("call"):
            takes_vectors = re.search(r"_ZGV|Sleef|svml|Dv\d", instruction.text)
            passed = self._fresh.intersection(range(self._variadic))
            return self._in_memory(thread) or self._in_registers(
                thread, passed, 32 if takes_vectors else lane
            )
        if re.match(r"v?cvtt?[ps][sd]2", mnemonic) and self._converts_it(thread, mnemonic, operands):
            return True  # in another type it could not be recognised
        self._note_registers(mnemonic, operands)
        if mnemonic.startswith("ret"):
            self._stored = {at: n for at, n in self._stored.items() if not 0 < caller.sp - at < _STACK}
            end = caller.pc
        elif mnemonic.startswith("j"):
            is_taken = _is_taken(mnemonic, thread.register("eflags"))
            if is_taken is None:
                return True
            end = int(operands[0].split()[0], 16) if is_taken else end
        elif len(operands) > 1 and (place := memory_operand(operands[-1])) and "%fs" not in text:
            widths = (width for pattern, width in _WIDTHS if re.search(pattern, mnemonic))
            plain = _register_bytes(text) if "mm" in text else 8 if operands[0].startswith("%r") else 4
            if "mov" in mnemonic or "extr" in mnemonic:
                self._stored[place.address(thread, end)] = next(widths, plain)
        self._go_to(end)
        return None


def _is_taken(jump: str, flags: int) -> bool | None:
    carry, parity, zero, sign, overflow = (bool(flags >> bit & 1) for bit in (0, 2, 6, 7, 11))
    less = sign != overflow
    conditions = {
        "mp": True, "mpq": True, "e": zero, "b": carry, "be": carry or zero, "a": not (carry or zero),
        "ae": not carry, "l": less, "le": less or zero, "g": not (less or zero), "ge": not less,
        "s": sign, "p": parity, "o": overflow,
    }  # fmt: skip
    holds = conditions.get(jump[1:].removeprefix("n"))
    return None if holds is None else holds != jump.startswith("jn")
