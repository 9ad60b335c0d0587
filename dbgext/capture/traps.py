"""What is known about a floating-point trap, which the NaN scan takes as evidence."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbgext.support.demangle import short_name
from dbgext.support.places import Instruction, Place

_MEANINGS = {
    "invalid": "invalid operation",
    "divzero": "division by zero",
    "denormal": "denormal operand",
    "inexact": "inexact result",
}
_LANES_SHOWN = 4


class Lane(NamedTuple):
    number: int | None  # None for a scalar instruction
    formula: str
    operands: tuple[float, ...]
    address: int | None  # of the operand that came from memory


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
    verdict: str  # guilty, harmless, loading, outside, spare, ignored, or unjudged
    count: int = 0
    was_muted: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "count": self.count,
            "muted": self.was_muted,
            "first": str(self.first),
        }
