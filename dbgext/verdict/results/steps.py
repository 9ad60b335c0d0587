"""Which steps of two runs correspond, and whether the actual run was given all of the reference's input."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from dbgext.verdict.pairing.links import Pairing, Placement
from dbgext.verdict.pairing.parts import keep_in_step
from dbgext.verdict.side import Side, share_a_runtime

_LEAST_SHARE = 0.25  # of a step's tensors; fewer find twins in any step, as a mask or a table does


def corresponding_steps(ours: Side, theirs: Side, pairing: Pairing) -> dict[int, list[int]]:
    """Return, for each step of the reference, the actual run's steps that compute the same."""
    if keep_in_step(ours, theirs):
        return {step: [step] for step in theirs.steps}
    computed = (each for each in pairing.links if theirs.computes(each.theirs))
    votes = collections.Counter((each.theirs.step, each.ours.step) for each in computed)
    found, taken = collections.defaultdict(list), collections.Counter[int]()
    for (step, our_step), count in votes.most_common():
        size, own = (
            sum(map(side.computes, side.steps[at])) for side, at in ((theirs, step), (ours, our_step))
        )
        has_room = not taken[our_step] or own - taken[our_step] > size / 2  # as a compiled loop has
        if not share_a_runtime(ours, theirs) or (has_room and count >= _LEAST_SHARE * min(size, own)):
            found[step].append(our_step)
            taken[our_step] += size
    return {step: sorted(found[step]) for step in theirs.steps}


def covers_the_input(placements: Sequence[Placement]) -> bool:
    """Return whether the parts that the actual run's steps were given add up to the reference's input."""
    is_given = np.zeros(placements[0].link.theirs.shape or (), bool)
    for each in placements:
        cut = each.link.arrangement.their_cut if each.link.arrangement else None
        is_given[tuple(itertools.starmap(slice, cut or ()))] = True
    return bool(is_given.all())
