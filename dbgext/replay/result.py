"""What `check` finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from dbgext.replay.case import Reason
from dbgext.runs.record import Record


@dataclass(frozen=True)
class Fault:
    """`index`, `actual`, `exact`, `error` and `bound` are of the element that exceeds its bound by most."""

    record: Record
    rank: int | None
    index: tuple[int, ...]
    actual: complex
    exact: complex
    error: float
    bound: float
    wrong: int  # elements
    judged: int
    relative_l2: float
    cause: str
    evidence: tuple[str, ...]


@dataclass(frozen=True)
class Loss:
    """A correct subtraction, in which the leading digits of rounded operands cancel."""

    record: Record
    digits: float  # in the median element
    available: float  # how many its type has
    calls: int = 1  # from this line


@dataclass(frozen=True)
class Skip:
    reason: Reason
    why: str
    ops: dict[str, int]  # how many calls of each

    @property
    def count(self) -> int:
        return sum(self.ops.values())


@dataclass
class Check:
    path: Path
    part_kinds: dict[int, str] = field(default_factory=dict)  # whether each of a run's ranks is a process
    checked: int = 0
    faults: list[Fault] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    sampled: list[tuple[Record, float]] = field(default_factory=list)  # and the share that was checked
    gaps: list[str] = field(default_factory=list)  # why the run may lack operators

    @property
    def verdict(self) -> str:
        return "faulty" if self.faults else "sound"

    @property
    def skipped(self) -> int:
        return sum(each.count for each in self.skips)

    @property
    def share(self) -> float:
        """Of the run's computing operators, which are all but views, allocations and a model's setup."""
        return self.checked / max(self.checked + self.skipped, 1)
