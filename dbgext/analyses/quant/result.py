"""What `dbgext quant` found."""

from __future__ import annotations

from dataclasses import dataclass, field

from dbgext.analyses.quant.scheme import Scheme
from dbgext.analyses.quant.survey import Finding, Survey
from dbgext.runs.record import Record

GIVEN, FITTED, KEPT, GRID = "given", "fitted", "kept", "grid"


@dataclass(eq=False)
class Entry:
    """A float tensor, or a layer of the quantised run with its float tensor."""

    record: Record
    survey: Survey
    findings: list[Finding]
    scale_from: str | None = None
    rank: int | None = None
    has_namesake: bool = False
    # The rest is for layers. Errors are relative L2, and None where they cannot be told.
    float_record: Record | None = None
    error: float | None = None
    own_error: float | None = None
    is_tainted: bool = False  # it comes after a fault
    is_rough: bool = False  # its scale was fitted to codes that a fault had distorted

    @property
    def scheme(self) -> Scheme | None:
        return self.survey.in_use.scheme if self.survey.in_use else None


@dataclass
class Analysis:
    float_path: str
    quantised_path: str | None
    entries: list[Entry] = field(default_factory=list)  # layers are ranked; float tensors are in run order
    unmatched: list[Record] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def flagged(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.findings]

    @property
    def verdict(self) -> str:
        return "findings" if self.flagged else "fits"
