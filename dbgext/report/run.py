"""A run as a listing, and as JSON."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from dbgext.errors import printable
from dbgext.report.tensor import number_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.view import shape_text

_HEADINGS = ("seq", "step", "name", "dtype", "shape", "min", "max", "mean", "nan", "inf", "source")
_MAX_WIDTH = 48


def first_nan(run: Run) -> Record | None:
    return next((record for record in run.records if record.nan), None)


def _cells(record: Record) -> list[str]:
    name = record.name if record.op in record.name else f"{record.name} ({record.op})"
    shape = "-" if record.shape is None else shape_text(record.shape).replace(" ", "")
    numbers = map(number_text, (record.min, record.max, record.mean, record.nan, record.inf))
    source = os.path.basename(record.source) if record.source else str(record.extra.get("caller", "-"))
    remark = (
        "  uninitialised" if record.uninitialized else f"  not read: {record.error}" if record.error else ""
    )
    cells = (str(record.seq), str(record.step), name, record.dtype or "-", shape, *numbers, source + remark)
    return [printable(cell) for cell in cells]


def _listing(run: Run) -> Iterator[str]:
    rows = [list(_HEADINGS), *map(_cells, run.records)]
    widths = [min(max(map(len, column)), _MAX_WIDTH) for column in zip(*rows)]
    for row in rows:
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip()
    if record := first_nan(run):
        index = f" at {shape_text(record.first_nan)}" if record.first_nan is not None else ""
        source = f", {record.source}" if record.source else ""
        yield printable(f"first NaN: {record.seq} {record.name}{index}, step {record.step}{source}")


def run_lines(run: Run) -> Iterator[str]:
    for rank, part in run.ranks.items():
        yield f"rank {rank}"
        yield from _listing(part)
    if not run.ranks:
        yield from _listing(run)
    notes = run.info.get("notes")
    yield from (printable(f"note: {note}") for note in (notes if isinstance(notes, list) else []))
    count = len(run) + sum(map(len, run.ranks.values()))
    yield f"{count} tensors; the run is {'complete' if run.complete else 'INCOMPLETE:'}"
    yield from (printable(f"  {gap}") for gap in run.gaps)


def run_json(run: Run) -> dict[str, Any]:
    """Under a launcher each record also has its `rank`."""
    tensors = [record.to_json() for record in run.records]
    tensors += [{**record.to_json(), "rank": rank} for rank, part in run.ranks.items() for record in part]
    with_nan = [record for record in tensors if record["nan"]]
    first = (
        min(with_nan, key=lambda record: (record["step"], record["seq"])) if with_nan and run.ranks else None
    )
    return {
        "tensors": tensors,
        "first_nan": first or next(iter(with_nan), None),
        "complete": run.complete,
        "gaps": run.gaps,
    }
