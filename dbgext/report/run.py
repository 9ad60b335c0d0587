"""A run as a listing, and as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from typing import Any

from dbgext.report.tensor import number_text
from dbgext.runs.graph import OUTPUT, VALUE, Result
from dbgext.runs.nonfinite import Finding, finding_of
from dbgext.runs.operators import Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import printable
from dbgext.support.wording import aligned, counted
from dbgext.tensor.view import shape_text

_HEADINGS = ("seq", "step", "name", "dtype", "shape", "min", "max", "mean", "nan", "inf", "source")
_MAX_WIDTH = 48
_MOST_LISTED = 8  # items of a list among an operator's arguments
_MOST_INPUTS = 12


def _cells(record: Record) -> list[str]:
    shape = "-" if record.shape is None else shape_text(record.shape).replace(" ", "")
    numbers = map(number_text, (record.min, record.max, record.mean, record.nan, record.inf))
    source = os.path.basename(record.source) if record.source else str(record.extra.get("caller", "-"))
    remark = (
        "  uninitialised" if record.uninitialized else f"  not read: {record.error}" if record.error else ""
    )
    dtype = record.dtype or "-"
    return [
        str(record.seq),
        str(record.step),
        record.title_with_variable,
        dtype,
        shape,
        *numbers,
        source + remark,
    ]


def _shortened(texts: list[str], most: int) -> str:
    return ", ".join(texts[:most] + [f"and {len(texts) - most} more"] * (len(texts) > most))


def argument_text(value: object) -> str:
    if isinstance(value, list):
        return f"[{_shortened(list(map(argument_text, value)), _MOST_LISTED)}]"
    return value[:_MAX_WIDTH] if isinstance(value, str) else json.dumps(value)


def _input_text(given: Input) -> str:
    seqs = [f"#{seq}" for seq in given.producers]
    made = _shortened(seqs if given.producer is not None else ["?", *seqs], _MOST_LISTED)
    made = f"parts of {made}" if given.also_from else f"part of {made}" if given.is_part else made
    if given.name or given.is_weight:
        made = (given.name or "a weight") + (f" from {made}" if seqs else "")
    if given.written_as is not None:
        made = f"{given.name or 'a tensor'} (written)" if given.is_unread else f"{made} (changed)"
    return f"{given.parameter}={made}" if given.parameter else made


def _operator_text(operator: Operator) -> str:
    """Such as `matmul: linear(input=#4, weight=head.weight)`. Arguments that are null are left out."""
    given = [each for each in operator.inputs if each.parameter not in operator.arguments]
    parts = [_shortened(list(map(_input_text, given)), _MOST_INPUTS)]
    parts += [
        f"{name}={argument_text(value)}" for name, value in operator.arguments.items() if value is not None
    ]
    text = f"{operator.kind.value}: {operator.op}({', '.join(filter(None, parts))})"
    return text + (", for display" if operator.displays else "")


def _result_text(result: Result) -> str:
    if result.kind == OUTPUT:
        which = "an output" if result.place is None else f"output {result.place}"
        return f"{which} of step {result.step}" + (f": {result.name}" if result.name else "")
    if result.kind == VALUE:
        return "a value that the program takes" + (
            f" at {os.path.basename(result.name)}" if result.name else ""
        )
    return f"the {result.kind} of {result.name or 'an unnamed tensor'}"


def _graph_lines(run: Run, record: Record, results: list[Result]) -> Iterator[str]:
    operator = run.graph.maker(record)
    if operator and record.seq == operator.outputs[0]:
        yield _operator_text(operator)
    yield from dict.fromkeys(map(_result_text, results))
    if record.seq in run.graph.step_outputs and all(each.kind != OUTPUT for each in results):
        yield f"an output of step {record.step}"


def _listing(run: Run, with_graph: bool) -> Iterator[str]:
    heading, *rows = aligned([_HEADINGS, *map(_cells, run.records)], _MAX_WIDTH)
    yield heading
    indent = " " * heading.index("name")
    results: dict[int, list[Result]] = {}
    for result in run.graph.results:
        results.setdefault(result.record, []).append(result)
    for each, row in zip(run.records, rows):
        yield row
        if with_graph:
            lines = _graph_lines(run, each, results.get(each.seq, []))
            yield from (printable(f"{indent}  {line}") for line in lines)
    if record := next((each for each in run if each.nan), None):
        index = f" at {shape_text(record.first_nan)}" if record.first_nan is not None else ""
        source = f", {record.source}" if record.source else ""
        yield printable(f"first NaN: {record.seq} {record.name}{index}, step {record.step}{source}")
    if finding := finding_of(run):
        yield from map(printable, finding.lines())


def earliest_finding(run: Run) -> tuple[int | None, Finding] | None:
    """A rank that made a NaN comes before those that it sent it to."""
    parts: list[tuple[int | None, Run]] = [*run.ranks.items()] or [(None, run)]
    found = [(rank, finding) for rank, part in parts if (finding := finding_of(part))]
    return min(
        found,
        key=lambda pair: (
            pair[1].origin == "received",
            pair[1].step or 0,
            pair[1].origin == "weights",
            pair[1].seq or 0,
        ),
        default=None,
    )


def run_lines(run: Run, with_graph: bool = True) -> Iterator[str]:
    for rank, part in run.ranks.items():
        yield f"{part.part_kind} {rank}"
        yield from _listing(part, with_graph)
    if not run.ranks:
        yield from _listing(run, with_graph)
    if run.ranks and (earliest := earliest_finding(run)):
        yield printable(f"across ranks, first on rank {earliest[0]}: {earliest[1].lines()[0]}")
    if count := max(len(part.updates) for part in (run, *run.ranks.values())):
        yield f"{counted(count, 'update')} of an optimiser"
    notes = run.info.get("notes")
    yield from (printable(f"note: {note}") for note in (notes if isinstance(notes, list) else []))
    yield f"{run.tensor_count} tensors; the run is {'complete' if run.complete else 'INCOMPLETE:'}"
    yield from (printable(f"  {gap}") for gap in run.gaps)


def run_json(run: Run) -> dict[str, Any]:
    """Under a launcher each record and operator also has its `rank`."""
    tensors = [record.to_json() for record in run.records]
    tensors += [{**record.to_json(), "rank": rank} for rank, part in run.ranks.items() for record in part]
    earliest = earliest_finding(run)
    with_nan = [record for record in tensors if record["nan"]]
    if run.ranks:
        maker = earliest and earliest[0]
        with_nan.sort(key=lambda record: (record["rank"] != maker, record["step"], record["seq"]))
    return {
        "tensors": tensors,
        "operators": [
            *(each.to_json() for each in run.graph),
            *({**each.to_json(), "rank": rank} for rank, part in run.ranks.items() for each in part.graph),
        ],
        "step_outputs": sorted(run.graph.step_outputs),
        "results": [
            *(each._asdict() for each in run.graph.results),
            *(
                {**each._asdict(), "rank": rank}
                for rank, part in run.ranks.items()
                for each in part.graph.results
            ),
        ],
        "updates": [
            {**line.to_json(), **({} if part is run else {"rank": rank})}
            for rank, part in run.ranks.items() or [(0, run)]
            for update in part.updates
            for line in update.parameters.values()
        ],
        "first_nan": next(iter(with_nan), None),
        "finding": {**earliest[1].to_json(), "rank": earliest[0]} if earliest else None,
        "complete": run.complete,
        "gaps": run.gaps,
    }
