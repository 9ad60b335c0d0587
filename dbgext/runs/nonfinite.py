"""Finding: where a run's first NaN or Inf was born."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

from dbgext.runs.checked_json import split_fields
from dbgext.runs.record import Record
from dbgext.runs.run import Run

LABELS = {"nan": "NaN", "inf": "Inf"}
_ORIGINS = {
    "made": "was made by",
    "input": "came in with the model's input, at",
    "weights": "came in with weights or other data that no operator made, at",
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

    @classmethod
    def at(cls, record: Record, kind: str, origin: str) -> Finding:
        finding = cls(kind, origin, record.seq, record.name, record.op, record.step, record.source)
        if record.forward:
            at = f" at {record.forward_source}" if record.forward_source else ""
            finding.details.append(f"in the backward pass of {record.forward}{at}")
        finding.details += [f"called from {record.called_from}"] if record.called_from else []
        return finding

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def lines(self) -> list[str]:
        subject = self.name if self.op is None or self.op in (self.name or "") else f"{self.name} ({self.op})"
        place = [
            f" {subject}, step {self.step}" if subject else "",
            f", {self.source}" if self.source else "",
        ]
        erased = (
            [f"erased later by {self.erased_by}, so the result may be finite and wrong"]
            if self.erased_by
            else []
        )
        heading = f"{LABELS[self.kind]} {_ORIGINS[self.origin]}{''.join(place)}"
        return [heading, *(f"  {line}" for line in (*self.details, *erased))]


def describe_record(record: Record) -> str:
    return record.name + (f" at {record.source}" if record.source else "")


def _from_records(records: list[Record]) -> Finding | None:
    """What can be told without the scan, which also sees inputs that were not recorded."""
    position = next((number for number, record in enumerate(records) if record.nan), None)
    if position is None:
        return None
    first = records[position]
    had_inputs = any(each.call == first.call and each.role == "input" for each in records[:position])
    origin = "input" if first.op == "input" else "weights" if first.role == "input" else "made"
    finding = Finding.at(first, "nan", "unknown" if origin == "made" and not had_inputs else origin)
    rest = [each for each in records[position:] if each.step == first.step and each.nan is not None]
    last = max(number for number, each in enumerate(rest) if each.nan)
    after = [each for each in rest[last + 1 :] if each.role == "output" and each.call != rest[last].call]
    if after:
        finding.details.append(f"no later tensor of the step has one, from {describe_record(after[0])} on")
    return finding


def finding_of(run: Run) -> Finding | None:
    if run.info.get("finding", True) is None:  # a scan found nothing
        return None
    with contextlib.suppress(ValueError):
        finding = Finding(**split_fields(Finding, run.info.get("finding"))[0])
        if finding.kind in LABELS and finding.origin in _ORIGINS:
            return finding
    return _from_records(run.records)
