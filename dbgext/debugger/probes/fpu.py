"""The exception masks and flags of SSE/AVX and x87.

Calling feenableexcept from a debugger does nothing, because registers are restored after the call.
"""

from __future__ import annotations

from typing import NamedTuple, Protocol

from dbgext.support.errors import DbgextError

# The same bits serve as flags in MXCSR and the x87 status word, and as masks in the x87 control word.
KINDS = {"invalid": 1, "denormal": 2, "divzero": 4, "overflow": 8, "underflow": 16, "inexact": 32}
DEFAULT_KINDS = KINDS["invalid"] | KINDS["divzero"]
ALL = 0x3F
_SSE_MASK_SHIFT = 7
_X87_PENDING = 0x8080  # error summary and busy


class Registers(Protocol):
    @property
    def id(self) -> int: ...

    def register(self, name: str) -> int: ...

    def set_register(self, name: str, value: int) -> None: ...


class Unmasked(NamedTuple):
    """The exceptions that trap."""

    sse: int
    x87: int

    def plus(self, kinds: int) -> Unmasked:
        return Unmasked(self.sse | kinds, self.x87 | kinds)


def parse_kinds(text: str) -> int:
    kinds = 0
    for name in text.lower().split(","):
        if name.strip() not in KINDS:
            raise DbgextError(f"unknown exception '{name}'", f"use a comma list of {', '.join(KINDS)}")
        kinds |= KINDS[name.strip()]
    return kinds


def kind_names(kinds: int) -> list[str]:
    return [name for name, bit in KINDS.items() if kinds & bit]


def unmasked(thread: Registers) -> Unmasked:
    return Unmasked(~thread.register("mxcsr") >> _SSE_MASK_SHIFT & ALL, ~thread.register("fctrl") & ALL)


def _update(thread: Registers, register: str, old: int, new: int) -> None:
    if new != old:
        thread.set_register(register, new)


def unmask(thread: Registers, wanted: Unmasked) -> None:
    """Set exactly these traps. Rounding, flush-to-zero and what fetestexcept sees do not change."""
    mxcsr, control, status = (thread.register(name) for name in ("mxcsr", "fctrl", "fstat"))
    # An old x87 flag would trap as soon as it is unmasked. In MXCSR it is harmless, and libc reads both.
    moved = status & wanted.x87 & control & ALL
    remaining = status & ~moved
    _update(thread, "fstat", status, remaining if remaining & wanted.x87 else remaining & ~_X87_PENDING)
    _update(thread, "fctrl", control, control & ~ALL | ~wanted.x87 & ALL)
    masks = (~wanted.sse & ALL) << _SSE_MASK_SHIFT
    _update(thread, "mxcsr", mxcsr, mxcsr & ~(ALL << _SSE_MASK_SHIFT) | masks | moved)


def sse_flags(thread: Registers) -> int:
    return thread.register("mxcsr") & ALL


def set_sse_flags(thread: Registers, flags: int) -> None:
    mxcsr = thread.register("mxcsr")
    _update(thread, "mxcsr", mxcsr, mxcsr & ~ALL | flags)


def x87_flags(thread: Registers) -> int:
    return thread.register("fstat") & ALL


def x87_instruction(thread: Registers) -> int:
    """x87 traps arrive at a later instruction, even in another function. This is the guilty one."""
    return thread.register("fiseg") << 32 | thread.register("fioff")


def x87_operand(thread: Registers) -> int:
    return thread.register("foseg") << 32 | thread.register("fooff")
