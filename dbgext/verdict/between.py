"""The first pair that fails may have inherited its error from an operator that has no pair."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Optional

from dbgext.runs.record import Record
from dbgext.verdict.operators import ACTIVATIONS, EPILOGUES, MOVES, family_of, says_fused
from dbgext.verdict.side import Side, is_move
from dbgext.verdict.trial import Trial

TryPair = Callable[[Record, Record, Trial], Optional[Trial]]

_FAULTS_OF_A_COPY = ("precision", "nonfinite", "layout", "zeroed")
_LIKELY_SOURCES = 4


def _unpaired_before(side: Side, record: Record, paired: Iterable[Record]) -> list[Record]:
    start = max((other.seq for other in paired if other.seq < record.seq), default=-1)
    return [other for other in side.subjects if start < other.seq < record.seq]


def _faulty_copy(unpaired: Sequence[Record], recent: Sequence[Trial], try_pair: TryPair) -> Trial | None:
    """An inserted cast or reorder has no counterpart, but should equal a tensor that came before it."""
    for record in unpaired:
        if family_of(record.op) != "copy" or not (record.dtype or "").startswith(("float", "bfloat")):
            continue
        sources = [
            trial for trial in recent if trial.dtype.eps and trial.pair.actual_record.shape == record.shape
        ]
        tried = [
            trial for source in sources if (trial := try_pair(record, source.pair.reference_record, source))
        ]
        if tried and not any(trial.pair.same for trial in tried):
            nearest = min(tried, key=lambda trial: trial.metrics.relative_l2 if trial.metrics else 1.0)
            if nearest.diagnose().cause in _FAULTS_OF_A_COPY:
                nearest.pair.remarks.append(
                    "only the actual run has this operator, which should change nothing"
                )
                return nearest
    return None


def _lost_activation(
    unpaired: Sequence[Record], before: Trial, trials: Sequence[Trial], try_pair: TryPair
) -> Trial | None:
    """A fused operator that skips its activation equals the tensor before the one that it should."""
    op, shape = before.pair.op, before.pair.reference_record.shape
    fuses = says_fused(op) or any(
        family_of(trial.pair.op) == family_of(op) and family_of(trial.pair.reference_record.op) in ACTIVATIONS
        for trial in trials
    )
    epilogue = itertools.takewhile(lambda record: family_of(record.op) in EPILOGUES | MOVES, unpaired)
    lost = [record for record in epilogue if family_of(record.op) in ACTIVATIONS and record.shape == shape]
    if not (fuses and lost) or ACTIVATIONS & {family_of(op), family_of(before.pair.reference_record.op)}:
        return None
    trial = try_pair(before.pair.actual_record, lost[0], before)
    if trial is None or trial.pair.same:
        return None
    trial.pair.remarks.append(f"it equals '{before.pair.reference}', as if '{lost[0].name}' were skipped")
    return trial


def look_between_pairs(trials: list[Trial], ours: Side, theirs: Side, try_pair: TryPair) -> None:
    """Move the blame to an earlier operator if that can be shown; otherwise name the candidates."""
    place = next((place for place, trial in enumerate(trials) if not trial.pair.same), None)
    if place is None or (pair := trials[place].pair).inputs_agreed:
        return
    our_gap = _unpaired_before(ours, pair.actual_record, (trial.pair.actual_record for trial in trials))
    their_gap = _unpaired_before(
        theirs, pair.reference_record, (trial.pair.reference_record for trial in trials)
    )
    suspects = [record for record in our_gap if not is_move(record) and record.role == "output"]
    if copy := _faulty_copy(our_gap, trials[:place][::-1][:_LIKELY_SOURCES], try_pair):
        trials.insert(place, copy)
    elif suspects:
        names = ", ".join(f"'{record.name}'" for record in suspects[-3:])
        more = f" and {len(suspects) - 3:,} more" if len(suspects) > 3 else ""
        pair.remarks.append(f"the fault may lie just before it, in the unpaired {names}{more}")
        if poisoned := next((record for record in suspects if record.nan), None):
            pair.remarks.append(f"'{poisoned.name}' already holds {poisoned.nan:,} NaN")
    elif place and (fused := _lost_activation(their_gap, trials[place - 1], trials, try_pair)):
        trials[place - 1] = fused
