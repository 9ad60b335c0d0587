"""What a search or a sweep found, as text and JSON."""

from __future__ import annotations

import json
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from dbgext.analyses.bisect.culprits import FOUND, NONE, Finding
from dbgext.report.diff import error_text, place_text
from dbgext.report.pair import rows_text
from dbgext.support.errors import printable
from dbgext.verdict.result import Pair


@dataclass
class Outcome:
    """One trial, as the journal and the JSON hold it."""

    verdict: str
    reason: str
    log: str
    run: str | None = None  # its recording, if there is one and it was kept
    first: dict[str, Any] | None = None  # the first pair that is wrong or, failing that, changed at all
    enabled: list[str] = field(default_factory=list)


def change_text(pair: Pair) -> str:
    cause = f"{pair.cause}, " if pair.cause else ""
    return f"{place_text(pair)} ({cause}relative L2 {error_text(pair.error)})"


def _headline(finding: Finding, none: str, together: str = "") -> str:
    if finding.verdict == FOUND:
        return f"found: {', '.join(finding.culprits)}{together}"
    return f"{finding.verdict}: {none if finding.verdict == NONE else finding.problem}"


def deciding_outcomes(finding: Finding, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """The latest trial with each verdict, among those that the finding rests on."""
    alike = (outcome for outcome in outcomes if tuple(outcome.enabled) == finding.shown_by)
    return list({outcome.verdict: outcome for outcome in alike}.values())


def search_text(finding: Finding, outcomes: Sequence[Outcome], folder: str, reference: str | None) -> str:
    together = ", which are only bad together" if len(finding.culprits) > 1 else ""
    headline = _headline(finding, "the program is good with every candidate enabled", together)
    deciding = deciding_outcomes(finding, outcomes)
    rows = [(outcome.verdict, f"{outcome.reason}; see {outcome.log}") for outcome in deciding]
    if finding.verdict == FOUND and deciding[0].first and deciding[0].run:
        rows.append(("details", shlex.join(["dbgext", "diff", deciding[0].run, str(reference)])))
    rows += [("note", note) for note in finding.notes]
    return "\n".join([printable(headline), *rows_text([*rows, ("trials", f"{len(outcomes)}, in {folder}")])])


def sweep_text(finding: Finding, outcomes: Sequence[Outcome], folder: str) -> str:
    lines = [_headline(finding, "no setting changes the result beyond tolerance")]
    rows = {" ".join(outcome.enabled) or "no cap": outcome for outcome in outcomes}
    width = max(map(len, rows))
    lines += [f"  {label:{width}}  {outcome.verdict:4}  {outcome.reason}" for label, outcome in rows.items()]
    lines += [f"  note: {note}" for note in finding.notes]
    return "\n".join(map(printable, [*lines, f"  the logs, and the runs that differ, are in {folder}"]))


def finding_json(finding: Finding, outcomes: Sequence[Outcome], folder: str) -> str:
    deciding = deciding_outcomes(finding, outcomes) if finding.verdict == FOUND else []
    document = {
        "verdict": finding.verdict,
        "culprits": finding.culprits,
        "first": deciding[0].first if deciding else None,
        "runs": len(outcomes),
        "notes": [*filter(None, [finding.problem]), *finding.notes],
        "folder": folder,
        "trials": [asdict(outcome) for outcome in outcomes],
    }
    return json.dumps(document, allow_nan=False)
