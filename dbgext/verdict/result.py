"""What comparing two runs gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbgext.numerics.pair import PairResult
from dbgext.runs.dump import SourceLine
from dbgext.runs.record import Record
from dbgext.tensor.source import Tensor
from dbgext.verdict.budget.judged import Allowed
from dbgext.verdict.environment import Difference
from dbgext.verdict.pairing.arrangement import Arrangement
from dbgext.verdict.side import Side

SAME, ORIGIN, INHERITED = "same", "origin", "inherited"
HARMLESS = "harmless"  # an operator's input that differs although its output does not


class Reason(NamedTuple):
    """Why an operator is wrong. `name`, `actual` and `reference` describe an argument."""

    kind: str  # argument, weights, input, strides, kernel, missing or extra
    text: str
    name: str | None = None
    actual: Any = None
    reference: Any = None


class Outputs(NamedTuple):
    """Whether the model's own outputs agree, and their largest relative L2 error, if they were compared."""

    agree: bool | None = None
    error: float | None = None
    name: str | None = None  # of the one with that error
    is_marked: bool = True  # or else the run does not say which they are, and this is its last tensor

    @staticmethod
    def of(pairs: list[Pair], is_marked: bool) -> Outputs:
        worst = max(pairs, key=lambda pair: (not pair.same, pair.error), default=None)
        return Outputs(worst.same, worst.error, worst.measured_record.name, is_marked) if worst else Outputs()


@dataclass(eq=False)
class Pair:
    """Two tensors that correspond. `actual` and `reference` are their names."""

    actual_record: Record
    reference_record: Record
    result: PairResult = field(repr=False)
    open: Callable[[], tuple[Tensor, Tensor]] = field(repr=False)  # the values, brought to one shape
    basis: str = "values"  # or "statistics", "hash" or "kernel"; "absent" if only one run has it
    status: str = SAME
    rank: int | None = None
    error_before: float = 0.0  # the relative L2 error that had reached this operator
    inputs: list[Pair] = field(default_factory=list, repr=False)
    has_all_inputs: bool = False
    excuse: str | None = None  # why it passed although it is out of tolerance
    remarks: list[str] = field(default_factory=list)
    stack: list[SourceLine] = field(default_factory=list, repr=False)  # where the run has more than a line
    token: int | None = None  # the first position of the sequence that is wrong
    number: int | None = None  # of its operator among those that were recorded, where that is not its `call`
    reason: Reason | None = None
    arguments: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # of a diagnosed pair's operators
    edges_agreed: bool = False  # the graph shows that all that the operator read was right
    seen_in: Record | None = None  # the later tensor that was measured, if this one has no counterpart
    allowed: Allowed | None = field(default=None, repr=False)
    arrangement: Arrangement | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"Pair({self.actual!r}, {self.reference!r}, {self.status}, cause={self.cause})"

    @property
    def measured_record(self) -> Record:
        return self.seen_in or self.actual_record

    @property
    def actual(self) -> str:
        return self.actual_record.name

    @property
    def reference(self) -> str:
        return self.reference_record.name

    @property
    def op(self) -> str:
        return self.actual_record.op

    @property
    def source(self) -> str | None:
        return self.actual_record.source

    @property
    def same(self) -> bool:
        return self.result.same

    @property
    def inputs_agreed(self) -> bool:
        """Whether every input of the operator is known to be the same on both sides."""
        return self.edges_agreed or (self.has_all_inputs and all(given.same for given in self.inputs))

    @property
    def cause(self) -> str | None:
        return self.result.diagnosis.cause if self.result.diagnosis else None

    @property
    def evidence(self) -> tuple[str, ...]:
        return self.result.diagnosis.evidence if self.result.diagnosis else ()

    @property
    def error(self) -> float:
        """The relative L2 error; infinite where shapes, NaNs or hashes differ."""
        metrics = self.result.metrics
        if metrics is None or metrics.nonfinite_mismatches or (metrics.identical and not self.same):
            return math.inf
        return metrics.relative_l2


@dataclass
class Unmatched:
    side: str  # "actual" or "reference"
    record: Record
    reason: str = "no counterpart"
    rank: int | None = None

    @property
    def name(self) -> str:
        return self.record.name


@dataclass(eq=False)
class Comparison:
    """True when the two are the same, so a test can assert it."""

    actual_path: str
    reference_path: str
    pairs: list[Pair]
    unmatched: list[Unmatched] = field(default_factory=list)
    first: Pair | None = None  # the first that is wrong
    incomplete: list[str] = field(default_factory=list)  # each reason why agreeing pairs are not enough
    notes: list[str] = field(default_factory=list)
    environment: list[Difference] = field(default_factory=list)
    is_lone_pair: bool = False  # two files of one tensor each
    is_by_layer: bool = False  # a quantised run, whose readers expect each layer's cosine
    outputs: Outputs = Outputs()  # noqa: RUF009 (it is immutable)
    is_across_runtimes: bool = False
    sides: dict[int | None, tuple[Side, Side]] = field(default_factory=dict, repr=False)  # by rank

    @property
    def same(self) -> bool:
        return self.first is None and not self.incomplete

    @property
    def conclusive(self) -> bool:
        """False when nothing that was compared is wrong, but too little was seen."""
        return self.first is not None or not self.incomplete

    @property
    def verdict(self) -> str:
        return "same" if self.same else "different"

    @property
    def origins(self) -> list[Pair]:
        """The pairs whose error was made there and not inherited, the first of them first."""
        others = [pair for pair in self.pairs if pair.status == ORIGIN and pair is not self.first]
        return [self.first, *others] if self.first else []

    @property
    def distinct_origins(self) -> list[Pair]:
        """Without the same operator's other results, and its errors in later steps."""
        steps: dict[tuple[str, str], int] = {}
        calls: dict[object, Pair] = {}
        for pair in self.origins:
            record = pair.actual_record
            if steps.setdefault((pair.actual, pair.op), record.step) == record.step:
                calls.setdefault(pair if record.call is None else (pair.rank, record.call), pair)
        return list(calls.values())

    @property
    def largest_jump(self) -> Pair | None:
        return max(
            self.distinct_origins,
            key=lambda pair: min(pair.error, 1e300) - min(pair.error_before, 1e300),
            default=None,
        )

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        if self.first:
            evidence = "; ".join(
                [*([self.first.reason.text] if self.first.reason else []), *self.first.evidence]
            )
            return f"<different: first at {self.first.actual!r}, {self.first.cause}: {evidence}>"
        return f"<{self.verdict}: {'; '.join(self.incomplete) or f'{len(self.pairs)} pairs agree'}>"
