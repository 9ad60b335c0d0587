"""Elements whose operands are nearly zero, so that rounding may change them by much."""

from __future__ import annotations

import numpy as np

from dbgext.numerics.metrics import comparable_tiles
from dbgext.support.wording import counted
from dbgext.verdict.blame.judged import Judged

_UNSTABLE = 16  # times a tensor's own relative error
_LOST = 0.1  # an element with this relative error is unstable whatever its tensor's is
_MOST_GAIN = 4  # on an element's relative error; a square doubles it, and a quotient adds two


def _unstable_above(level: float) -> float:
    """In a tensor that holds only rounding, even an element that agrees does so by luck."""
    return 0.0 if level > _LOST else min(_UNSTABLE * level, _LOST)


def unstable_elements(judged: Judged) -> str | None:
    """The excuse, if an elementwise result is wrong only where, and as far as, an input has lost its digits.

    A quotient of two gradients that are only rounding is such a place, and so is a relu's slope at zero.
    """
    measured, metrics, tolerance = judged.measured, judged.measured.metrics, judged.result.tolerance
    if measured.basis != "values" or not (metrics and tolerance and tolerance.relative_l2):
        return None
    inputs = (each.measured for each, _ in judged.sources)
    noisy = [each for each in inputs if each.has_values and each.metrics and each.metrics.error_norm]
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
    if count and squares**0.5 <= tolerance.relative_l2:
        return f"in {counted(count, 'element')} an input is so near zero that it holds only rounding"
    return None
