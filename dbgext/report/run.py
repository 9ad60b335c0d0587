"""A run as a listing, and as JSON."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from dbgext.report.tensor import number_text
from dbgext.runs.nonfinite import Finding, finding_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import printable
from dbgext.support.wording import aligned
from dbgext.tensor.view import shape_text

_HEADINGS = ("seq", "step", "name", "dtype", "shape", "min", "max", "mean", "nan", "inf", "source")
_MAX_WIDTH = 48


def _cells(record: Record) -> list[str]:
    shape = "-" if record.shape is None else shape_text(record.shape).replace(" ", "")
    numbers = map(number_text, (record.min, record.max, record.mean, record.nan, record.inf))
    source = os.path.basename(record.source) if record.source else str(record.extra.get("caller", "-"))
    remark = (
        "  uninitialised" if record.uninitialized else f"  not read: {record.error}" if record.error else ""
    )
    dtype = record.dtype or "-"
    return [str(record.seq), str(record.step), record.title, dtype, shape, *numbers, source + remark]


def _listing(run: Run) -> Iterator[str]:
    yield from aligned([_HEADINGS, *map(_cells, run.records)], _MAX_WIDTH)
    if record := next((each for each in run if each.nan), None):
        index = f" at {shape_text(record.first_nan)}" if record.first_nan is not None else ""
        source = f", {record.source}" if record.source else ""
        yield printable(f"first NaN: {record.seq} {record.name}{index}, step {record.step}{source}")
    if finding := finding_of(run):
        yield from map(printable, finding.lines())


def _earliest_finding(run: Run) -> tuple[int | None, Finding] | None:
    """A rank that made a NaN comes before those that it sent it to."""
    parts: list[tuple[int | None, Run]] = [*run.ranks.items()] or [(None, run)]
    found = [(rank, finding) for rank, part in parts if (finding := finding_of(part))]
    return min(
        found,
        key=lambda pair: (pair[1].step or 0, pair[1].origin == "weights", pair[1].seq or 0),
        default=None,
    )


def run_lines(run: Run) -> Iterator[str]:
    for rank, part in run.ranks.items():
        yield f"rank {rank}"
        yield from _listing(part)
    if not run.ranks:
        yield from _listing(run)
    if run.ranks and (earliest := _earliest_finding(run)):
        yield printable(f"across ranks, first on rank {earliest[0]}: {earliest[1].lines()[0]}")
    notes = run.info.get("notes")
    yield from (printable(f"note: {note}") for note in (notes if isinstance(notes, list) else []))
    yield f"{run.tensor_count} tensors; the run is {'complete' if run.complete else 'INCOMPLETE:'}"
    yield from (printable(f"  {gap}") for gap in run.gaps)


def run_json(run: Run) -> dict[str, Any]:
    """Under a launcher each record also has its `rank`."""
    tensors = [record.to_json() for record in run.records]
    tensors += [{**record.to_json(), "rank": rank} for rank, part in run.ranks.items() for record in part]
    earliest = _earliest_finding(run)
    with_nan = [record for record in tensors if record["nan"]]
    first = (
        min(with_nan, key=lambda record: (record["step"], record["seq"])) if with_nan and run.ranks else None
    )
    return {
        "tensors": tensors,
        "first_nan": first or next(iter(with_nan), None),
        "finding": {**earliest[1].to_json(), "rank": earliest[0]} if earliest else None,
        "complete": run.complete,
        "gaps": run.gaps,
    }
