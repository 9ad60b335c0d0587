"""Comparing what a training program computes besides its updates: evaluations, buffers and saved copies."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.check.training.spans import Span, elements
from dbgext.runs.graph import OUTPUT, STATE, VALUE
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.verdict.outcomes import output_name
from dbgext.verdict.result import Pair
from dbgext.verdict.sketches import comparable_vectors
from dbgext.verdict.training.history import Gap
from dbgext.verdict.training.passes import first_wrong, part_of, wrong_operator

_SMALL_PART = 0.01


class Other(NamedTuple):
    """One result in both runs. Several model calls' outputs count as one."""

    kind: str
    name: str
    ours: list[Record]
    theirs: list[Record]
    gap: Gap


def _has_fractions(record: Record) -> bool:
    return bool(
        (record.has_values or record.sketch)
        and record.dtype in DTYPES
        and DTYPES[record.dtype].kind == "float"
    )


def joined(spans: tuple[Span, Span], sides: tuple[list[Record], list[Record]]) -> tuple[Array, Array]:
    """Return each side's tensors as one."""
    vectors = comparable_vectors(*((span.run, each) for span, own in zip(spans, sides) for each in own))
    ours, theirs = vectors[: len(sides[0])], vectors[len(sides[0]) :]
    return np.concatenate(ours, axis=None), np.concatenate(theirs, axis=None)


def _others(span: Span, parameters: set[str], shapes: set[object]) -> dict[tuple[str, str], list[Record]]:
    found = collections.defaultdict(list)
    for result in (each for each in span.results(OUTPUT) if each.step in span.evaluating_steps):
        found[OUTPUT, output_name(result.name)].append(span.records[result.record])
    for result in (each for each in span.results(STATE) if each.name and span.records[each.record].scope):
        if result.name not in parameters:
            found[STATE, result.name or ""] = [span.records[result.record]]
    last = span.run.updates[-1]
    for result in span.run.graph.results if span.update is None else ():
        record = span.records[result.record]
        if result.kind == VALUE and record.seq > last.start and record.shape in shapes:
            found[VALUE, result.name or ""].append(record)
    return {key: records for key, records in found.items() if all(map(_has_fractions, records))}


def other_results(ours: Span, theirs: Span, remarks: list[str]) -> Iterator[Other]:
    """Yield those that both spans have. `remarks` gets what only one has."""
    sides = []
    for span in (ours, theirs):
        lines = span.run.updates[-1].parameters
        shapes: set[object] = {
            span.records[each.before].shape for each in lines.values() if each.before is not None
        }
        sides.append(_others(span, set(lines), shapes))
    for kind, name in dict.fromkeys([*sides[1], *sides[0]]):
        own, other = (side.get((kind, name), []) for side in sides)
        sizes = [list(map(elements, each)) for each in (own, other)]
        has_values = all(each.has_values for each in (*own, *other))
        if sum(sizes[0]) == sum(sizes[1]) if has_values else sizes[0] == sizes[1]:
            yield Other(kind, name, own, other, Gap.of(*joined((ours, theirs), (own, other))))
        elif kind == OUTPUT:
            remarks.append(
                "the runs evaluate the model in other batches or at other times, which was not compared"
            )


def allowances(others: Sequence[Other], allowed: float) -> Iterator[float]:
    """Yield each one's relative error. A buffer or a saved tensor may have more if it is small."""
    for other in others:
        total = Gap.total([each.gap for each in others if each.kind == other.kind])
        yield (
            allowed
            if other.kind == OUTPUT
            else allowed + other.gap.relative((allowed * _SMALL_PART) ** 2 * total.theirs)
        )


def wrong_result(ours: Span, theirs: Span, kind: str) -> Pair | None:
    """Return the first wrong operator of the model calls that train nothing, or for a buffer of any."""
    if kind == STATE and (cause := wrong_operator({None: ours}, {None: theirs}, False)):
        return cause.pair
    if not (ours.evaluating_steps and theirs.evaluating_steps) or kind == VALUE:
        return None

    def part(span: Span) -> Run:
        calls = [
            each for each in span.calls if each.record.scope and each.record.step in span.evaluating_steps
        ]
        return part_of(span, calls, span.results(OUTPUT))

    return first_wrong(part(ours), part(theirs))
