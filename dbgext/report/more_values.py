"""The `dbgext run` lines that record just the values which a comparison of sketches lacked."""

from __future__ import annotations

import glob
import shlex

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.result import Comparison


def _pattern(record: Record) -> str:
    return record.scope if record.scope and record.phase != "backward" else record.op


def _flags(result: Comparison, record: Record | None) -> list[str]:
    if record is None or result.first is None:
        return ["--budget", "none"]
    if result.training and not result.first.allowed:  # an update needs all before it
        return ["--step", f"0:{record.step + 1}", "--budget", "none"]
    first, pattern = result.first, _pattern(record)
    ours, theirs = first.actual_record, first.their_culprit or first.reference_record
    is_in_one_place = (ours.op, _pattern(ours)) == (theirs.op, _pattern(theirs)) and not first.seen_in
    if not is_in_one_place or record.op == "input" or "," in pattern:  # what lies around it matters too
        return ["--step", str(record.step)]
    return ["--step", str(record.step), "--op", glob.escape(pattern), "--inputs"]


def _line(run: Run, flags: list[str], folder: str) -> str:
    """A rank's own command lacks its launcher, and a run with --at its descriptions."""
    command, filters = run.info.get("command"), run.info.get("filters")
    is_one_process = str(run.path) == folder and "rank" not in run.info
    is_known = (
        is_one_process and isinstance(command, list) and not (isinstance(filters, dict) and "at" in filters)
    )
    words = ["dbgext", "run", "-o", f"{folder}-values", "--overwrite", *flags]
    return shlex.join([*words, "--", *map(str, command or ())]) if is_known else f"{shlex.join(words)} ..."


def lines_for_values(result: Comparison) -> list[str]:
    """Return a line for the actual run and one for the reference, or none if values would add nothing."""
    first = result.first
    is_estimated = first is not None and first.basis in ("sketch", "statistics")
    if not (result.sides and (is_estimated or (result.needs_values and first is None))):
        return []
    rank = first.rank if first and first.rank in result.sides else next(iter(result.sides))
    records = (first.actual_record, first.their_culprit or first.reference_record) if first else (None, None)
    runs = [side.run for side in result.sides[rank]]
    if not all(run.info.get("recorder") for run in runs):  # another tool wrote one
        return []
    folders = result.actual_path, result.reference_path
    return [_line(run, _flags(result, record), folder) for run, record, folder in zip(runs, records, folders)]
