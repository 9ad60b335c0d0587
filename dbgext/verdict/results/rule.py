"""The rule: whether a result agrees with the reference's. Nothing can excuse one that does not."""

from __future__ import annotations

import math
from typing import NamedTuple

from dbgext.runs.graph import Result
from dbgext.tensor.dtypes import DType
from dbgext.verdict.measuring import Measured

# The most relative L2 error that rounding may leave in a result, by the largest epsilon that each is for.
_CEILINGS = ((1e-10, 1e-7), (1e-5, 1e-3), (2e-3, 0.04), (1e-2, 0.15), (math.inf, 0.3))


class Outcome(NamedTuple):
    """One of the reference's results, and how the actual run's compares. `error` is None if it has none."""

    kind: str
    name: str
    step: int
    agree: bool
    error: float | None = None
    allowed: float | None = None
    tensor: str | None = None  # the name of the actual run's record
    rank: int | None = None
    update: int | None = None  # of the actual run, for a gradient or an update


class Bound(NamedTuple):
    """What is known of the way to a result."""

    narrowest: DType  # the coarsest type that the programs were meant to round to
    level: float  # the error that the operators on the way explain, which may only lower the ceiling
    is_met: bool  # whether the result keeps to that, in each element too
    background: float = 0.0  # the norm of what it is a small part or a sum of, which its rounding follows
    noise: float = 0.0  # what the user's healthy run allows


def label_of(kind: str, name: str) -> str:
    """Return a text such as "gradient fc.weight" or "output[1]"."""
    return name if name.startswith(kind) else f"{kind} {name}"


def ceiling_of(dtype: DType) -> float:
    return next(ceiling for eps, ceiling in _CEILINGS if dtype.eps < eps)


def outcome_of(result: Result, name: str, measured: Measured, bound: Bound) -> Outcome:
    """Judge a result. Integers must be equal, and the user's own bar replaces the default."""
    metrics, error = measured.metrics, measured.error
    if measured.override:
        return Outcome(result.kind, name, result.step, bound.is_met, error, None, measured.ours.name)
    ceiling = ceiling_of(bound.narrowest) if measured.dtype.eps or measured.is_quantised else 0.0
    if metrics and metrics.reference_norm and measured.is_whole:
        ceiling *= max(bound.background / metrics.reference_norm, 1)
    ceiling = max(ceiling, bound.noise)
    agree = bound.is_met and error <= ceiling
    allowed = min(bound.level, ceiling)
    return Outcome(result.kind, name, result.step, agree, error, allowed, measured.ours.name)
