"""How far two tensors may be apart and still be the same."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dbgext.numerics.metrics import Metrics, comparable_tiles
from dbgext.numerics.named_rules import RULES
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor


class Allowance(NamedTuple):
    """Errors that rounding explains, relative to the size of the values."""

    level: float  # for the tensor as a whole: its relative L2 error
    peak: float  # for one element: its error over its own size plus the tensor's scale


class Rounding(NamedTuple):
    """What rounding in one type can do."""

    fresh: Allowance  # the most that one operator adds to exact inputs
    growth: float  # the most that one operator multiplies its inputs' error by
    ceiling: float  # the most relative L2 error that any depth builds up


def rounding_of(dtype: DType) -> Rounding:
    """Wide types accumulate in their own precision, so long sums cost them many ULPs.

    Narrow types accumulate in float32 and round once, so they get few.
    """
    eps = dtype.eps
    if not eps:
        return Rounding(Allowance(0.0, 0.0), 1.0, 0.0)
    if eps < 1e-10:
        return Rounding(Allowance(4096 * eps, 8256 * eps), 16.0, 1e-6)
    if eps < 1e-5:
        return Rounding(Allowance(128 * eps, 192 * eps), 8.0, 1e-2)
    if eps < 2e-3:
        return Rounding(Allowance(6 * eps, 20 * eps), 6.0, 0.1)
    if eps < 1e-2:
        return Rounding(Allowance(3 * eps, 8 * eps), 5.0, 0.3)
    return Rounding(Allowance(eps / 2, eps), 2.0, 0.3)


def _smallest_step(dtype: DType) -> float:
    """Values below a type's normal range lose digits, or are flushed to zero."""
    if dtype.name in ("float16", "complex32"):
        return 2.0**-24
    if dtype.name.startswith("float8_e4"):
        return 2.0**-9
    if dtype.name.startswith("float8_e5"):
        return 2.0**-16
    return 0.0 if not dtype.eps else 2.0**-1022 if dtype.eps < 1e-10 else 2.0**-126


@dataclass(frozen=True)
class Override:
    """The user's own bar. With one of `atol` and `rtol`, the other is 0."""

    atol: float | None = None
    rtol: float | None = None
    cosine: float | None = None
    rule: str | None = None  # another tool's rule, for which `atol` and `rtol` are the parameters
    relative_l2: float | None = None  # beside a cosine, which cannot see a wrong scale

    def __post_init__(self) -> None:
        if self.rule == "pypto-0.1" and self.atol is not None:
            raise DbgextError("the rule pypto-0.1 has one threshold", "give it with --rtol")
        for name, value in (("atol", self.atol), ("rtol", self.rtol)):
            if value is not None and not 0 <= value < math.inf:
                raise DbgextError(f"{name} cannot be {value}", "give a number of 0 or more")
        if self.cosine is not None and not -1 <= self.cosine <= 1:
            raise DbgextError(f"a cosine cannot be {self.cosine}", "give a bar such as 0.99")

    def __bool__(self) -> bool:
        return self.is_elementwise or self.cosine is not None

    @property
    def is_elementwise(self) -> bool:
        return self.atol is not None or self.rtol is not None or self.rule is not None


@dataclass(frozen=True)
class Tolerance:
    """An element is out of tolerance when |actual - reference| > atol + rtol * |reference|."""

    atol: float
    rtol: float
    relative_l2: float | None = None  # only the defaults have this bar
    cosine: float | None = None
    is_elementwise: bool = True  # a cosine bar on its own lets any element through
    rule: str | None = None

    @classmethod
    def default(cls, allowance: Allowance, dtype: DType, metrics: Metrics) -> Tolerance:
        step, (level, peak) = _smallest_step(dtype), allowance
        # Losing a whole tensor to underflow is a fault, so the step excuses only a part of it.
        underflow = min(step / metrics.scale, 0.25) if metrics.scale else 0.0
        return cls(peak * metrics.loud_scale + step, peak, level + underflow)

    def overridden(self, override: Override) -> Tolerance:
        if override.rule:
            atol, rtol = RULES[override.rule].parameters(override.atol, override.rtol)
            return Tolerance(atol, rtol, cosine=override.cosine, rule=override.rule)
        if override.is_elementwise:
            return Tolerance(override.atol or 0.0, override.rtol or 0.0, cosine=override.cosine)
        if override:
            return Tolerance(
                self.atol, self.rtol, override.relative_l2, override.cosine, is_elementwise=False
            )
        return self

    def outside(self, actual: Array, reference: Array) -> Array:
        return np.asarray(np.abs(actual - reference) > self.atol + self.rtol * np.abs(reference))

    def count_outside(self, actual: Tensor, reference: Tensor, metrics: Metrics) -> int:
        """Reads the tensors again only when the largest errors leave the answer open."""
        if metrics.abs_error <= self.atol or (metrics.rel_error < self.rtol and not metrics.differs_at_zero):
            return 0
        with np.errstate(all="ignore"):
            tiles = comparable_tiles(actual, reference, metrics)
            return sum(int(np.count_nonzero(self.outside(ours, theirs))) for _, ours, theirs in tiles)

    def accepts(self, metrics: Metrics, outside: int) -> bool:
        if metrics.nonfinite_mismatches or (outside and self.is_elementwise):
            return False
        if self.cosine is not None and metrics.cosine < self.cosine:
            return False
        return self.relative_l2 is None or not metrics.scale or metrics.relative_l2 <= self.relative_l2
