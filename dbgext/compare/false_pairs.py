"""Pairs that differ because they never were the same quantity.

Frameworks split one computation into different steps. If the two runs agree again straight
afterwards, and nothing but position spoke for a pair, it is no evidence of a fault.
"""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.compare.operators import family_of
from dbgext.compare.side import Side, is_move
from dbgext.compare.trial import Trial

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


def false_pairs(trials: Sequence[Trial], ours: Side) -> dict[int, str]:
    """The places of such pairs before the first real fault, each with its reason."""
    found: dict[int, str] = {}
    end: int | None = -1
    for place, trial in enumerate(trials):
        if trial.pair.same:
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
    return found
