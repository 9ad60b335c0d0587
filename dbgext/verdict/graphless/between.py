"""The first pair that fails may have inherited its error from an operator that has no pair."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from dbgext.runs.record import Record
from dbgext.verdict.blame.suspects import Retry, Suspect
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.families import ACTIVATIONS, EPILOGUES, MOVES, family_of, says_fused
from dbgext.verdict.side import Side, is_move

_FAULTS_OF_A_COPY = ("precision", "nonfinite", "layout", "zeroed")
_LIKELY_SOURCES = 4


def _unpaired_before(side: Side, record: Record, paired: Iterable[Record]) -> list[Record]:
    start = max((other.seq for other in paired if other.seq < record.seq), default=-1)
    return [other for other in side.subjects if start < other.seq < record.seq]


def _faulty_copy(unpaired: Sequence[Record], recent: Sequence[Judged], retry: Retry) -> Suspect | None:
    """An inserted cast or reorder has no counterpart, but should equal a tensor that came before it."""
    for record in unpaired:
        if family_of(record.op) != "copy" or not (record.dtype or "").startswith(("float", "bfloat")):
            continue
        sources = [each for each in recent if each.allowed.dtype.eps and each.ours.shape == record.shape]
        tried = [judged for source in sources if (judged := retry(record, source.theirs, source))]
        if tried and not any(each.same for each in tried):
            nearest = min(tried, key=lambda each: each.metrics.relative_l2 if each.metrics else 1.0)
            if nearest.diagnosis().cause in _FAULTS_OF_A_COPY:
                return Suspect(
                    nearest, ("only the actual run has this operator, which should change nothing",)
                )
    return None


def _lost_activation(
    unpaired: Sequence[Record], before: Judged, pairs: Sequence[Judged], retry: Retry
) -> Suspect | None:
    """A fused operator that skips its activation equals the tensor before the one that it should."""
    op, shape = before.ours.op, before.theirs.shape
    fuses = says_fused(op) or any(
        family_of(each.ours.op) == family_of(op) and family_of(each.theirs.op) in ACTIVATIONS
        for each in pairs
    )
    epilogue = itertools.takewhile(lambda record: family_of(record.op) in EPILOGUES | MOVES, unpaired)
    lost = [record for record in epilogue if family_of(record.op) in ACTIVATIONS and record.shape == shape]
    if not (fuses and lost) or ACTIVATIONS & {family_of(op), family_of(before.theirs.op)}:
        return None
    judged = retry(before.ours, lost[0], before)
    if judged is None or judged.same:
        return None
    return Suspect(judged, (f"it equals '{before.theirs.name}', as if '{lost[0].name}' were skipped",))


def look_between_pairs(
    pairs: Sequence[Judged], place: int, ours: Side, theirs: Side, retry: Retry
) -> Suspect:
    """Move the blame to an earlier operator if that can be shown; otherwise name the candidates."""
    wrong = pairs[place]
    our_gap = _unpaired_before(ours, wrong.ours, (each.ours for each in pairs))
    their_gap = _unpaired_before(theirs, wrong.theirs, (each.theirs for each in pairs))
    if copy := _faulty_copy(our_gap, pairs[:place][::-1][:_LIKELY_SOURCES], retry):
        return copy
    if unpaired := [record for record in our_gap if not is_move(record) and record.role == "output"]:
        return Suspect(wrong, Suspect.remarks_on_unpaired(unpaired))
    return (_lost_activation(their_gap, pairs[place - 1], pairs, retry) if place else None) or Suspect(wrong)
