"""What repeating a program showed, as text and JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from dbgext.report.diff import place_text, suspect_rows
from dbgext.report.diff_data import pair_fields
from dbgext.report.pair import metric_rows, rows_text
from dbgext.report.source import stack_lines, stack_of
from dbgext.support.errors import printable
from dbgext.verdict.result import Comparison, Pair

STABLE, NOISE, FAULT = "stable", "noise", "fault"

_SUSPECTS = {
    "reordering": "no difference is larger than rounding, as when sums are taken in another order",
    "atomics": "a GPU adds these terms in an order that varies; see torch.use_deterministic_algorithms",
    "random": "this operator draws random numbers; seed them and repeat",
    "input": "no traced operator made this tensor; check the data's order, its seeds and the weights",
    "uninitialised": "with one thread, this output follows the bytes that fill fresh heap memory",
    "race": "three runs with one thread agreed, whatever filled fresh heap memory",
    "unknown": "suspect threads that OMP_NUM_THREADS does not limit, the stack, a clock or a seed",
}


@dataclass
class Repetition:
    runs: int
    folder: str
    verdict: str = STABLE
    first: Pair | None = None
    comparison: Comparison | None = None  # the one that `first` is from
    differing: int = 0  # how many of the later runs differ from the first as the verdict says
    suspect: str | None = None
    notes: list[str] = field(default_factory=list)


def _headline(result: Repetition) -> str:
    if result.verdict == STABLE:
        return f"stable: {result.runs} runs agree"
    if result.first is None:
        return "fault: the runs differ, though no compared tensor is wrong"
    extent = "by rounding alone" if result.verdict == NOISE else "beyond tolerance"
    return f"{result.verdict}: first varies {extent} at {place_text(result.first)}"


def repetition_text(result: Repetition, is_coloured: bool) -> str:
    rows = [("suspect", f"{result.suspect}: {_SUSPECTS[result.suspect]}")] if result.suspect else []
    if result.differing:
        rows.append(("runs", f"{result.differing} of the {result.runs - 1} after the first differ from it"))
    source = []
    if (pair := result.first) and (comparison := result.comparison) is not None:
        measures = metric_rows(pair.result) if pair.same else suspect_rows(pair, comparison)
        rows += [row for row in measures if row[0] not in ("paired with", "would pass with")]
        rows.append(("recordings", f"{comparison.actual_path} against {comparison.reference_path}"))
        stack = stack_of(pair.actual_record)
        source = ["", *stack_lines(stack, is_coloured)] if any(line.code for line in stack) else []
    rows += [*(("note", note) for note in result.notes), ("logs", result.folder)]
    return "\n".join([printable(_headline(result)), *rows_text(rows), *source])


def repetition_json(result: Repetition) -> str:
    first = result.first and pair_fields(result.first)
    if first and result.verdict == NOISE:
        first["cause"] = "precision"
    document = {
        "verdict": result.verdict,
        "first": first,
        "suspect": result.suspect,
        "runs": result.runs,
        "notes": result.notes,
        "folder": result.folder,
    }
    return json.dumps(document, allow_nan=False)
