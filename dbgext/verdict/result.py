"""What comparing two runs gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dbgext.numerics.pair import PairResult
from dbgext.numerics.tolerance import Allowance
from dbgext.runs.dump import SourceLine
from dbgext.runs.graph import OUTPUT
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor
from dbgext.verdict.environment import Difference
from dbgext.verdict.pairing.arrangement import Arrangement
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.side import Side
from dbgext.verdict.training_summary import Training

SAME, ORIGIN, INHERITED = "same", "origin", "inherited"
HARMLESS = "harmless"  # an operator's input that differs although its output does not


class Allowed(NamedTuple):
    allowance: Allowance
    dtype: DType  # whose rounding it is judged by
    why: str  # completes "it may have this error, because ..."
    error_before: float = 0.0  # the largest relative L2 error among its inputs


class Reason(NamedTuple):
    """Why an operator is wrong. `name`, `actual` and `reference` describe an argument or a function."""

    kind: str  # docs/diff.md lists them
    text: str
    name: str | None = None
    actual: Any = None
    reference: Any = None
    between: tuple[str | None, str | None] | None = None  # the lines around code that was not traced


class Outputs(NamedTuple):
    """Whether the results agree, and the largest relative L2 error among them, if they were compared."""

    agree: bool | None = None
    error: float | None = None
    name: str | None = None  # of the tensor with that error


@dataclass(eq=False)
class Pair:
    """Two tensors that correspond. `actual` and `reference` are their names."""

    actual_record: Record
    reference_record: Record
    result: PairResult = field(repr=False)
    open: Callable[[], tuple[Tensor, Tensor]] = field(repr=False)  # the values, brought to one shape
    basis: str = "values"  # or "sketch", "statistics", "digits", "hash", "kernel", or "absent" from a run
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
    edges_agreed: bool = False  # all that the operator read was compared, whole, and agrees
    share: float | None = None  # of an origin: an estimate of its part in the results' squared error
    repeats: list[Pair] = field(default_factory=list, repr=False)  # the same fault in other layers and steps
    seen_in: Record | None = None  # the later tensor that was measured, if this one has no counterpart
    their_culprit: Record | None = None  # the reference's operator that the actual run lacks
    allowed: Allowed | None = field(default=None, repr=False)
    arrangement: Arrangement | None = field(default=None, repr=False)

    def __repr__(self) -> str:
        return f"Pair({self.actual!r}, {self.reference!r}, {self.status}, cause={self.cause})"

    @property
    def measured_record(self) -> Record:
        return self.seen_in or self.actual_record

    @property
    def is_whole(self) -> bool:
        """Whether every element has a part in the metrics."""
        return self.basis in ("values", "sketch")

    @property
    def has_values(self) -> bool:
        return self.measured_record.has_values and self.reference_record.has_values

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


class Unlisted(NamedTuple):
    """What agreed in the later steps of two long runs, and was not kept."""

    pairs: int = 0
    results: int = 0
    error: float = 0.0  # the largest of any pair


@dataclass(eq=False)
class Comparison:
    """True when the two are the same, so a test can assert it."""

    actual_path: str
    reference_path: str
    pairs: list[Pair]
    unmatched: list[Unmatched] = field(default_factory=list)
    first: Pair | None = None  # the first that is wrong
    incomplete: list[str] = field(default_factory=list)  # each reason why agreeing pairs are not enough
    results: list[Outcome] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on what differs, but does not decide the verdict
    notes: list[str] = field(default_factory=list)  # on how the runs were compared
    environment: list[Difference] = field(default_factory=list)
    is_lone_pair: bool = False  # two files of one tensor each
    is_by_layer: bool = False  # a quantised run, whose readers expect each layer's cosine
    is_by_weight: bool = False  # two checkpoints
    is_across_runtimes: bool = False
    unlisted: Unlisted = field(default_factory=Unlisted)
    needs_values: bool = False  # sketches could not judge a result
    training: Training | None = None  # if the runs were compared by their updates
    sides: dict[int | None, tuple[Side, Side]] = field(default_factory=dict, repr=False)  # by rank

    @property
    def same(self) -> bool:
        return self.first is None and not self.incomplete

    def give_up(self, reason: str) -> None:
        """Withdraw whatever was found, since only values could tell."""
        self.first, self.results, self.needs_values = None, [], True
        self.incomplete, self.remarks = [reason], []

    @property
    def conclusive(self) -> bool:
        """False when nothing that was compared is wrong, but too little was seen."""
        return self.first is not None or not self.incomplete

    @property
    def verdict(self) -> str:
        return "same" if self.same else "different"

    @property
    def worst_result(self) -> Outcome | None:
        """The result that is furthest off. A model's output tells more than the other kinds."""
        ranks = {each: (not each.agree, each.kind == OUTPUT, each.error or 0) for each in self.results}
        return max(ranks, key=ranks.__getitem__, default=None)

    @property
    def outputs(self) -> Outputs:
        worst = self.worst_result
        return Outputs(worst.agree, worst.error, worst.tensor) if worst else Outputs()

    @property
    def origins(self) -> list[Pair]:
        """The pairs whose error was made there, each fault once: `first`, and then by their shares."""
        if not (first := self.first):
            return []
        repeats = {each for pair in self.pairs for each in pair.repeats}
        origins = (each for each in self.pairs if each.status == ORIGIN and each not in repeats)
        others = (each for each in origins if each.actual_record is not first.actual_record)
        return [first, *sorted(others, key=lambda each: -(each.share or 0))]

    @property
    def largest_jump(self) -> Pair | None:
        jumps = {each: min(each.error, 1e300) - min(each.error_before, 1e300) for each in self.origins}
        return max(jumps, key=jumps.__getitem__, default=None)

    def __bool__(self) -> bool:
        return self.same

    def __repr__(self) -> str:
        if self.first:
            reason = [self.first.reason.text] if self.first.reason else []
            evidence = "; ".join([*reason, *self.first.evidence])
            return f"<different: first at {self.first.actual!r}, {self.first.cause}: {evidence}>"
        agreement = f"{len(self.pairs) + self.unlisted.pairs} pairs agree"
        return f"<{self.verdict}: {'; '.join(self.incomplete) or agreement}>"
