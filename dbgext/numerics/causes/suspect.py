"""A pair of tensors that differ, and the test that every explanation has to pass."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

import numpy as np

from dbgext.numerics.causes.regions import ErrorMap, map_errors
from dbgext.numerics.derived import box_around
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.tolerance import Allowance, Tolerance
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor

_SAMPLE_ELEMENTS = 1 << 18

# Advice that two tensors alone give, and that a run's graph may overrule.
UNRELATED = "the values are unrelated: check that both sides had the same input and weights"
APPROXIMATE = "an approximate function, a different epsilon or a narrower type in the operator would do this"


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    evidence: tuple[str, ...] = ()


@dataclass
class Suspect:
    actual: Tensor
    reference: Tensor
    metrics: Metrics
    allowance: Allowance  # the noise that would be there without the fault
    tolerance: Tolerance  # separates wrong elements from that noise

    @property
    def dtype(self) -> DType:
        return coarser(self.actual.dtype, self.reference.dtype)

    @property
    def is_complex(self) -> bool:
        return "complex" in (self.actual.dtype.kind, self.reference.dtype.kind)

    @functools.cached_property
    def errors(self) -> ErrorMap:
        return map_errors(self.actual, self.reference, self.metrics, self.tolerance)

    def sample(self, whole_axis: int | None = None) -> tuple[Array, Array]:
        """Both sides around the worst element, with 0 where either is not finite or is a mask."""
        worst = self.metrics.max_abs.at if self.metrics.max_abs else (0,) * len(self.actual.shape)
        box = box_around(self.actual.shape, worst, _SAMPLE_ELEMENTS, whole_axis)
        wide = np.complex128 if self.is_complex else np.float64
        ours, theirs = self.actual.read(box).astype(wide), self.reference.read(box).astype(wide)
        kept = np.isfinite(ours) & np.isfinite(theirs)
        if self.metrics.mask is not None:
            kept &= theirs > 0.98 * self.metrics.mask
        return np.where(kept, ours, 0), np.where(kept, theirs, 0)

    def is_explained_by(self, prediction: Tensor, actual: Tensor | None = None, slack: float = 0.0) -> bool:
        """Whether only noise is left between the actual values and a prediction of them."""
        actual = actual or self.actual
        left = measure(actual, prediction)
        if left.nonfinite_mismatches or left.error_norm > self.metrics.error_norm / 3:
            return False
        own = Tolerance.default(self.allowance, self.dtype, left)
        atol = max(own.atol, self.tolerance.atol, slack)
        noise = self.allowance.level * max(left.reference_norm, self.metrics.reference_norm)
        if self.tolerance.relative_l2 and left.error_norm > noise:
            return False
        return not replace(self.tolerance, atol=atol).count_outside(actual, prediction, left)
