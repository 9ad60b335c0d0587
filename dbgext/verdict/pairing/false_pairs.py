"""Pairs that differ because they never were the same quantity, as the tensors computed from them show."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from dbgext.runs.kinds import Kind
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.links import OUTSIDE_THE_MODEL
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.pairing.regions import Regions
from dbgext.verdict.side import Side, size_of, walk

ANOTHER_WAY = "a step that the other side does differently"
UNUSED_SEED = "a random number that no operator uses"

_FAR_MORE = 30  # no operator shrinks both the relative and the absolute error by as much
_STEADY = 4  # rounding seldom multiplies an error by more between two pairs
_UNRELATED = 0.7  # a relative L2 error
_MOST_VISITED = 256


def _shows_agreement(judged: Judged) -> bool:
    """An arg max or a constant also agrees after a fault."""
    metrics = judged.metrics
    return metrics is not None and metrics.lowest < metrics.highest and judged.measured.dtype.eps > 0


def _is_far_smaller(later: Judged, wrong: Judged) -> bool:
    if (
        not (later.metrics and wrong.metrics and wrong.measured.dtype.eps)
        or wrong.metrics.nonfinite_mismatches
    ):
        return False
    # An activation that saturates shrinks any error to about that of unrelated values.
    is_relative = later.measured.error * _FAR_MORE < min(wrong.measured.error, 2 * _UNRELATED)
    return is_relative and later.metrics.rms_error * _FAR_MORE < wrong.metrics.rms_error


def _is_unused_seed(judged: Judged, ours: Side) -> bool:
    if (
        judged.measured.dtype.eps
        or size_of(judged.ours) != 1
        or ours.kind(ours.original(judged.ours)) is not Kind.RANDOM
    ):
        return False
    return not walk(judged.ours, ours.children, lambda each: not ours.moves(each), _MOST_VISITED)[0]


def _is_untouched(later: Judged, wrong: Judged) -> bool:
    """Whether a later pair shows that the wrong one's error did not reach it. Passing alone does not."""
    allowed = later.allowed
    is_as_before = later.measured.error <= _STEADY * max(allowed.error_before, allowed.dtype.eps)
    return (later.same and is_as_before) or _is_far_smaller(later, wrong)


def _is_another_way(judged: Judged, later: Sequence[Judged], ours: Side, prober: Prober) -> bool:
    link = judged.measured.link
    if link.is_firm:
        if not all(each.same for each in later) or ours.kind(link.ours) is Kind.CAST:
            return False
        return (
            link.arrangement is None or ours.moves(link.ours) or prober.are_shuffled(link.ours, link.theirs)
        )
    if judged.measured.error > _UNRELATED:  # its first reader would show that, whatever goes wrong further on
        later = [min(later, key=lambda each: each.ours.seq)]
    return all(_is_untouched(each, judged) for each in later)


def false_pairs(
    pairs: Sequence[Judged], ours: Side, theirs: Side, is_strict: bool
) -> dict[tuple[int, int], str]:
    """The keys of their links, each with its reason. With `is_strict`, what is outside the model counts."""
    found: dict[tuple[int, int], str] = {}
    if all(each.same for each in pairs):
        return found
    regions = Regions(ours, theirs, [each.measured.link for each in pairs])
    prober = Prober(ours.run, theirs.run)
    # For each paired tensor, the nearest pairs from it on that are evidence: itself, unless it is false.
    evidence: dict[int, list[Judged]] = collections.defaultdict(list)
    outputs = {ours.original(each).seq for each in ours.outputs}
    for judged in reversed(pairs):
        link, seq = judged.measured.link, judged.ours.seq
        if judged.same and _shows_agreement(judged):
            evidence[seq].append(judged)
            continue
        after = {each: None for record in regions.after(link) for each in evidence[record.seq]}
        later = list(after)[:_MOST_VISITED]
        if not (judged.same or link.is_mapped or seq in outputs):
            is_outside = seq not in ours.in_the_model or link.theirs.seq not in theirs.in_the_model
            if _is_unused_seed(judged, ours):
                found[link.key] = UNUSED_SEED
            elif is_outside and not (is_strict or judged.measured.dtype.eps):
                found[link.key] = OUTSIDE_THE_MODEL
            elif later and _is_another_way(judged, later, ours, prober):
                found[link.key] = ANOTHER_WAY
        evidence[seq] += later if judged.same or link.key in found else [judged]
    return found
