"""Handing each result to the rule, with what is known of the way to it."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.pair import PairResult
from dbgext.runs.graph import GRADIENT, OUTPUT, STATE, Result
from dbgext.runs.kinds import Kind
from dbgext.runs.precision import TFLOAT32
from dbgext.verdict.blame.budget import Budget
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.kinks import error_from_kinks
from dbgext.verdict.measuring import FEW, MARGIN, UNRELATED, Opener
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.result import ORIGIN, Comparison, Pair, Reason
from dbgext.verdict.results.rule import Bound, Outcome, ceiling_of, label_of, outcome_of
from dbgext.verdict.side import Side, dtype_of, size_of
from dbgext.verdict.sketches import SLACK


def output_name(path: str | None) -> str:
    """Return a text such as "logits" or "output[1]"."""
    return path if path and path.strip("[]0123456789") else f"output{path or ''}"


def name_of(result: Result, theirs: Side) -> str:
    if result.kind == OUTPUT:
        return output_name(result.name)
    return result.name or theirs.original(theirs.record(result.record)).name


def _norm(judged: Judged) -> float:
    metrics = judged.measured.metrics
    return metrics.reference_norm if metrics and metrics.reference_norm < math.inf else 0.0


def _summed_norm(judged: Judged, ours: Side) -> float:
    """Return the norm of the tensor that a sum, or a result of a few elements, is computed from."""
    source, is_a_sum = judged, ours.kind(judged.ours) is Kind.REDUCTION
    while source.sources and (size_of(source.ours) < FEW or (source is judged and is_a_sum)):
        source = source.main_source
    return _norm(source)


def outcomes(matches: Sequence[tuple[Result, Judged]], budget: Budget) -> Iterator[Outcome]:
    """A step's gradients are one vector, of which a part may hold only rounding. So is its state."""
    norms: dict[tuple[str, int], list[float]] = collections.defaultdict(list)
    for result, judged in matches:
        if result.kind in (GRADIENT, STATE) and judged.measured.dtype.eps:
            norms[result.kind, result.step].append(_norm(judged))
    totals = {key: math.hypot(*each) for key, each in norms.items()}
    passed = ((each.ours, each.measured.error) for each in budget.judged if each.same)
    of_kinks = min(error_from_kinks(passed), UNRELATED) if any(kind == GRADIENT for kind, _ in totals) else 0
    for result, judged in matches:
        background = totals.get((result.kind, result.step)) or _summed_norm(judged, budget.ours)
        healthy = budget.healthy_run.get(judged.theirs.seq)
        level = max(judged.allowed.allowance.level, judged.measured.error if judged.same else 0)
        noise = MARGIN * healthy.level if healthy else 0
        if result.kind == GRADIENT and judged.narrowest is TFLOAT32:
            noise = max(noise, of_kinks)
        bound = Bound(judged.narrowest, level, judged.same, background, noise)
        yield outcome_of(result, name_of(result, budget.theirs), judged.measured, bound)


def too_near_for_sketches(matches: Sequence[tuple[Result, Judged]], theirs: Side) -> Iterator[str]:
    """Say which outputs pass only by an estimate that may well be too low."""
    for result, judged in matches:
        measured, ceiling = judged.measured, ceiling_of(judged.narrowest)
        is_estimated = measured.basis == "sketch" and not measured.override
        if result.kind == OUTPUT and is_estimated and measured.error <= ceiling < SLACK * measured.error:
            label = label_of(OUTPUT, name_of(result, theirs))
            yield f"{label} is off by about {measured.error:.2g}; only values can tell if that is rounding"


def add_missing(comparison: Comparison, result: Result, budget: Budget) -> None:
    """Add a result that the actual run lacks, which is the answer unless an error comes before it."""
    theirs, record = budget.theirs, budget.theirs.record(result.record)
    compared = {
        each.kind for each in comparison.results if each.error is not None and each.step == result.step
    }
    if len(theirs.steps) > 1 and compared.isdisjoint([result.kind, OUTPUT]):
        in_the_model = (each for each in theirs.steps[result.step] if each.op == "input" or each.scope)
        record = next(in_the_model, record)
        reason = Reason("missing", "this step is missing from the actual run", "step")
        before = [each for each in budget.judged if each.theirs.step < result.step and each.ours.scope]
    else:
        text = f"the reference's {label_of(result.kind, name_of(result, theirs))} has no counterpart here"
        reason = Reason("missing", text, result.kind)
        before = [each for each in budget.judged if each.theirs.seq < record.seq]
    shape, dtype = record.shape or (), dtype_of(record)
    place = max((each.ours.seq for each in before), default=-1)
    absent = PairResult(False, shape, shape, dtype, dtype, diagnosis=Diagnosis("unknown"))
    opener = Opener((budget.ours.run, theirs.run), Link(record, record))
    pair = Pair(record, record, absent, opener, "absent", ORIGIN, reason=reason)
    comparison.pairs.insert(sum(each.actual_record.seq <= place for each in comparison.pairs), pair)
    if comparison.first is None or place < comparison.first.actual_record.seq:
        comparison.first = pair
