"""Places where rounding may change a result by much: near ties, and operands that are nearly zero."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dbgext.numerics.metrics import comparable_tiles
from dbgext.support.wording import counted
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.measuring import Measured

_TIES_PER_NOISE = 50  # the share of decisions that tip, over the relative noise of what they compare
_MOST_TIPPED = 0.05
_UNSTABLE = 16  # times a tensor's own relative error
_LOST = 0.1  # an element with this relative error is unstable whatever its tensor's is
_MOST_GAIN = 4  # on an element's relative error; a square doubles it, and a quotient adds two


def tipped_ties(judged: Judged, noise: float) -> str | None:
    """The excuse, if this noise would tip as many results of a comparison, arg max or rounding."""
    metrics = judged.metrics
    flips = judged.result.outside if judged.measured.basis == "values" else 1
    expected = metrics.size * min(_TIES_PER_NOISE * noise, _MOST_TIPPED) if metrics else 0
    if flips and expected >= 0.01 and flips <= 1 + 3 * expected:
        return f"rounding tipped {counted(flips, 'near tie')} the other way"
    return None


def _unstable_above(level: float) -> float:
    """In a tensor that holds only rounding, even an element that agrees does so by luck."""
    return 0.0 if level > _LOST else min(_UNSTABLE * level, _LOST)


def unstable_elements(judged: Judged, inputs: Sequence[Measured]) -> str | None:
    """The excuse, if an elementwise result is wrong only where, and as far as, an input has lost its digits.

    A quotient of two gradients that are only rounding is such a place, and so is a relu's slope at zero.
    """
    measured, metrics, tolerance = judged.measured, judged.metrics, judged.result.tolerance
    if measured.basis != "values" or not (metrics and tolerance and tolerance.relative_l2):
        return None
    noisy = [each for each in inputs if each.basis == "values" and each.metrics and each.metrics.error_norm]
    if not noisy:
        return None
    actual, reference = measured.open()
    sources = [(*each.open(), _unstable_above(each.level)) for each in noisy]
    sources = [each for each in sources if each[0].shape == actual.shape]
    count, squares = 0, 0.0
    with np.errstate(all="ignore"):
        for box, ours, theirs in comparable_tiles(actual, reference, metrics) if sources else ():
            lost = np.zeros(ours.shape)
            for first, second, bar in sources:
                one, other = (np.atleast_1d(each.read(box)).astype(ours.dtype) for each in (first, second))
                relative = np.nan_to_num(np.abs(one - other) / np.maximum(np.abs(one), np.abs(other)))
                lost = np.maximum(lost, np.where(relative > bar, relative, 0))
            errors = np.abs(ours - theirs)
            is_explained = (lost > 0) & (errors <= _MOST_GAIN * lost * (np.abs(theirs) + metrics.loud_scale))
            if (tolerance.outside(ours, theirs) & ~is_explained).any():
                return None
            count += int(np.count_nonzero(is_explained & (errors > 0)))
            squares += float(np.square(errors[~is_explained] / (metrics.reference_norm or 1e-300)).sum())
    if count and squares <= tolerance.relative_l2**2:
        return f"in {counted(count, 'element')} an input is so near zero that it holds only rounding"
    return None
