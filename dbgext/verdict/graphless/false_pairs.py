"""Pairs that differ because they never were the same quantity.

Frameworks split one computation into different steps. If the two runs agree again straight
afterwards, and nothing but position spoke for a pair, it is no evidence of a fault.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dbgext.runs.record import Record
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.families import family_of
from dbgext.verdict.side import Side, is_move

OTHER_VIEW = "a view that the other side shapes differently"
_LONGEST_DETOUR = 4  # computed pairs


def _shows_agreement(pair: Judged) -> bool:
    """An arg max or a constant also agrees after a fault."""
    metrics = pair.metrics
    is_varied = metrics is not None and metrics.lowest < metrics.highest and pair.result.actual_dtype.eps > 0
    return pair.same and is_varied and not is_move(pair.ours)


def _detour_end(pairs: Sequence[Judged], start: int) -> int | None:
    step, wrong = pairs[start].ours.step, 0
    for place in range(start, len(pairs)):
        one = pairs[place]
        wrong += not (one.same or is_move(one.ours))
        if wrong > _LONGEST_DETOUR or one.ours.step != step:
            break
        if _shows_agreement(pairs[place]):
            return place
    return None


def _is_doubtful(pair: Judged) -> bool:
    if pair.measured.link.is_firm:
        return False
    cause = pair.diagnosis().cause
    if cause in ("scale", "layout", "channel-order"):
        # Traced operators may apply a factor, a bias or a transpose at another moment.
        return pair.ours.call is not None and pair.theirs.call is not None
    is_related = pair.measured.basis == "values" and pair.metrics is not None and pair.metrics.cosine > 0.9
    return cause == "shape" or (cause == "unknown" and not is_related)


def _ops_after(side: Side, record: Record) -> list[str]:
    later = (other.op for other in side.subjects if other.seq > record.seq and other.role == "output")
    return list(itertools.islice(later, _LONGEST_DETOUR))


def _other_indices(pairs: Sequence[Judged], ours: Side, theirs: Side) -> list[int]:
    """Another algorithm may keep a cache in another order, and be given other indices into it."""
    place = next((place for place, pair in enumerate(pairs[:-1]) if pair.metrics is None), 0)
    before, pair, after = pairs[place - 1], pairs[place], pairs[min(place + 1, len(pairs) - 1)]
    is_index = pair.ours.op == "input" and not pair.measured.dtype.eps and before.ours.op != "input"
    if not (place and is_index and after.metrics and after.ours.op != "input"):
        return []
    if _ops_after(ours, pair.ours) == _ops_after(theirs, pair.theirs):
        return []
    return [n for n, other in enumerate(pairs) if other.metrics is None and other.ours.name == pair.ours.name]


def false_pairs_in_order(pairs: Sequence[Judged], ours: Side, theirs: Side) -> dict[int, str]:
    """The places of such pairs, each with its reason."""
    found = dict.fromkeys(_other_indices(pairs, ours, theirs), "indices for another algorithm")
    end: int | None = -1
    for place, pair in enumerate(pairs):
        if pair.same or place in found:
            continue
        if end is not None and place > end:
            end = _detour_end(pairs, place)
        record = pair.ours
        if end is None:
            break
        if family_of(record.op) == "view" and ours.has_uninitialized_before(record) and pair.metrics:
            found[place] = "may be a view of uninitialised memory"
        elif _is_doubtful(pair):
            found[place] = "a step that the other side does differently"
        else:
            break
    # Nothing agrees after a fault, but a view that only position paired still shows no second one.
    wrong = [place for place, pair in enumerate(pairs) if not (pair.same or place in found)]
    for place in wrong[1:]:
        pair = pairs[place]
        if pair.metrics is None and not pair.measured.link.is_firm and is_move(pair.ours):
            found[place] = OTHER_VIEW
    return found
