"""Telling a model that runs in a narrow type from a stray cast in a wide one."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence

import numpy as np

from dbgext.numerics.causes.values import narrower_type
from dbgext.numerics.derived import box_around
from dbgext.numerics.metrics import coarser
from dbgext.numerics.tolerance import rounding_of
from dbgext.tensor.dtypes import DType
from dbgext.verdict.operators import MOVES, family_of
from dbgext.verdict.side import Side
from dbgext.verdict.trial import Trial, dtype_of

_PASSES_VALUES_ON = MOVES | {"relu", "pool", "input"}
_MOST_SAMPLED = 24


def _finer(trial: Trial) -> DType:
    first, second = trial.pair.result.actual_dtype, trial.pair.result.reference_dtype
    return first if 0 < first.eps <= second.eps or not second.eps else second


def _computes(trial: Trial) -> bool:
    return family_of(trial.pair.op) not in _PASSES_VALUES_ON


def _is_deliberate(narrow: Sequence[bool]) -> bool:
    """Mixed precision enters the narrow type again and again, or stays in it."""
    entries = sum(now and not before for before, now in zip([False, *narrow], narrow))
    return entries >= 3 or sum(narrow) >= max(len(narrow) / 3, 2 if len(narrow) > 2 else 1)


def _is_beyond_rounding(trial: Trial) -> bool:
    metrics = trial.metrics
    result = trial.pair.result
    is_real = result.actual_dtype.kind == result.reference_dtype.kind == "float"
    if trial.pair.basis != "values" or not metrics or not metrics.actual_norm or not is_real:
        return False
    return metrics.relative_l2 > rounding_of(trial.dtype).fresh.level


def _widened_type(trial: Trial) -> DType | None:
    """The narrow type that one side's values fit exactly, although its file says otherwise."""
    actual, reference = trial.pair.open()
    box = box_around(actual.shape, [0] * len(actual.shape), 4096)
    with np.errstate(all="ignore"):
        ours, theirs = (
            np.nan_to_num(side.read(box).astype(float), posinf=0, neginf=0) for side in (actual, reference)
        )
        return narrower_type(ours, theirs, trial.dtype) or narrower_type(theirs, ours, trial.dtype)


def _widened_throughout(computed: Sequence[Trial]) -> DType | None:
    """NumPy has no bfloat16, so such runs are often saved as float32. A stray cast marks few tensors."""
    sampled = list(itertools.islice(filter(_is_beyond_rounding, computed), _MOST_SAMPLED))
    counts = collections.Counter(filter(None, map(_widened_type, sampled)))
    for dtype, count in counts.most_common(1):
        if count >= max(3, len(sampled) / 3):
            return dtype
    return None


def _first_use(side: Side, dtype: DType) -> float:
    return next((record.seq for record in side.subjects if dtype_of(record) == dtype), np.inf)


def settle_precision(trials: Sequence[Trial], ours: Side, theirs: Side) -> list[str]:
    """Set the type that each pair is judged by, and return what the user should know about it."""
    floats = [trial for trial in trials if trial.dtype.eps]
    computed = list(filter(_computes, floats)) or floats
    if widened := _widened_throughout(computed):
        for trial in floats:
            trial.dtype = coarser(trial.dtype, widened)
        return [f"one side's values are exact in {widened}, so the runs were judged at that precision"]
    notes = []
    for dtype in sorted(
        {trial.dtype for trial in floats if trial.dtype.eps > _finer(trial).eps}, key=lambda t: t.eps
    ):
        if not _is_deliberate([trial.dtype.eps >= dtype.eps for trial in computed]):
            for trial in floats:
                if trial.dtype == dtype:
                    trial.dtype = _finer(trial)
            continue
        starts = _first_use(ours, dtype), _first_use(theirs, dtype)
        for trial in floats:  # a wide tensor computed from narrow ones is no more exact than they are
            if trial.pair.actual_record.seq >= starts[0] or trial.pair.reference_record.seq >= starts[1]:
                trial.dtype = coarser(trial.dtype, dtype)
        notes = [f"one side computes in {dtype}, so the runs were judged at that precision"]
    return notes
