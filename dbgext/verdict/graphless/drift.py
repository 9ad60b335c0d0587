"""The budget where edges are unknown: any of the last few tensors may be an operator's input."""

from __future__ import annotations

import collections
import functools
import math
import re
from typing import NamedTuple

from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.budget.judged import Allowed, Judged, held_against
from dbgext.verdict.budget.noise import CODES, FEW, offset_of, systematic_error
from dbgext.verdict.budget.precision import AS_COARSE_AS
from dbgext.verdict.budget.unstable import tipped_ties, unstable_elements
from dbgext.verdict.families import MOVES, family_of
from dbgext.verdict.graphless.loudness import are_in_loud_places
from dbgext.verdict.measuring import Measured

_FADE = 0.97  # for each noisy tensor, as it becomes less likely to be an input
_RECENT = 8
_KEEPS_ABSOLUTE_ERROR = MOVES | {"add", "relu", "pool", "reduce"}
_SHRINKS = MOVES | {"pool", "reduce"}
_EXPONENTIATES = frozenset({"softmax", "squash"})
# Attention hides a softmax, and batch norm magnifies the noise of quiet channels.
_TOUCHY = ("attention", "batchnorm")
_SLOPE_GROWTH = 2.5  # a square doubles a factor's error
_MOST_STORED = Allowance(1e-4, 1e-3)  # a bias that starts at 0 is all noise, yet matters little
_RARE, _TAIL = 1e-3, 4  # this share of the elements may reach this many times their bar
_FLOAT32_EPS = DTYPES["float32"].eps


class _Earlier(NamedTuple):
    metrics: Metrics
    eps: float

    @property
    def noise(self) -> float:
        """Its absolute error, counting the rounding that even equal inputs meet inside an operator."""
        return max(self.metrics.rms_error, self.eps * self.metrics.scale / 4)


class Drift:
    """An operator may multiply the error that reaches it, but a sudden jump is a fault."""

    def __init__(self) -> None:
        self._level = self._peak = 0.0
        self._slope = 0.0  # the largest error so far that may act as one factor
        self._stored = Allowance(
            0.0, 0.0
        )  # what unstable elements may have left in weights; it does not fade
        self._ceiling = 0.0  # that of the narrowest type that an operator has rounded its operands to
        self._have_codes_flipped = False  # from then on, quantised tensors may be one code apart
        self._recent: collections.deque[_Earlier] = collections.deque(maxlen=_RECENT)
        self._by_shape: dict[object, collections.deque[Measured]] = {}
        self._vanished: dict[
            int, tuple[float, Measured]
        ] = {}  # by size: sums that cancelled, and their floor

    def _amplified(self, family: str | None, metrics: Metrics, dtype: DType) -> float:
        """The relative error that an ill-conditioned operator makes of its likely inputs' noise."""
        level = 0.0
        for earlier in list(self._recent)[-4:]:
            before = earlier.metrics
            if not before.scale:
                continue
            is_same_size, kept = before.size == metrics.size, earlier.noise / metrics.scale
            is_source = is_same_size or (earlier is self._recent[-1] and before.size > metrics.size)
            if before.size < FEW:
                level = max(level, before.relative_l2)
            if family in _KEEPS_ABSOLUTE_ERROR and (is_same_size or (is_source and family in _SHRINKS)):
                level = max(level, kept)
            elif is_source and metrics.size < FEW:  # a lone sum may cancel almost to nothing
                level = max(level, min(kept, 64 * earlier.noise / before.scale))
            if family == "reduce" and is_source and dtype.eps <= DTYPES["float32"].eps:
                level = max(level, dtype.eps * math.sqrt(before.size / metrics.size) / 4)
            if is_same_size:
                # Removing a large mean leaves its rounding behind.
                level = max(level, earlier.noise / before.scale * offset_of(before) / offset_of(metrics))
                # exp turns absolute error into relative error.
                if family in _EXPONENTIATES:
                    level = max(level, earlier.noise / 2)
                elif family is None and -1 <= metrics.lowest <= metrics.highest <= 1:
                    level = max(level, before.rms_error / 2)
        return level

    def _rounding_inside(self, measured: Measured) -> Allowance:
        """What an operator adds by rounding its operands to a narrow type, although its result is wide."""
        ways = {(each.op, each.implementation, each.rounds_to) for each in (measured.ours, measured.theirs)}
        types = [AS_COARSE_AS[name] for _, _, name in ways if name in AS_COARSE_AS]
        if not types:
            return Allowance(0.0, 0.0)
        narrow = functools.reduce(coarser, types)
        fresh, growth, ceiling = rounding_of(narrow)
        self._ceiling = max(self._ceiling, ceiling)
        if len(ways) > 1:
            return fresh
        # Both round alike. Noise tips a share of the operands that grows with it, each by a whole step.
        level = min(growth * math.sqrt(self._level * narrow.eps), fresh.level)
        return Allowance(level, fresh.peak if level else 0.0)

    def allowed(self, measured: Measured, dtype: DType) -> Allowed:
        metrics, family = measured.metrics, family_of(measured.ours.op)
        fresh, growth, ceiling = rounding_of(dtype)
        if not dtype.eps or not metrics or not metrics.scale:
            return Allowed(
                fresh, dtype, f"of {dtype}'s rounding" if dtype.eps else "it is exact", self._level
            )
        fresh, ceiling = (
            Allowance(*map(max, fresh, self._rounding_inside(measured))),
            max(ceiling, self._ceiling),
        )
        if family in _TOUCHY:
            fresh, growth = Allowance(2 * fresh.level, 2 * fresh.peak), 2 * growth
        if measured.ours.scope:
            fresh = Allowance(*(max(own, growth * kept) for own, kept in zip(fresh, self._stored)))
        ceiling = min(max(ceiling, 2 * self._level), 2 * ceiling)  # a slow climb may go a little further
        level = min(growth * max(self._level, self._amplified(family, metrics, dtype)), ceiling)
        peak = min(max(3 * level, growth * self._peak), 3 * ceiling)
        why = "the tensors just before it carry an error" if level > fresh.level else f"of {dtype}'s rounding"
        return Allowed(Allowance(max(level, fresh.level), max(peak, fresh.peak)), dtype, why, self._level)

    def absorb(self, judged: Judged) -> None:
        """Take a pair's final verdict."""
        measured, metrics, dtype = judged.measured, judged.metrics, judged.allowed.dtype
        if not (judged.same and metrics and metrics.size) or (
            not dtype.eps and judged.ours.dtype not in CODES
        ):
            return
        shelf = self._by_shape.setdefault(judged.ours.shape, collections.deque(maxlen=_RECENT // 2))
        if metrics.error_norm:
            shelf.append(measured)
        else:  # another computation of this shape has begun
            shelf.clear()
        if judged.excuse and metrics.relative_l2 > rounding_of(dtype).ceiling > 0:
            return  # it holds only rounding, which says nothing about the tensors around it
        worst = metrics.max_abs if metrics.scale and metrics.size >= FEW else None
        peak = metrics.abs_error / (abs(worst.reference) + metrics.loud_scale) if worst else 0
        if worst and judged.excuse and not (judged.ours.scope or judged.ours.replaced):
            kept = map(min, (metrics.relative_l2, peak), _MOST_STORED)
            self._stored = Allowance(*map(max, self._stored, kept))
        is_far_out = judged.excuse and dtype.eps and metrics.relative_l2 > judged.allowed.allowance.level
        if is_far_out and not judged.ours.scope:
            return  # unstable elements excuse their own tensor, and not whatever happens to follow it
        self._recent.append(_Earlier(metrics, dtype.eps))
        if metrics.max_abs and metrics.scale:
            is_pure = metrics.size >= FEW and systematic_error(measured)
            self._slope = max(self._slope * _FADE, 0 if is_pure else metrics.relative_l2)
        if worst:
            self._level = max(metrics.relative_l2, _FADE * self._level)
            self._peak = max(peak, _FADE * self._peak)

    def _noise_floor(self, record: Record, metrics: Metrics, dtype: DType) -> float:
        """Below this, a sum holds only its terms' rounding. So does the gradient of a bias before a norm."""
        family = family_of(record.op)
        floor = (
            self._vanished[metrics.size][0]
            if family in (*MOVES, "add") and metrics.size in self._vanished
            else 0
        )
        is_bias_gradient = len(record.shape or ()) == 1 and re.search(
            "backward|grad", record.op, re.IGNORECASE
        )
        power = -0.5 if "mean" in record.op.lower() else 0.5
        for earlier in self._recent:
            terms = earlier.metrics.size / metrics.size
            if terms > 1 if family == "reduce" or is_bias_gradient else terms == 1 and family == "add":
                noise = earlier.noise if earlier is self._recent[-1] else earlier.metrics.rms_error
                floor = max(floor, rounding_of(dtype).growth * noise * terms**power)
        return floor

    def _excuse_of_floats(self, judged: Judged, metrics: Metrics) -> str | None:
        measured, tolerance, dtype = judged.measured, judged.result.tolerance, judged.allowed.dtype
        floor = self._noise_floor(judged.ours, metrics, dtype)
        if max(metrics.scale, metrics.abs_error / 2) <= floor:
            self._vanished[metrics.size] = floor, measured
            return "its terms cancel, and both sides hold only their rounding"
        if measured.basis != "values" or tolerance is None:
            return None
        is_wide = dtype.eps <= _FLOAT32_EPS
        if tolerance.accepts(metrics, 0):
            is_rare = judged.result.outside <= _RARE * metrics.size
            if (
                is_wide
                and is_rare
                and 0 < self._level < _RARE
                and metrics.abs_error <= _TAIL * tolerance.atol
            ):
                return f"{counted(judged.result.outside, 'element')} in the tail of the noise"
            if are_in_loud_places(*measured.open(), metrics, tolerance):
                return "the large errors lie in rows and columns that are as much louder"
        if not is_wide or (judged.ours.scope and judged.ours.phase != "backward"):
            return None
        likely = [*self._by_shape.get(judged.ours.shape, ())]
        if metrics.size in self._vanished and metrics.abs_error <= 2 * self._vanished[metrics.size][0]:
            likely.append(self._vanished[metrics.size][1])
        return unstable_elements(judged, likely)

    def _excuse_of_ties(self, judged: Judged, metrics: Metrics) -> str | None:
        record, is_float = judged.ours, judged.result.actual_dtype.eps
        family = family_of(record.op)
        if record.dtype in CODES and (metrics.abs_error > 1 or self._have_codes_flipped):
            return "rounding tipped some codes by one" if metrics.abs_error <= 1 else None
        if is_float and re.search("sort|top", record.op, re.IGNORECASE):
            return None  # their indices can jump, but their values cannot
        is_index = not is_float and family == "pool" and record.slot > 0
        if not (family == "choice" or is_index or record.dtype in (*CODES, "bool")):
            return None
        excuse = tipped_ties(judged, max([self._level, *(each.metrics.relative_l2 for each in self._recent)]))
        self._have_codes_flipped |= bool(excuse) and record.dtype in CODES
        return excuse

    def judge(self, measured: Measured, dtype: DType) -> Judged:
        judged, metrics = held_against(measured, self.allowed(measured, dtype)), measured.metrics
        if not metrics or not metrics.max_abs or metrics.nonfinite_mismatches or measured.override:
            return judged
        if judged.same:
            own = max(rounding_of(dtype).fresh.level, self._rounding_inside(measured).level)
            if dtype.eps and systematic_error(measured) > own + _SLOPE_GROWTH * self._slope:
                return judged.refused(
                    "its error is one factor on every element, which rounding does not make"
                )
            return judged
        excuse = (self._excuse_of_floats(judged, metrics) if dtype.eps else None) or self._excuse_of_ties(
            judged, metrics
        )
        return judged.excused(excuse) if excuse else judged
