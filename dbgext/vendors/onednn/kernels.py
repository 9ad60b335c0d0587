"""Comparing two oneDNN logs: which primitive first ran with another kernel, type or layout."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.pair import PairResult
from dbgext.runs.dump import tool_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES
from dbgext.verdict.environment import environment_differences
from dbgext.verdict.pairing.path import Cell, best_path, links_by_key
from dbgext.verdict.result import ORIGIN, Comparison, Pair, Unmatched

# The attributes that change what a primitive computes, unlike its scratchpad, say.
_SETTING = re.compile(
    r"(?<!\S)(?:attr-)?(alg|alpha|beta|axis|flags|post-ops|fpmath|scales|zero-points):(\S*)"
)
_ONLY_WHEN_USED = ("post-ops", "fpmath")


def _settings(record: Record) -> dict[str, str]:
    text = record.extra["attributes"]
    unused = {} if "post_ops" in text else dict.fromkeys(_ONLY_WHEN_USED, "none")  # an older spelling
    return {**unused, **dict(_SETTING.findall(text))}


def _tensors(record: Record) -> dict[str, tuple[str, str]]:
    """Each argument's type and layout."""
    words = (word.split(":", 2) for word in (record.layout or "").split())
    return {name: ("", rest[0]) if len(rest) == 1 else (rest[0], rest[1]) for name, *rest in words if rest}


def _differences(ours: Record, theirs: Record) -> Diagnosis | None:
    found: list[tuple[str, str]] = []
    if ours.implementation != theirs.implementation:
        found.append(("unknown", f"implementation: {ours.implementation} against {theirs.implementation}"))
    other_settings = _settings(theirs)
    for name, value in _settings(ours).items():
        if other_settings.get(name, value) != value:
            found.append(("unknown", f"{name}: {value} against {other_settings[name]}"))
    first, second = _tensors(ours), _tensors(theirs)
    for name in (name for name in first if name in second):
        for cause, what, one, other in zip(
            ("precision", "layout"), ("type", "layout"), first[name], second[name]
        ):
            found += [(cause, f"{name} {what}: {one} against {other}")] if one != other else []
    # "layout" sorts first and "unknown" last.
    return Diagnosis(min(found)[0], tuple(text for _, text in found)) if found else None


def _links(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Cell]:
    """Primitives that solve the same problem. Reorders come and go, so they count for less."""
    numbers: dict[Hashable, int] = {}
    work, how = (
        [np.array([numbers.setdefault(key(each), len(numbers)) for each in side]) for side in (ours, theirs)]
        for key in (_work_of, _manner_of)
    )
    if np.array_equal(work[0], work[1]):
        return [(place, place) for place in range(len(ours))]
    weights = np.array([1 if record.op == "reorder" else 100 for record in ours])

    def score(rows: slice, columns: slice) -> Array:
        fit = weights[rows, None] + 0.5 * (how[0][rows, None] == how[1][columns])
        return np.asarray(np.where(work[0][rows, None] == work[1][columns], fit, -1.0))

    return best_path(len(ours), len(theirs), score, links_by_key(work[0].tolist(), work[1].tolist()))


def _work_of(record: Record) -> Hashable:
    return record.op, record.phase, record.extra["problem"]


def _manner_of(record: Record) -> Hashable:
    return record.implementation, record.layout


def _pair(actual: Run, ours: Record, reference: Run, theirs: Record) -> Pair:
    diagnosis, unknown = _differences(ours, theirs), DTYPES["float32"]
    result = PairResult(diagnosis is None, (), (), unknown, unknown, diagnosis=diagnosis)
    pair = Pair(ours, theirs, result, lambda: (actual.tensor(ours), reference.tensor(theirs)), "kernel")
    pair.status = pair.status if pair.same else ORIGIN
    return pair


def compare_kernels(actual: Run, reference: Run) -> Comparison:
    if tool_of(actual) != tool_of(reference):
        raise DbgextError(
            "a oneDNN log holds no values, so it compares only with another log", "give two logs"
        )
    links = _links(actual.records, reference.records)
    if not links:
        raise DbgextError("nothing was compared: the logs have no primitive in common", "log the same model")
    pairs = [_pair(actual, actual.records[row], reference, reference.records[at]) for row, at in links]
    result = Comparison(str(actual.path), str(reference.path), pairs)
    result.first = next((pair for pair in pairs if not pair.same), None)
    for label, run, paired in zip(("actual", "reference"), (actual, reference), map(set, zip(*links))):
        result.incomplete += [f"the {label} log is incomplete: {gap}" for gap in run.gaps]
        if alone := [record for record in run if record.seq not in paired]:
            result.unmatched += [Unmatched(label, record) for record in alone]
            first = f"{alone[0].seq}, {alone[0].op} {alone[0].extra['problem']}"
            result.incomplete.append(
                f"only the {label} log has {counted(len(alone), 'primitive')}, first {first}"
            )
    for pair in pairs:
        one, other = (record.extra["attributes"] for record in (pair.actual_record, pair.reference_record))
        if one != other:
            result.notes.append(
                f"attributes first differ at primitive {pair.actual_record.seq}: '{one}' against '{other}'"
            )
            break
    result.environment = environment_differences(actual.info, reference.info)
    return result
