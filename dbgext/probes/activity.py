"""What the tracer and the traps tell each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbgext.host.base import Instruction, Place, Thread
from dbgext.native.demangle import short_name
from dbgext.native.lanes import Lane
from dbgext.runtimes.operators import Call, Operand

_MEANINGS = {
    "invalid": "invalid operation",
    "divzero": "division by zero",
    "denormal": "denormal operand",
    "inexact": "inexact result",
}
_LANES_SHOWN = 4


class Site(NamedTuple):
    place: Place
    module: str | None

    def __str__(self) -> str:
        function = short_name(self.place.function or "") or "unnamed code"
        where = f"at {self.place.source}" if self.place.source else f"in {self.module or 'generated code'}"
        return f"{function} {where}"


@dataclass
class Trap:
    kinds: list[str]
    thread: int
    pc: int
    instruction: Instruction
    is_late: bool = False  # the thread has run on past the instruction
    can_resume: bool = True
    sites: list[Site] = field(default_factory=list)  # the innermost function first
    culprit: int = 0  # the first of those outside libm and the compiler's headers
    lanes: list[Lane] = field(default_factory=list)
    element: str | None = None  # which tensor element the memory operand is
    operator: str | None = None
    user_line: str | None = None

    @property
    def exception(self) -> str:
        return " and ".join(_MEANINGS.get(kind, kind) for kind in self.kinds)

    def lane_lines(self) -> list[str]:
        lines = [
            f"{'operands' if lane.number is None else f'lane {lane.number}'}: {lane.formula}"
            for lane in self.lanes[:_LANES_SHOWN]
        ]
        more = [f"and {len(self.lanes) - _LANES_SHOWN} more lanes"] if len(self.lanes) > _LANES_SHOWN else []
        return lines + more + ([f"its memory operand is {self.element}"] if self.element else [])

    def __str__(self) -> str:
        details = "; ".join([self.instruction.text, *self.lane_lines()])
        return f"{self.exception} in {self.sites[self.culprit]} ({details})"


@dataclass
class TrapCount:
    """The traps at one instruction that have the same verdict."""

    first: Trap
    verdict: str  # guilty, harmless, loading, outside, ignored, or unjudged
    count: int = 0
    was_muted: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "count": self.count,
            "muted": self.was_muted,
            "first": str(self.first),
        }


@dataclass
class Running:
    call: Call
    inputs: list[Operand]
    traps: list[TrapCount] = field(default_factory=list)


class Activity:
    def __init__(self) -> None:
        self.is_traced = False
        self.is_trapping = False
        self.loading = 0
        self.running: list[Running] = []
        self.counts: dict[tuple[int, str], TrapCount] = {}
        self.on_entry: Callable[[Thread], None] = lambda thread: None
        self.on_exit: Callable[[Thread, Running], None] = lambda thread, running: None
        self.on_stray_trap: Callable[[TrapCount], None] = lambda count: None

    def operator_of(self, thread_id: int) -> Running | None:
        """A worker thread runs part of whichever operator began last."""
        own = (each for each in reversed(self.running) if each.call.thread == thread_id)
        return next(own, self.running[-1] if self.running else None)

    def file(self, tally: TrapCount) -> TrapCount:
        """Add to the table by site."""
        total = self.counts.setdefault((tally.first.pc, tally.verdict), TrapCount(tally.first, tally.verdict))
        total.count += tally.count
        total.was_muted |= tally.was_muted
        return total
