"""What `check` finds."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dbgext.check.replay.case import Reason
from dbgext.check.training.finding import Finding
from dbgext.runs.record import Record

SOUND, FAULTY, INCONCLUSIVE = "sound", "faulty", "inconclusive"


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


class Onset(NamedTuple):
    """The first record that holds a NaN or an Inf: an operator's output, or an input that none made."""

    kind: str  # nan or inf
    record: Record


@dataclass(frozen=True)
class Nonfinite:
    """A result that holds a NaN or an Inf."""

    result: Record
    rank: int | None
    onset: Onset
    inf_before: Onset | None  # of an Inf that the operator read when it made the NaN


@dataclass(frozen=True)
class Skip:
    """Operators that were not checked, for one reason."""

    reason: Reason
    why: str
    ops: dict[str, int]  # how many calls of each
    is_needed: bool  # "sound" needs them checked: they lead to a result, and do more than draw numbers
    first: Record  # the first one's output

    @property
    def count(self) -> int:
        return sum(self.ops.values())


@dataclass
class Check:
    path: Path
    part_kinds: dict[int, str] = field(default_factory=dict)  # whether each of a run's ranks is a process
    checked: int = 0
    faults: list[Fault] = field(default_factory=list)  # on the way to a result
    remarks: list[Fault] = field(default_factory=list)  # in operators that reach no result
    nonfinite: list[Nonfinite] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # on training and on unwritten memory
    updates: int = 0  # that the findings cover
    skips: list[Skip] = field(default_factory=list)
    losses: list[Loss] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)  # why the run may lack operators

    @property
    def unchecked(self) -> int:
        """How many of the skipped operators keep the run from being sound."""
        return sum(each.count for each in self.skips if each.is_needed)

    @property
    def verdict(self) -> str:
        if self.faults or any(each.is_certain for each in self.findings):
            return FAULTY
        return INCONCLUSIVE if self.gaps or self.nonfinite or self.findings or self.unchecked else SOUND

    @property
    def skipped(self) -> int:
        return sum(each.count for each in self.skips)

    @property
    def share(self) -> float:
        """Of the run's computing operators, which are all but views, allocations and a model's setup."""
        return self.checked / max(self.checked + self.skipped, 1)
