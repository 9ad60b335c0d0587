"""Inquiry: what is known about one origin. Finding: why it is wrong."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dbgext.runs.record import Record
from dbgext.verdict.blame.arguments import is_one_operator
from dbgext.verdict.blame.budget import Budget
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.replaying import Edit, Replay
from dbgext.verdict.blame.stretches import Half
from dbgext.verdict.result import Reason
from dbgext.verdict.side import size_of


class Finding(NamedTuple):
    reason: Reason | None
    culprit: Record | None = None  # the actual run's operator, if that is not the pair's own
    remarks: tuple[str, ...] = ()
    shown_by: Judged | None = None  # an earlier pair, if the error began there
    their_culprit: Record | None = None  # the reference's operator, if that is not the pair's own


class Inquiry:
    def __init__(self, judged: Judged, budget: Budget) -> None:
        self.judged, self.budget, self.ours, self.theirs = judged, budget, budget.ours, budget.theirs
        self.stretch = budget.stretches.of(judged.measured.link)
        self.anchors = [budget.by_ours[each.seq][-1] for each in self.stretch.ours.anchors]
        self.is_whole = not any(each.measured.link.is_part for each in (judged, *self.anchors))
        self.is_one_operator = is_one_operator(self.ours, self.theirs, judged.ours, judged.theirs)
        read = {self.theirs.original(each.theirs).seq for each in self.anchors}
        # Each half reads the partners of what the other reads.
        self.reads_the_same = read == {self.theirs.original(each).seq for each in self.stretch.theirs.anchors}
        # Each run computes it in one operator, from tensors that correspond.
        self.is_direct = self.reads_the_same and max(len(half.computed) for half in self.stretch[:2]) <= 1

    @functools.cached_property
    def replay(self) -> Replay | None:
        return self.budget.replay(self.judged, self.stretch)

    def is_explained_by(self, edit: Edit) -> bool:
        return self.replay is not None and self.replay.is_explained_by(edit)

    def is_mended_by(self, edit: Edit) -> bool:
        return self.replay is not None and self.replay.is_mended_by(edit)

    def _operands(self, half: Half, side: int) -> list[object]:
        """Return the shape of each input of a half's last operator, and which of the anchors it is."""
        places = {each.measured.link.key[side]: place for place, each in enumerate(self.anchors)}
        given = half.side.given(half.records[0])
        return [(each.shape, [places.get(seq) for seq in each.producers if seq in places]) for each in given]

    @functools.cached_property
    def inputs_agreed(self) -> bool:
        """Whether every input and weight was compared, whole, and agrees."""
        ours, theirs, is_open = self.stretch
        if is_open or not (self.reads_the_same and ours.anchors) or len(ours.records + theirs.records) > 2:
            return False
        is_seen = all(
            each.is_close and not each.is_shuffled and each.measured.is_whole for each in self.anchors
        )
        large = [[each for _, each in half.weights if size_of(each) > 1] for half in (ours, theirs)]
        hashes = [sorted(each.hash or "" for each in some) for some in large]
        is_read_alike = not self.is_one_operator or self._operands(ours, 0) == self._operands(theirs, 1)
        return self.is_whole and is_seen and is_read_alike and hashes[0] == hashes[1] and all(hashes[0])
