"""Comparing two runs in four steps: pair, budget, blame, coverage."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.pair import PairResult
from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.verdict.accounting import Absence
from dbgext.verdict.blame.blame import Blame, find_blame
from dbgext.verdict.budget.budget import Budget, judge_all
from dbgext.verdict.budget.judged import Judged, held_against
from dbgext.verdict.coverage import Coverage, check_coverage
from dbgext.verdict.environment import environment_differences, implementation_differences
from dbgext.verdict.graphless.false_pairs import false_pairs_in_order
from dbgext.verdict.measuring import Measured, Opener, measure_link
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.false_pairs import false_pairs
from dbgext.verdict.pairing.links import OUTSIDE_THE_MODEL, Link, Pairing
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.result import ORIGIN, Comparison, Pair
from dbgext.verdict.side import Side, dtype_of, is_comparable, share_a_runtime, size_of


def _measure_all(
    ours: Side, theirs: Side, pairing: Pairing, options: Options
) -> tuple[list[Measured], list[tuple[Link, str]]]:
    measured, unread = [], []
    for done, link in enumerate(pairing.links):
        options.progress("comparing", done, len(pairing.links))
        try:
            measured.append(measure_link((ours.run, theirs.run), link, options))
        except DbgextError as error:
            unread.append((link, error.cause))
    return measured, unread


def _noise(theirs: Side, options: Options) -> Mapping[int, Measured]:
    """The healthy run's pairs, by the reference's seq."""
    if options.noise is None:
        return {}
    healthy, plain = Side(options.noise), Options(progress=options.progress)
    measured, _ = _measure_all(healthy, theirs, pair_runs(healthy, theirs, plain), plain)
    if not any(each.metrics and each.metrics.error_norm for each in measured):
        raise DbgextError(
            f"{options.noise.path} does not differ from the reference anywhere, so it shows no noise",
            "give a healthy run in the actual run's type and settings",
        )
    return {each.theirs.seq: each for each in measured if each.error < 1}


def _retry(
    ours: Side, theirs: Side, options: Options, one: Record, other: Record, like: Judged
) -> Judged | None:
    if not (is_comparable(one) and is_comparable(other)):
        return None
    if squeezed(one.shape or ()) == squeezed(other.shape or ()):
        link = Link(one, other, AS_IT_IS)
    else:
        is_whole = size_of(one) == size_of(other) and one.op != other.op
        link = Link(
            one, other, Prober(ours.run, theirs.run).whole(one, other).arrangement if is_whole else None
        )
    try:
        measured = measure_link((ours.run, theirs.run), link, options)
    except DbgextError:
        return None
    if measured.dtype.eps and like.allowed.dtype.eps:
        return held_against(measured, like.allowed)
    return held_against(
        measured, like.allowed._replace(allowance=rounding_of(measured.dtype).fresh, dtype=measured.dtype)
    )


def _false_pairs(budget: Budget, pairing: Pairing, ours: Side, theirs: Side) -> dict[tuple[int, int], str]:
    if ours.has_graph and theirs.has_graph:
        return false_pairs(budget.judged, ours, theirs, pairing.is_strict(ours, theirs))
    places = false_pairs_in_order(budget.judged, ours, theirs) if budget.judged else {}
    return {budget.judged[place].measured.link.key: reason for place, reason in places.items()}


def _absent_pair(absence: Absence, runs: tuple[Run, Run]) -> Pair:
    record, shape = absence.record, absence.record.shape or ()
    result = PairResult(
        False, shape, shape, dtype_of(record), dtype_of(record), diagnosis=Diagnosis("unknown")
    )
    return Pair(
        record, record, result, Opener(runs, Link(record, record)), "absent", ORIGIN, reason=absence.reason
    )


def _comparison(ours: Side, theirs: Side, blame: Blame, coverage: Coverage) -> Comparison:
    result = Comparison(str(ours.run.path), str(theirs.run.path), list(blame.pairs), first=blame.first)
    result.unmatched, result.incomplete = list(coverage.unmatched), list(coverage.doubts)
    result.notes, result.outputs = list(coverage.notes), coverage.outputs
    result.is_across_runtimes = not share_a_runtime(ours, theirs)
    result.sides = {None: (ours, theirs)}
    if absence := min(coverage.absences, key=lambda each: (each.place, each.side != "actual"), default=None):
        pair = _absent_pair(absence, (ours.run, theirs.run))
        later = (n for n, each in enumerate(result.pairs) if each.actual_record.seq >= absence.place)
        result.pairs.insert(next(later, len(result.pairs)), pair)
        if blame.first is None or absence.place <= blame.first.actual_record.seq:
            result.first = pair
    records = ((pair.actual_record, pair.reference_record) for pair in blame.pairs)
    result.environment = environment_differences(ours.run.info, theirs.run.info) + implementation_differences(
        records
    )
    return result


def compare_records(actual: Run, reference: Run, options: Options) -> Comparison:
    """Compare two runs of one process each."""
    ours, theirs = Side(actual), Side(reference)
    pairing = pair_runs(ours, theirs, options)
    measured, unread = _measure_all(ours, theirs, pairing, options)
    pairing = pairing.without({link.key: cause for link, cause in unread})
    noise = _noise(theirs, options)
    budget = judge_all(measured, ours, theirs, options, noise)
    if dropped := _false_pairs(budget, pairing, ours, theirs):
        pairing = pairing.without(dropped)
        budget = judge_all(
            [each for each in measured if each.link.key not in dropped], ours, theirs, options, noise
        )
    blame = find_blame(budget.judged, ours, theirs, functools.partial(_retry, ours, theirs, options))
    result = _comparison(ours, theirs, blame, check_coverage(ours, theirs, pairing, blame.pairs))
    result.notes[:0] = budget.notes
    result.incomplete += filter(None, [budget.doubt])
    if causes := [
        cause for link, cause in unread if not (link.ours.error or link.theirs.error)
    ]:  # the others are gaps
        result.incomplete.insert(0, f"{counted(len(causes), 'pair')} could not be compared: {causes[0]}")
    doubtful = [each for each in measured if dropped.get(each.link.key) not in (None, OUTSIDE_THE_MODEL)]
    if doubtful:
        name, why = doubtful[0].ours.name, dropped[doubtful[0].link.key]
        count = counted(len(doubtful), "doubtful pair")
        result.notes.append(
            f"{count} differed with no effect, and went unmatched; the first is '{name}', {why}"
        )
    return result
