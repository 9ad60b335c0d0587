"""Other tools' pass rules, which let a few elements be wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from dbgext.numerics.metrics import paired_tiles
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor

_DEFAULT = 1e-3
_TINY = 1e-6
_MOST_LOST = 1000
_GROSS = 128  # times its tolerance, which no element may be


class Counts(NamedTuple):
    wrong: int
    lost: int  # zero here, and not in the reference
    passes: bool


class NamedRule(NamedTuple):
    apply: Callable[[Tensor, Tensor, float, float], Counts]
    has_one_threshold: bool

    def parameters(self, atol: float | None, rtol: float | None) -> tuple[float, float]:
        rtol = _DEFAULT if rtol is None else rtol
        return rtol if self.has_one_threshold else _DEFAULT if atol is None else atol, rtol


def _magnitudes(actual: Tensor, reference: Tensor) -> Iterator[tuple[Array, Array, Array]]:
    """Of each side and of their difference. Non-finite pairs are judged apart, and count as zeros."""
    working = np.result_type(actual.dtype.stored, reference.dtype.stored, np.float32)
    for _, ours, theirs in paired_tiles(actual, reference):
        is_finite = np.isfinite(ours) & np.isfinite(theirs)
        ours, theirs = (np.where(is_finite, side, 0).astype(working) for side in (ours, theirs))
        yield np.abs(ours), np.abs(theirs), np.abs(ours - theirs)


def _count(mask: Array) -> int:
    return int(np.count_nonzero(mask))


def _lost(ours: Array, theirs: Array) -> int:
    return _count((ours <= _TINY) & (theirs > _TINY))


def _pypto_0_1(actual: Tensor, reference: Tensor, _: float, threshold: float) -> Counts:
    wrong = lost = 0
    with np.errstate(all="ignore"):
        for ours, theirs, error in _magnitudes(actual, reference):
            ratio = np.where(theirs < _TINY, error >= _TINY, error / theirs)
            wrong += _count((error > threshold) & (ratio > threshold))
            lost += _lost(ours, theirs)
    return Counts(wrong, lost, wrong <= int(actual.size * threshold) and lost <= _MOST_LOST)


def _pypto_0_2(actual: Tensor, reference: Tensor, atol: float, rtol: float) -> Counts:
    wrong = lost = gross = nonzero = 0
    with np.errstate(all="ignore"):
        for ours, theirs, error in _magnitudes(actual, reference):
            allowed = (ours + theirs) * rtol / 2 + atol
            wrong, gross = wrong + _count(error > allowed), gross + _count(error > _GROSS * allowed)
            lost, nonzero = lost + _lost(ours, theirs), nonzero + _count(ours + theirs)
    allowance = int(nonzero * min(atol, rtol)) or min(16, math.isqrt(nonzero) // 2)
    return Counts(wrong, lost, wrong <= allowance and not gross)


RULES = {"pypto-0.1": NamedRule(_pypto_0_1, True), "pypto-0.2": NamedRule(_pypto_0_2, False)}
