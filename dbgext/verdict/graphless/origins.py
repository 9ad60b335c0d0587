"""Telling a new error from an inherited one by its size alone."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dbgext.verdict.result import INHERITED, ORIGIN, Pair

_JUMP = 10.0  # an error that grows this much in one operator is a new one


def _peak(pair: Pair) -> float:
    metrics = pair.result.metrics
    return (
        metrics.abs_error / metrics.scale if metrics and metrics.scale and pair.error < math.inf else math.inf
    )


def label_origins(pairs: Sequence[Pair]) -> None:
    """Mark each failing pair as an origin or as inherited. Recorded inputs settle it; else the size does."""
    noise = error = peak = 0.0
    step = None
    for pair in pairs:
        if pair.same:
            if step is not None and pair.actual_record.step != step:
                error = peak = 0.0  # a step that starts well starts afresh
            noise = noise if pair.excuse else pair.error or noise
        else:
            is_jump = pair.error > _JUMP * error and _peak(pair) > _JUMP * peak
            pair.status = ORIGIN if pair.inputs_agreed or is_jump or not error else INHERITED
            pair.error_before = (
                max(given.error for given in pair.inputs) if pair.inputs_agreed else error or noise
            )
            if not pair.actual_record.replaced:  # or else nothing could inherit it
                error, peak = max(error, pair.error), max(peak, _peak(pair))
        step = pair.actual_record.step
