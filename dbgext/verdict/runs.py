"""Comparing two runs: first whether their results agree, and then why not."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from dbgext.runs.graph import OUTPUT
from dbgext.runs.miscompiled import faults_of_compiler
from dbgext.runs.precision import TFLOAT32
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.verdict.blame.blame import Blame, unproven
from dbgext.verdict.blame.budget import ACCEPTED, Budget
from dbgext.verdict.blame.devices import grown_text, remarks_on_devices
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.origins import set_aside
from dbgext.verdict.blame.reasons import find_reason
from dbgext.verdict.engines.padding import without_padding
from dbgext.verdict.engines.pairing import Lineup
from dbgext.verdict.engines.placing import Placing
from dbgext.verdict.engines.results import EngineCounterparts
from dbgext.verdict.engines.side import EngineSide
from dbgext.verdict.environment import (
    environment_differences,
    implementation_differences,
    precision_differences,
)
from dbgext.verdict.measuring import Measured, measure_link
from dbgext.verdict.notes import notes_on, remarks_on, unmatched
from dbgext.verdict.options import Options
from dbgext.verdict.outcomes import add_missing, name_of, outcomes, too_near_for_sketches
from dbgext.verdict.pairing.links import Link, Pairing
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.pairing.parts import first_step_in_parts
from dbgext.verdict.result import Comparison
from dbgext.verdict.results.counterparts import Counterparts, Match
from dbgext.verdict.results.endings import unseen_endings
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.side import Side, is_engine_against_graph, share_a_runtime, size_of
from dbgext.verdict.sketches import NeedsValues

_MOST_ROUNDS = 4  # of setting pairs aside; a false pair may only give way to the next


def _measure_all(
    ours: Side,
    theirs: Side,
    links: Sequence[Link],
    options: Options,
    results: Collection[tuple[int, int]] = (),
) -> tuple[list[Measured], list[tuple[Link, DbgextError]]]:
    """Return the measured pairs, and those that cannot be measured, each with the cause."""
    measured, unread = [], []
    for done, link in enumerate(links):
        options.progress("comparing", done, len(links))
        try:
            measured.append(measure_link((ours.run, theirs.run), link, options, link.key in results))
        except DbgextError as error:
            unread.append((link, error.with_traceback(None)))
    return measured, unread


def _noise(theirs: Side, options: Options) -> Mapping[int, Measured]:
    """Return the healthy run's pairs, by the reference's seq."""
    if options.noise is None:
        return {}
    healthy, plain = Side(options.noise), Options(progress=options.progress)
    paired = (Lineup if is_engine_against_graph(healthy, theirs) else pair_runs)(healthy, theirs, plain)
    measured, _ = _measure_all(healthy, theirs, paired.links, plain)
    if not any(each.metrics and each.metrics.error_norm for each in measured):
        raise DbgextError(
            f"{options.noise.path} does not differ from the reference anywhere, so it shows no noise",
            "give a healthy run in the actual run's type and settings",
        )
    return {each.theirs.seq: each for each in measured if each.error < 1}


def _with_results(links: Sequence[Link], of_results: Iterable[Link]) -> list[Link]:
    """Return the pairer's links, and those of the results, which it has no say in."""
    found, paired = {each.key: each for each in links}, {each.ours.seq for each in links}
    for link in of_results:
        known = found.get(link.key)
        if not (known and known.is_mapped):
            is_extra = known.is_extra if known else link.ours.seq in paired
            found[link.key] = link._replace(is_firm=True, is_extra=is_extra)
            paired.add(link.ours.seq)
    return sorted(found.values(), key=lambda each: (each.ours.seq, each.is_extra, each.theirs.seq))


def _judge(
    measured: list[Measured],
    ours: Side,
    theirs: Side,
    options: Options,
    results: Collection[tuple[int, int]],
    set_aside: Callable[[Budget, Collection[Judged]], dict[Judged, str]],
) -> tuple[Budget, dict[Judged, str]]:
    """Return the budget of the pairs that bear on the results, and why each other wrong one does not."""
    noise = _noise(theirs, options)
    dropped: dict[Judged, str] = {}
    budget = Budget(measured, ours, theirs, options, noise)
    for _ in range(_MOST_ROUNDS):
        found = set_aside(budget, {each for each in budget.judged if each.measured.link.key in results})
        if not found:
            break
        dropped.update(found)
        kept = [each.measured for each in budget.judged if each not in found]
        budget = Budget(kept, ours, theirs, options, noise)
    return budget, dropped


def _first_step_beyond_sketches(ours: Side, theirs: Side, matches: Sequence[Match]) -> int | None:
    """Return the step from which only values could show whether one run computes a part of the other."""
    outputs = [link for result, link in matches if result.kind == OUTPUT]
    if outputs and all(each and size_of(each.ours) == size_of(each.theirs) for each in outputs):
        return None
    step = first_step_in_parts(ours, theirs)
    computed = (one for side in (ours, theirs) for one in side.subjects if one.scope and side.computes(one))
    lacking = (each for each in computed if each.sketch and not each.has_values)
    return step if step is not None and any(each.step >= step for each in lacking) else None


def compare_records(actual: Run, reference: Run, options: Options) -> Comparison:
    """Compare two runs of one process each."""
    ours, theirs = Side(actual), Side(reference)
    counterparts: Counterparts | EngineCounterparts
    if is_engine_against_graph(ours, theirs):
        actual, remarks = without_padding(ours, theirs)
        ours = Side(actual)
        lineup = Lineup(ours, theirs, options)
        ours, placing = EngineSide(ours, lineup.spans), Placing(lineup.spans)
        pairing = Pairing(tuple(lineup.links), (), lineup.left_out)
        counterparts = EngineCounterparts(theirs, lineup, options.is_partial or ours.is_cut_short)
        counterparts.remarks += remarks
    else:
        pairing, placing = pair_runs(ours, theirs, options), None
        counterparts = Counterparts(ours, theirs, pairing, options.is_partial)
    of_results = {link.key: link for _, link in counterparts.matches if link}
    links = _with_results(pairing.links, of_results.values())
    measured, unread = _measure_all(ours, theirs, links, options, of_results)
    budget, dropped = _judge(
        measured, ours, theirs, options, of_results, placing.set_aside if placing else set_aside
    )

    by_key = {each.measured.link.key: each for each in budget.judged}
    matches = [(each, by_key[link.key]) for each, link in counterparts.matches if link and link.key in by_key]
    missing = [each for each, link in counterparts.matches if link is None]
    results = list(outcomes(matches, budget))
    differing = [judged for outcome, (_, judged) in zip(results, matches) if not outcome.agree]
    is_rounding = not any(each.excuse == ACCEPTED for each in budget.judged)  # that may have tipped a tie
    tipped = [each for each in differing if is_rounding and each.same and each.tie]
    is_sound = is_rounding and not any(each.is_origin for each in budget.judged)
    grown = [each for each in differing if is_sound and each.same and each.narrowest is TFLOAT32]
    wrong = [each for each in differing if each not in tipped and each not in grown]
    if not (wrong or missing):
        dropped.update(unproven(budget))
        budget.judged = [each for each in budget.judged if each not in dropped]

    if placing:
        placing.keep_one_origin(budget)
    blame = Blame(budget, wrong, placing.find_reason if placing else find_reason)
    result = Comparison(str(actual.path), str(reference.path), blame.pairs, first=blame.first)
    absent = [Outcome(each.kind, name_of(each, theirs), each.step, False) for each in missing]
    result.results = results + absent
    if missing:
        add_missing(result, missing[0], budget)

    links = [each.measured.link for each in budget.judged]
    pairing = pairing.without({link.key: error.cause for link, error in unread})
    pairing = pairing.without({each.measured.link.key: why for each, why in dropped.items()})
    doubts, notes = unseen_endings(ours, theirs, links, pairing.left_out)
    # What a recorder could not read is a gap of its run already.
    causes = [
        error.cause
        for one, error in unread
        if one.key in of_results or not (one.ours.error or one.theirs.error or isinstance(error, NeedsValues))
    ]
    unsure = [] if differing else list(too_near_for_sketches(matches, theirs))[:1]
    result.needs_values = bool(unsure) or any(
        isinstance(error, NeedsValues) for one, error in unread if one.key in of_results
    )
    if causes:
        doubts.insert(0, f"{counted(len(causes), 'pair')} could not be compared: {causes[0]}")
    result.incomplete = doubts + unsure + list(dict.fromkeys(counterparts.doubts))
    result.incomplete += [
        f"rounding tipped a near tie in '{each.tie.ours.name}', and the results differ from there on; "
        "compare in a wider type, or on another input"
        for each in tipped[:1]
        if each.tie
    ]
    result.incomplete += [
        grown_text(each.measured.error, f"'{each.ours.name}'") for each in grown[:1] if not tipped
    ]
    result.remarks = [*precision_differences(actual.info, reference.info), *remarks_on_devices(budget)]
    result.remarks += [*remarks_on(budget, dropped), *dict.fromkeys(counterparts.remarks)]
    for label, run in (("actual", actual), ("reference", reference)):
        for _, text in itertools.islice(faults_of_compiler(run), 1):
            is_told = result.first and result.first.reason and text in result.first.reason.text
            result.remarks[:0] = [] if is_told else [f"in the {label} run, {text}"]
    result.notes = [*notes_on(ours, pairing, blame.pairs, budget.precision.widened), *notes]
    result.unmatched = list(unmatched(ours, theirs, links, pairing))
    result.is_across_runtimes, result.sides = not share_a_runtime(ours, theirs), {None: (ours, theirs)}
    result.environment = environment_differences(actual.info, reference.info)
    result.environment += implementation_differences((each.ours, each.theirs) for each in links)
    in_parts = None if result.same else _first_step_beyond_sketches(ours, theirs, counterparts.matches)
    if in_parts is not None and not (result.first and result.first.actual_record.step < in_parts):
        result.give_up(
            "the runs' inputs differ in size, and sketches cannot compare a tensor with a part of one"
        )
    if missing and is_engine_against_graph(
        theirs, ours
    ):  # untraced code has read what seem to be its results
        result.first, result.results = None, []
        result.incomplete = ["the reference is an engine of which only some calls were traced; give it first"]
    return result
