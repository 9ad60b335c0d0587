"""Telling a new error from an inherited one by its size alone, for pairs that a vendor's own rule judged."""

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
    """Mark each failing pair as an origin or as inherited."""
    noise = error = peak = 0.0
    for pair in pairs:
        if pair.same:
            noise = pair.error or noise
        else:
            is_jump = pair.error > _JUMP * error and _peak(pair) > _JUMP * peak
            pair.status = ORIGIN if is_jump or not error else INHERITED
            pair.error_before = error or noise
            error, peak = max(error, pair.error), max(peak, _peak(pair))
