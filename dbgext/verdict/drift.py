"""How much rounding error a healthy run has built up by each operator."""

from __future__ import annotations

import collections
import functools
import math
import re
from typing import NamedTuple

from dbgext.numerics.loudness import are_in_loud_places
from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.operators import MOVES, family_of
from dbgext.verdict.result import Pair
from dbgext.verdict.trial import Trial

_FADE = 0.97  # for each noisy tensor; runs record no data flow, so any recent one may be an input
_FEW = 16  # elements; the relative error of fewer is a matter of luck
_KEEPS_ABSOLUTE_ERROR = MOVES | {"add", "relu", "pool", "reduce"}
_SHRINKS = MOVES | {"pool", "reduce"}
_EXPONENTIATES = frozenset({"softmax", "squash"})
# Attention hides a softmax, and batch norm magnifies the noise of quiet channels.
_TOUCHY = ("attention", "batchnorm")
_CODES = ("int8", "uint8", "int4", "uint4")
_ADAPTIVE_UPDATE = re.compile(r"addcdiv_|(^|[._])(adam[wx]?|rmsprop|adagrad|lamb)(_|$)")
_MOST_IN_WEIGHTS = Allowance(1e-4, 1e-3)  # a bias that starts at 0 is all noise, yet matters little
_AS_COARSE_AS = {"float16": DTYPES["float16"], "bfloat16": DTYPES["bfloat16"], "int8": DTYPES["bfloat16"]}


class _Earlier(NamedTuple):
    metrics: Metrics
    eps: float

    @property
    def noise(self) -> float:
        """Its absolute error, counting the rounding that even equal inputs meet inside an operator."""
        return max(self.metrics.rms_error, self.eps * self.metrics.scale / 4)


def _offset(metrics: Metrics) -> float:
    """How many times larger the values are than their variation."""
    return metrics.scale / metrics.spread if metrics.spread and metrics.size >= _FEW else 1.0


def _is_adaptive_update(pair: Pair) -> bool:
    return pair.actual_record.scope is None and bool(_ADAPTIVE_UPDATE.search(pair.op))


class Drift:
    """An operator may multiply the error that reaches it, but a sudden jump is a fault."""

    def __init__(self) -> None:
        self._level = 0.0
        self._peak = 0.0
        self._in_weights = Allowance(0.0, 0.0)  # what an optimiser left there, which does not fade
        self._noise_moments: set[tuple[int, int, int]] = set()
        self._ceiling = 0.0  # that of the narrowest type that an operator has rounded its operands to
        self._have_codes_flipped = False  # from then on, quantised tensors may be one code apart
        self._recent: collections.deque[_Earlier] = collections.deque(maxlen=8)
        self._vanished: dict[int, float] = {}  # by size: the noise floor of sums that cancelled to nothing

    def _amplified(self, family: str | None, metrics: Metrics, dtype: DType) -> float:
        """The relative error that an ill-conditioned operator makes of its likely inputs' noise."""
        level = 0.0
        for earlier in list(self._recent)[-4:]:
            before = earlier.metrics
            if not before.scale:
                continue
            is_same_size, kept = before.size == metrics.size, earlier.noise / metrics.scale
            is_source = is_same_size or (earlier is self._recent[-1] and before.size > metrics.size)
            if before.size < _FEW:
                level = max(level, before.relative_l2)
            if family in _KEEPS_ABSOLUTE_ERROR and (is_same_size or (is_source and family in _SHRINKS)):
                level = max(level, kept)
            elif is_source and metrics.size < _FEW:  # a lone sum may cancel almost to nothing
                level = max(level, min(kept, 64 * earlier.noise / before.scale))
            if family == "reduce" and is_source and dtype.eps <= DTYPES["float32"].eps:
                level = max(level, dtype.eps * math.sqrt(before.size / metrics.size) / 4)
            if is_same_size:
                # Removing a large mean leaves its rounding behind.
                level = max(level, earlier.noise / before.scale * _offset(before) / _offset(metrics))
                # exp turns absolute error into relative error.
                if family in _EXPONENTIATES:
                    level = max(level, earlier.noise / 2)
                elif family is None and -1 <= metrics.lowest <= metrics.highest <= 1:
                    level = max(level, before.rms_error / 2)
        return level

    def _rounding_inside(self, pair: Pair) -> Allowance:
        """What an operator adds by rounding its operands to a narrow type, although its result is wide."""
        ways = {
            (each.op, each.implementation, each.rounds_to)
            for each in (pair.actual_record, pair.reference_record)
        }
        types = [_AS_COARSE_AS[name] for _, _, name in ways if name in _AS_COARSE_AS]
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

    def _allowance(self, pair: Pair, metrics: Metrics, dtype: DType) -> Allowance:
        family, (fresh, growth, ceiling) = family_of(pair.op), rounding_of(dtype)
        if not dtype.eps or not metrics.scale:
            return fresh
        fresh, ceiling = Allowance(*map(max, fresh, self._rounding_inside(pair))), max(ceiling, self._ceiling)
        if family in _TOUCHY:
            fresh, growth = Allowance(2 * fresh.level, 2 * fresh.peak), 2 * growth
        if pair.actual_record.scope:
            fresh = Allowance(*(max(own, growth * kept) for own, kept in zip(fresh, self._in_weights)))
        ceiling = min(max(ceiling, 2 * self._level), 2 * ceiling)  # a slow climb may go a little further
        level = min(growth * max(self._level, self._amplified(family, metrics, dtype)), ceiling)
        peak = min(max(3 * level, growth * self._peak), 3 * ceiling)
        return Allowance(max(level, fresh.level), max(peak, fresh.peak))

    def _absorb(self, pair: Pair, metrics: Metrics, dtype: DType) -> None:
        if metrics.size:
            self._recent.append(_Earlier(metrics, dtype.eps))
        if metrics.max_abs and metrics.scale and metrics.size >= _FEW:
            peak = metrics.abs_error / (abs(metrics.max_abs.reference) + metrics.loud_scale)
            self._level = max(metrics.relative_l2, _FADE * self._level)
            self._peak = max(peak, _FADE * self._peak)
            if _is_adaptive_update(pair) and not pair.actual_record.replaced:
                kept = map(min, (metrics.relative_l2, peak), _MOST_IN_WEIGHTS)
                self._in_weights = Allowance(*map(max, self._in_weights, kept))

    def _noise_floor(self, record: Record, metrics: Metrics, dtype: DType) -> float:
        """Below this, a sum holds only its terms' rounding. So does the gradient of a bias before a norm."""
        family = family_of(record.op)
        floor = self._vanished.get(metrics.size, 0.0) if family in (*MOVES, "add") else 0.0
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

    def _steps_a_vanished_gradient(self, pair: Pair, metrics: Metrics) -> bool:
        """Such as that of attention's key bias: Adam's moments of it, and then the update made from them."""
        record = pair.actual_record
        key = record.step, metrics.size, record.slot
        if record.scope or record.phase == "backward" or metrics.size not in self._vanished:
            return False
        if _is_adaptive_update(pair):
            is_from_noise = key in self._noise_moments
            self._noise_moments.discard(key)
            return is_from_noise
        if metrics.abs_error / 2 > self._vanished[metrics.size]:
            return False
        self._noise_moments.add(key)
        return True

    def _why_it_is_noise(self, trial: Trial, metrics: Metrics) -> str | None:
        """Trained models are uneven, so a minority of elements may be far noisier than the rest."""
        pair, tolerance = trial.pair, trial.pair.result.tolerance
        if pair.basis != "values" or tolerance is None:
            return None
        if _is_adaptive_update(pair) and self._level and 0 < pair.result.outside <= 0.4 * metrics.size:
            return "the optimiser divides by gradients that hold only rounding"
        if not tolerance.accepts(metrics, 0):
            return None
        is_wide, is_rare = (
            trial.dtype.eps <= DTYPES["float32"].eps,
            pair.result.outside <= metrics.size / 1000,
        )
        if is_wide and is_rare and 0 < self._level < 1e-3 and metrics.abs_error <= 4 * tolerance.atol:
            return f"{counted(pair.result.outside, 'element')} in the tail of the noise"
        if are_in_loud_places(*pair.open(), metrics, tolerance):
            return "the large errors lie in rows and columns that are as much louder"
        return None

    def _are_near_ties(self, trial: Trial, metrics: Metrics, flips: int) -> bool:
        """Whether the noise so far would tip this many results of a comparison, arg max or rounding."""
        record, dtype = trial.pair.actual_record, trial.pair.result.actual_dtype
        family = family_of(record.op)
        if dtype.name in _CODES and (metrics.abs_error > 1 or self._have_codes_flipped):
            return metrics.abs_error <= 1
        if dtype.eps and re.search("sort|top", record.op, re.IGNORECASE):
            return False  # their indices can jump, but their values cannot
        is_index = not dtype.eps and family == "pool" and record.slot > 0
        if not (family == "choice" or is_index or dtype.name in (*_CODES, "bool")):
            return False
        noise = max([self._level, *(earlier.metrics.relative_l2 for earlier in self._recent)])
        expected = metrics.size * min(50 * noise, 0.05)
        return expected >= 0.01 and flips <= 1 + 3 * expected

    def judge(self, trial: Trial) -> None:
        """Give the next pair of the run its verdict."""
        pair, metrics = trial.pair, trial.metrics
        if metrics is None:
            trial.judge(rounding_of(trial.dtype).fresh)
            return
        trial.judge(self._allowance(pair, metrics, trial.dtype))
        flips = pair.result.outside if pair.basis == "values" else 1
        may_be_excused = metrics.max_abs and not (pair.same or trial.override or metrics.nonfinite_mismatches)
        if may_be_excused and trial.dtype.eps:
            floor = self._noise_floor(pair.actual_record, metrics, trial.dtype)
            if max(metrics.scale, metrics.abs_error / 2) <= floor:
                trial.excuse("its terms cancel, and both sides hold only their rounding")
                self._vanished[metrics.size] = floor
                return
            if self._steps_a_vanished_gradient(pair, metrics):
                trial.excuse("its gradient holds only rounding")
                return
            if reason := self._why_it_is_noise(trial, metrics):
                trial.excuse(reason)
                may_be_excused = False
        if may_be_excused and flips and self._are_near_ties(trial, metrics, flips):
            trial.excuse(f"rounding tipped {counted(flips, 'near tie')} the other way")
            self._have_codes_flipped |= pair.result.actual_dtype.name in _CODES
        is_index = not trial.dtype.eps and pair.result.actual_dtype.name not in _CODES
        if pair.same and not is_index:
            self._absorb(pair, metrics, trial.dtype)
