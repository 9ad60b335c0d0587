"""Pairs that differ because they never were the same quantity.

Frameworks split one computation into different steps. If the two runs agree again straight
afterwards, and nothing but position spoke for a pair, it is no evidence of a fault.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from dbgext.runs.record import Record
from dbgext.verdict.operators import family_of
from dbgext.verdict.side import Side, is_move
from dbgext.verdict.trial import Trial

OTHER_VIEW = "a view that the other side shapes differently"
_LONGEST_DETOUR = 4  # computed pairs


def _shows_agreement(trial: Trial) -> bool:
    """An arg max or a constant also agrees after a fault."""
    metrics, pair = trial.metrics, trial.pair
    is_varied = metrics is not None and metrics.lowest < metrics.highest and pair.result.actual_dtype.eps > 0
    return pair.same and is_varied and not is_move(pair.actual_record)


def _detour_end(trials: Sequence[Trial], start: int) -> int | None:
    step, wrong = trials[start].pair.actual_record.step, 0
    for place in range(start, len(trials)):
        pair = trials[place].pair
        wrong += not (pair.same or is_move(pair.actual_record))
        if wrong > _LONGEST_DETOUR or pair.actual_record.step != step:
            break
        if _shows_agreement(trials[place]):
            return place
    return None


def _is_doubtful(trial: Trial) -> bool:
    if trial.is_firm:
        return False
    cause, pair = trial.diagnose().cause, trial.pair
    if cause in ("scale", "layout", "channel-order"):
        # Traced operators may apply a factor, a bias or a transpose at another moment.
        return pair.actual_record.call is not None and pair.reference_record.call is not None
    is_related = pair.basis == "values" and trial.metrics is not None and trial.metrics.cosine > 0.9
    return cause == "shape" or (cause == "unknown" and not is_related)


def _ops_after(side: Side, record: Record) -> list[str]:
    later = (other.op for other in side.subjects if other.seq > record.seq and other.role == "output")
    return list(itertools.islice(later, _LONGEST_DETOUR))


def _other_indices(trials: Sequence[Trial], ours: Side, theirs: Side) -> list[int]:
    """Another algorithm may keep a cache in another order, and be given other indices into it."""
    place = next((place for place, trial in enumerate(trials[:-1]) if trial.metrics is None), 0)
    before, trial, after = trials[place - 1], trials[place], trials[min(place + 1, len(trials) - 1)]
    pair = trial.pair
    is_index = pair.op == "input" and not trial.dtype.eps and before.pair.op != "input"
    if not (place and is_index and after.metrics and after.pair.op != "input"):
        return []
    if _ops_after(ours, pair.actual_record) == _ops_after(theirs, pair.reference_record):
        return []
    return [n for n, other in enumerate(trials) if other.metrics is None and other.pair.actual == pair.actual]


def false_pairs(trials: Sequence[Trial], ours: Side, theirs: Side) -> dict[int, str]:
    """The places of such pairs, each with its reason."""
    found = dict.fromkeys(_other_indices(trials, ours, theirs), "indices for another algorithm")
    end: int | None = -1
    for place, trial in enumerate(trials):
        if trial.pair.same or place in found:
            continue
        if end is not None and place > end:
            end = _detour_end(trials, place)
        record = trial.pair.actual_record
        if end is None:
            break
        if family_of(record.op) == "view" and ours.has_uninitialized_before(record) and trial.metrics:
            found[place] = "may be a view of uninitialised memory"
        elif _is_doubtful(trial):
            found[place] = "a step that the other side does differently"
        else:
            break
    # Nothing agrees after a fault, but a view that only position paired still shows no second one.
    wrong = [place for place, trial in enumerate(trials) if not (trial.pair.same or place in found)]
    for place in wrong[1:]:
        trial = trials[place]
        if trial.metrics is None and not trial.is_firm and is_move(trial.pair.actual_record):
            found[place] = OTHER_VIEW
    return found
