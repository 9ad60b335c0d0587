"""The lines of steps.jsonl, which say what records are a program's results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dbgext.runs.checked_json import split_fields
from dbgext.runs.graph import OUTPUT, Result
from dbgext.runs.lines import encode_line
from dbgext.runs.operators import TENSORS_IN_A_LINE

_LONGEST_NAME = 300  # so that a line of escaped names stays readable


@dataclass
class _Entry:
    kind: str
    record: int
    name: str | None = None
    place: int | None = None


def _entry(result: Result) -> dict[str, Any]:
    name = result.name and result.name[-_LONGEST_NAME:]
    return {"kind": result.kind, "record": result.record, "name": name, "place": result.place}


def encode_results(results: Sequence[Result]) -> bytes:
    """Return the lines for some results of one step."""
    lines = []
    for start in range(0, len(results), TENSORS_IN_A_LINE):
        part = results[start : start + TENSORS_IN_A_LINE]
        outputs = list(dict.fromkeys(each.record for each in part if each.kind == OUTPUT))
        lines.append(
            encode_line({"step": part[0].step, "outputs": outputs, "results": list(map(_entry, part))})
        )
    return b"".join(lines)


def parse_results(line: dict[str, Any]) -> tuple[list[int], list[Result]]:
    """Return a line's `outputs` and its results. Raises ValueError if it is not well formed."""
    outputs, entries, step = line.get("outputs"), line.get("results", []), line.get("step")
    if type(outputs) is not list or any(type(seq) is not int for seq in outputs):
        raise ValueError("'outputs' is no list of records")
    if type(entries) is not list:
        raise ValueError("'results' is no list")
    results = []
    for entry in (_Entry(**split_fields(_Entry, each)[0]) for each in entries):
        if type(step) is not int or not 0 <= step < 1 << 64 or (entry.place or 0) < 0:
            raise ValueError("a result's step or place is no count")
        results.append(Result(entry.kind, entry.record, step, entry.name, entry.place))
    return outputs, results
