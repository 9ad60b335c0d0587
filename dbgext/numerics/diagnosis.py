"""Naming the cause of a difference. "unknown" is better than a wrong guess."""

from __future__ import annotations

import numpy as np

from dbgext.numerics.causes import channels, layout, values
from dbgext.numerics.causes.suspect import UNRELATED, Diagnosis, Suspect
from dbgext.numerics.derived import loaded
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.tolerance import Allowance, Tolerance
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor

# Where two fit, the earlier one says more.
_HYPOTHESES = (
    values.nonfinite,
    layout.wrong_layout,
    channels.wrong_channel_order,
    values.saturated,
    values.zeroed,
    values.rounded,
    values.quantised,
    layout.shuffled,
    values.narrowly_localized,
    channels.wrong_scale,
    values.approximate,
    values.localized,
)


def _unknown(suspect: Suspect) -> Diagnosis:
    share = f"{suspect.errors.count:,} of {counted(suspect.metrics.size, 'element')}"
    evidence = [f"no reordering, scale or clipping explains it; wrong: {share}", *suspect.errors.where()]
    if suspect.metrics.size >= 64 and abs(suspect.metrics.cosine) < 0.2:
        evidence.append(UNRELATED)
    return Diagnosis("unknown", tuple(evidence))


def diagnose(
    actual: Tensor,
    reference: Tensor,
    metrics: Metrics | None,
    allowance: Allowance,
    applied: Tolerance | None,
    dtype: DType,
) -> Diagnosis:
    """`allowance` is the noise to expect in `dtype`, and `applied` the tolerance that the pair failed."""
    actual, reference = loaded(actual), loaded(reference)
    with np.errstate(all="ignore"):
        if metrics is None or applied is None:
            return layout.wrong_shape(actual, reference, allowance)
        noise = Tolerance.default(allowance, dtype, metrics)
        if applied != noise and noise.accepts(metrics, noise.count_outside(actual, reference, metrics)):
            return Diagnosis("precision", ("the error is ordinary rounding, which the default would accept",))
        if applied.is_elementwise and (applied.atol > noise.atol or applied.rtol > noise.rtol):
            noise = Tolerance(max(applied.atol, noise.atol), max(applied.rtol, noise.rtol))
        suspect = Suspect(actual, reference, metrics, allowance, noise)
        return next(filter(None, (hypothesis(suspect) for hypothesis in _HYPOTHESES)), None) or _unknown(
            suspect
        )
