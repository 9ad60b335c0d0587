"""Pairs that differ because they never were the same quantity, as the tensors computed from them show."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from dbgext.runs.kinds import Kind
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.pairing.regions import Regions
from dbgext.verdict.side import Side, size_of, walk

ANOTHER_WAY = "a step that the other side does differently"
UNUSED_SEED = "a random number that no operator uses"

_FAR_MORE = 30  # no operator shrinks both the relative and the absolute error by as much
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
    is_relative = later.measured.error * _FAR_MORE < wrong.measured.error
    return is_relative and later.metrics.rms_error * _FAR_MORE < wrong.metrics.rms_error


def _is_unused_seed(judged: Judged, ours: Side) -> bool:
    if (
        judged.measured.dtype.eps
        or size_of(judged.ours) != 1
        or ours.kind(ours.original(judged.ours)) is not Kind.RANDOM
    ):
        return False
    return not walk(judged.ours, ours.children, lambda each: not ours.moves(each), _MOST_VISITED)[0]


def false_pairs(pairs: Sequence[Judged], ours: Side, theirs: Side) -> dict[tuple[int, int], str]:
    """The keys of their links, each with its reason."""
    found: dict[tuple[int, int], str] = {}
    if all(each.same for each in pairs):
        return found
    regions, prober = (
        Regions(ours, theirs, [each.measured.link for each in pairs]),
        Prober(ours.run, theirs.run),
    )
    # For each paired tensor, the nearest pairs from it on that are evidence: itself, unless it is false.
    evidence: dict[int, list[Judged]] = collections.defaultdict(list)
    outputs = {ours.original(each).seq for each in ours.outputs}
    for judged in reversed(pairs):
        link = judged.measured.link
        if judged.same and _shows_agreement(judged):
            evidence[link.ours.seq].append(judged)
            continue
        later = list({each: None for record in regions.after(link) for each in evidence[record.seq]})[
            :_MOST_VISITED
        ]
        if not judged.same and _is_unused_seed(judged, ours):
            found[link.key] = UNUSED_SEED
        elif not judged.same and later and not link.is_mapped and link.ours.seq not in outputs:
            all_agree = all(each.same for each in later)
            if link.is_firm:
                is_false = all_agree and (
                    ours.moves(link.ours) or prober.are_shuffled(link.ours, link.theirs)
                )
                is_false &= ours.kind(link.ours) is not Kind.CAST
            else:
                is_false = all(each.same or _is_far_smaller(each, judged) for each in later)
            found.update({link.key: ANOTHER_WAY} if is_false else {})
        evidence[link.ours.seq] += later if judged.same or link.key in found else [judged]
    return found
