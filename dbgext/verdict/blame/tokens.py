"""Which token of a sequence is the first to be wrong."""

from __future__ import annotations

import math

import numpy as np

from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.verdict.measuring import row_norms
from dbgext.verdict.result import Pair
from dbgext.verdict.side import Side, dtype_of

_MOST_ROWS = 1 << 20
_CLEARLY = 2  # times the error that the whole tensor was allowed


def _tokens_of(side: Side, step: int) -> Record | None:
    """A step's first input, if it holds indices."""
    given = next((each for each in side.steps.get(step, ()) if each.op == "input"), None)
    return (
        given
        if given and given.shape and dtype_of(given).kind in ("int", "uint") and (given.max or 0) > 1
        else None
    )


def errors_by_token(pair: Pair, ours: Side, theirs: Side) -> tuple[int, Array] | None:
    """The position of the pair's first token and each token's relative L2 error, if it has tokens."""
    metrics, cut = (
        pair.result.metrics,
        pair.arrangement and (pair.arrangement.their_cut or pair.arrangement.our_cut),
    )
    is_ours_whole = not (pair.arrangement and pair.arrangement.their_cut)
    side, record = (ours, pair.measured_record) if is_ours_whole else (theirs, pair.reference_record)
    tokens = _tokens_of(side, record.step)
    if not (tokens and tokens.shape and record.shape and metrics) or pair.basis != "values":
        return None
    axes = [axis for axis, size in enumerate(record.shape[:-1]) if size == tokens.shape[-1] > 1]
    if not axes or (pair.arrangement and pair.arrangement.is_sorted):
        return None
    is_cut = cut and pair.arrangement and not pair.arrangement.unmerged
    start, stop = cut[axes[-1]] if cut and is_cut else (0, tokens.shape[-1])
    actual, reference = pair.open()
    own = [axis for axis, size in enumerate(actual.shape[:-1]) if size == stop - start]
    if stop - start == 1:
        return start, np.array([metrics.relative_l2])
    if not own or math.prod(actual.shape[:-1]) > _MOST_ROWS:
        return None
    others = tuple(axis for axis in range(len(actual.shape) - 1) if axis != own[-1])
    errors, sizes = (
        np.sqrt(np.square(each).sum(axis=others)) for each in row_norms(actual, reference, metrics)
    )
    return start, errors / np.maximum(sizes, 1e-30)


def are_wrong(pair: Pair, errors: Array) -> Array:
    """Which of the errors by token stand out, in a pair that is wrong."""
    level = pair.allowed.allowance.level if pair.allowed else 0.0
    return np.asarray(errors > min(_CLEARLY * level, errors.max() / _CLEARLY))


def first_wrong_token(pair: Pair, ours: Side, theirs: Side) -> int | None:
    """Its position, counted from 0."""
    found = errors_by_token(pair, ours, theirs) if pair.allowed else None
    if found is None:
        return None
    start, errors = found
    wrong = np.flatnonzero(are_wrong(pair, errors))
    return start + int(wrong[0]) if len(wrong) else None
