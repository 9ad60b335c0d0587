"""Finding: where a run's first NaN or Inf was born."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from dbgext.runs.checked_json import split_fields
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import argument_value
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.wording import first_few

LABELS = {"nan": "NaN", "inf": "Inf"}
# These compute nothing, so each value that they write was in an input or an argument.
MOVES = (Kind.VIEW, Kind.COPY, Kind.CAST, Kind.GATHER, Kind.REARRANGE, Kind.CONSTANT, Kind.DECISION)
# Each element of their output comes from the same element of each input.
BY_ELEMENT = (Kind.ELEMENTWISE, Kind.ACTIVATION, Kind.CAST, Kind.RANDOM)
_ORIGINS = {
    "made": "was made by",
    "input": "came in with the model's input, at",
    "weights": "came in with weights or other data that no operator made, at",
    "placeholder": "spread from a placeholder, at",
    "received": "came from other ranks, through",
    "loading": "was made while the model loaded",
    "trap": "was made outside any operator",
    "unknown": "first shows at",
}


@dataclass
class Finding:
    kind: str  # nan or inf
    origin: str  # a key of _ORIGINS
    seq: int | None = None
    name: str | None = None
    op: str | None = None
    step: int | None = None
    source: str | None = None
    erased_by: str | None = None
    details: list[str] = field(default_factory=list)
    hidden_by: str | None = None  # what kept it out of the forward result, if it reached a gradient anyway
    gradient: str | None = None  # the first operator of the backward pass that it spoiled, if it reached one
    reason: str | None = None  # what, of the details, best says why
    began_at: str | None = None  # the earlier operator whose Inf, or nearly infinite value, led to it
    began_with: str | None = None  # what that operator did

    @classmethod
    def at(cls, record: Record, kind: str, origin: str) -> Finding:
        finding = cls(kind, origin, record.seq, record.name, record.op, record.step, record.source)
        if record.forward:
            at = f" at {record.forward_source}" if record.forward_source else ""
            finding.details.append(f"in the backward pass of {record.forward}{at}")
        if len(layers := record.extra.get("layers", ())) > 1:
            finding.details.append(f"it fuses the layers {first_few(layers)}")
        finding.details += [f"called from {record.called_from}"] if record.called_from else []
        finding.details += [record.unseen_write] if record.unseen_write else []
        return finding

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def label(self) -> str:
        return LABELS[self.kind]

    @property
    def event(self) -> str:
        """Such as "NaN was made by", which the subject completes."""
        return f"{self.label} {_ORIGINS[self.origin]}"

    @property
    def subject(self) -> str | None:
        return self.name if self.op is None or self.op in (self.name or "") else f"{self.name} ({self.op})"

    def lines(self) -> list[str]:
        place = [
            f" {self.subject}, step {self.step}" if self.subject else "",
            f", {self.source}" if self.source else "",
        ]
        heading = self.event + "".join(place)
        return [heading, *(f"  {line}" for line in filter(None, (self.beginning, *self.details, self.fate)))]

    @property
    def beginning(self) -> str | None:
        return self.began_at and f"the trouble began at {self.began_at}, which {self.began_with}"

    @property
    def fate(self) -> str | None:
        """What became of the value, if that is known."""
        if self.gradient:
            hidden = f"hidden from the forward result by {self.hidden_by}, but " if self.hidden_by else ""
            return f"{hidden}passed on to the gradients by {self.gradient}"
        return self.erased_by and f"erased by {self.erased_by}, so the result may be finite and wrong"


def describe_record(record: Record) -> str:
    return record.name + (f" at {record.source}" if record.source else "")


def asks_for(kind: str, arguments: Mapping[str, object]) -> bool:
    """Whether an operator was given a NaN, or an Inf, as a plain number."""
    texts = ("nan",) if kind == "nan" else ("inf", "-inf")
    values = argument_value(list(arguments.values()))
    return any(each in texts for value in values for each in (value if type(value) is list else [value]))


def _first_unasked(run: Run) -> Record | None:
    """The first record with a NaN that is no placeholder."""
    nans = {each.seq: each.nan for each in run if each.nan}
    readers = {edge.record: edge for each in run.graph for edge in each.inputs}
    for record in (each for each in run if each.nan):
        maker = run.graph.maker(record)
        edges = maker.inputs if maker else [readers[record.seq]] if record.seq in readers else []
        inherited = sum(nans.get(seq, 0) for edge in edges for seq in edge.producers)
        if maker is None:
            is_asked = bool(inherited)
        elif maker.kind in MOVES:
            is_literal = maker.kind is Kind.CONSTANT and record.shape == ()
            is_asked = bool(inherited) or is_literal or asks_for("nan", maker.arguments)
        else:
            is_asked = maker.kind in BY_ELEMENT and (
                nans[record.seq] <= inherited or asks_for("nan", maker.arguments)
            )
        if not is_asked:
            return record
    return None


def _origin(run: Run, first: Record) -> str:
    if first.role == "input":
        return "input" if first.op == "input" else "weights"
    maker, nans = run.graph.maker(first), {each.seq: each.nan for each in run}
    if maker and any(nans.get(seq) for edge in maker.inputs for seq in edge.producers):
        return "unknown"  # a placeholder may have spread, or a new NaN may lie beside it
    if maker and maker.kind is Kind.COLLECTIVE:
        return "received"
    had_inputs = any(each.call == first.call and each.role == "input" for each in run)
    edges = maker.inputs if maker else []
    were_seen = edges and all(edge.producer is not None and nans.get(edge.producer) == 0 for edge in edges)
    return "made" if had_inputs or were_seen else "unknown"


def _from_records(run: Run) -> Finding | None:
    """What can be told without the scan, which also sees inputs that were not recorded."""
    first = _first_unasked(run) if any(each.nan for each in run) else None
    if first is None:
        return None
    finding = Finding.at(first, "nan", _origin(run, first))
    rest = run.records[run.records.index(first) :]
    rest = [each for each in rest if each.step == first.step and each.nan is not None]
    last = max(number for number, each in enumerate(rest) if each.nan)
    after = [each for each in rest[last + 1 :] if each.role == "output" and each.call != rest[last].call]
    if after := [each for each in after if not ((maker := run.graph.maker(each)) and maker.displays)]:
        finding.details.append(f"no later tensor of the step has one, from {describe_record(after[0])} on")
    return finding


def finding_of(run: Run) -> Finding | None:
    if run.info.get("finding", True) is None:  # a scan found nothing
        return None
    with contextlib.suppress(ValueError):
        finding = Finding(**split_fields(Finding, run.info.get("finding"))[0])
        if finding.kind in LABELS and finding.origin in _ORIGINS:
            return finding
    return _from_records(run)
