"""Comparing an eval-callback log, by the digits and sums that it has, with another log or with values."""

from __future__ import annotations

import difflib
import math
import re
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.pair import PairResult, compare_under
from dbgext.numerics.tolerance import Override, rounding_of
from dbgext.runs.graph import OUTPUT
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import ArrayTensor
from dbgext.tensor.view import shape_text
from dbgext.vendors.llama_log import HALF_A_DIGIT, Digits, Log, printed_indices
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.mapping import resolve
from dbgext.verdict.result import INHERITED, ORIGIN, Comparison, Pair, Unmatched
from dbgext.verdict.results.rule import Outcome, ceiling_of
from dbgext.verdict.side import dtype_of, size_of

Link = tuple[Record, Record]

_FLOAT16, _FLOAT32 = DTYPES["float16"], DTYPES["float32"]
_PRODUCTS = ("MUL_MAT", "MUL_MAT_ID", "FLASH_ATTN_EXT")  # they round their input to fit a weight's type
_SUM_NOISE = 8  # how far above its estimate from a few values the noise of a sum may be


class _Gap(NamedTuple):
    error: float  # relative, beyond what the printing explains
    evidence: str


def _key(record: Record) -> tuple[str, str]:
    name = str(record.extra.get("tensor", record.name))
    return re.sub(r"(node|leaf)_[0-9]+", r"\1", name), record.op.upper()


def _links(actual: Run, reference: Run, options: Options) -> list[Link]:
    """By name and operator, in order. A file of arrays has the last tensor of each name."""
    ours, theirs = ([each for each in run if each.role == "output"] for run in (actual, reference))
    forced, *ignored = resolve(options.rules, ours, theirs)
    links = [(ours[row], theirs[column]) for row, column in forced]
    ours, theirs = (
        [
            each
            for place, each in enumerate(side)
            if place not in {*left_out, *(one[number] for one in forced)}
        ]
        for number, (side, left_out) in enumerate(zip((ours, theirs), ignored))
    )
    blocks = difflib.SequenceMatcher(
        None, [*map(_key, ours)], [*map(_key, theirs)], False
    ).get_matching_blocks()
    found = [(ours[row + n], theirs[column + n]) for row, column, length in blocks for n in range(length)]
    if not found:
        first, second = ({each.name: each for each in side} for side in (ours, theirs))
        found = [(each, second[name]) for name, each in first.items() if name in second]
    return sorted(links + found, key=lambda link: link[0].seq)


def _digits(run: Run, record: Record, shape: tuple[int, ...]) -> Digits | None:
    if isinstance(run, Log):
        return run.digits.get(record.seq)
    if not record.has_values:
        return None
    values = run.load(record).reshape((1,) * (4 - len(shape)) + shape)
    return Digits(values[np.ix_(*printed_indices(shape))].ravel().tolist(), float(values.sum(dtype=float)))


def _gap(ours: Digits, theirs: Digits, size: int) -> _Gap:
    first, second = np.array(ours.values), np.array(theirs.values)
    is_finite = np.isfinite(first) & np.isfinite(second)
    gaps = np.where(is_finite, np.maximum(np.abs(first - second) - 2 * HALF_A_DIGIT, 0), 0)
    is_odd = ~is_finite & (first != second) & ~(np.isnan(first) & np.isnan(second))
    scale = float(np.linalg.norm(np.where(is_finite, second, 0))) + HALF_A_DIGIT * math.sqrt(len(second))
    worst = int(np.argmax(is_odd if is_odd.any() else gaps))
    error = math.inf if is_odd.any() else float(np.linalg.norm(gaps)) / scale
    found = _Gap(error, f"a printed value is {first[worst]:.4f} against {second[worst]:.4f}")
    if ours.total is None or theirs.total is None or str(ours.total) == str(theirs.total):
        return found
    noise = abs(theirs.total) + _SUM_NOISE * scale * math.sqrt(size / len(second))
    error = abs(ours.total - theirs.total) / noise - _FLOAT32.eps * math.sqrt(size)  # ggml adds in float32
    of_sums = _Gap(
        error if math.isfinite(error) else math.inf, f"the sum is {ours.total:f} against {theirs.total:f}"
    )
    return max(found, of_sums, key=lambda each: each.error)


def _pair(runs: tuple[Run, Run], link: Link, allowed: float, override: Override) -> Pair | None:
    ours, theirs = link
    shapes = ours.shape or (), theirs.shape or ()
    result = PairResult(False, *shapes, dtype_of(ours), dtype_of(theirs))
    pair = Pair(ours, theirs, result, lambda: (runs[0].tensor(ours), runs[1].tensor(theirs)), "digits")
    are_logs = isinstance(runs[0], Log) and isinstance(runs[1], Log)
    if size_of(ours) != size_of(theirs) or (are_logs and shapes[0] != shapes[1]):
        result.diagnosis = Diagnosis("shape", (" against ".join(map(shape_text, shapes)),))
        return pair
    shape = shapes[not isinstance(runs[0], Log)]
    first, second = (_digits(run, record, shape) for run, record in zip(runs, link))
    if not (first and second and first.values):
        return None
    with np.errstate(all="ignore"):
        gap = _gap(first, second, size_of(ours))
    result.metrics = Metrics(size_of(ours), error_norm=gap.error, reference_norm=1)
    result.same = gap.error <= (allowed if dtype_of(ours).eps else 0)
    if override:
        result.same = compare_under(ArrayTensor(first.values), ArrayTensor(second.values), override).same
    if not result.same:
        result.diagnosis = Diagnosis("unknown" if math.isfinite(gap.error) else "nonfinite", (gap.evidence,))
    return pair


def _allowed(level: float, narrowest: DType) -> float:
    rounding = rounding_of(narrowest)
    return min(max(rounding.fresh.level, rounding.growth * level), ceiling_of(narrowest))


def compare_digits(actual: Run, reference: Run, options: Options) -> Comparison:
    """The last tensor of each step is its result. The others only place a difference."""
    if actual.ranks or reference.ranks:
        raise DbgextError("a log holds one process", "give one rank of the other run")
    result = Comparison(str(actual.path), str(reference.path), [])
    level, narrowest = 0.0, _FLOAT32
    if not (links := _links(actual, reference, options)):
        raise DbgextError(
            "a log is compared by llama.cpp's names for its tensors, and the other side has none of them",
            "record llama.cpp with `dbgext run`, which pairs by value",
        )
    for link in links:
        rounded = [_FLOAT16] * any(each.op.upper() in _PRODUCTS for each in link)
        narrowest = max(narrowest, *rounded, *map(dtype_of, link), key=lambda each: each.eps)
        pair = _pair((actual, reference), link, _allowed(level, narrowest), options.override_for(*link))
        if pair and not pair.same and link[0].op.upper() == "GET_ROWS":  # a log lacks its table's type
            narrowest = max(narrowest, _FLOAT16, key=lambda each: each.eps)
            pair = _pair((actual, reference), link, _allowed(level, narrowest), options.override_for(*link))
        # The size of a cache is a setting, which changes no result.
        if pair and not (pair.cause == "shape" and "cache_" in pair.actual):
            level = max(level, pair.error) if pair.same else level
            result.pairs.append(pair)
    wrong = [each for each in result.pairs if not each.same]
    for pair in wrong:
        pair.status = ORIGIN if pair is wrong[0] else INHERITED
    logs = [(side, run) for side, run in enumerate((actual, reference)) if isinstance(run, Log)]
    for side, log in logs:
        label, last = ("actual", "reference")[side], {each.step: each for each in log}
        paired = {(each.actual_record, each.reference_record)[side].seq: each for each in result.pairs}
        result.unmatched += [Unmatched(label, each) for each in log if each.seq not in paired]
        ends = [paired[each.seq] for each in last.values() if each.seq in paired]
        result.results = [Outcome(OUTPUT, e.reference, e.actual_record.step, e.same, e.error) for e in ends]
        result.first = wrong[0] if result.first or not all(each.same for each in ends) else None
        lone = [each for each in last.values() if each.seq not in paired]
        if lone and actual.complete and reference.complete:
            result.incomplete.append(f"the {label} log ends with '{lone[0].name}', which has no counterpart")
    for label, run in (("actual", actual), ("reference", reference)):
        result.incomplete[:0] = [f"the {label} run is incomplete: {gap}" for gap in run.gaps]
    if wrong and not result.first:
        result.incomplete.insert(
            0,
            f"{counted(len(wrong), 'tensor')} differed, first '{wrong[0].actual}', but the log does not show "
            "that the result does; record both programs with `dbgext run`",
        )
    result.notes.append("a log has at most six values along each axis, to four decimals, and a sum")
    return result
