"""Whether two weights differ by no more than storing them in their types explains."""

from __future__ import annotations

import math
import re

import numpy as np

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.derived import Mapped, whole_box
from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics, coarser, paired_tiles
from dbgext.numerics.pair import PairResult, compare_under, judge
from dbgext.numerics.tolerance import Allowance, Override, Tolerance, rounding_of
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array, factors_in
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS, DType
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.stats import first_index
from dbgext.tensor.view import Box, shape_text
from dbgext.verdict.checkpoints.weights import Match, Weight

_FLOAT32, _FLOAT16_EPS = DTYPES["float32"], DTYPES["float16"].eps
# In steps between two codes. Rounding leaves 0.29 on average and 0.5 at most, and clipping at one end 1.
_MOST_ON_AVERAGE, _MOST = 0.45, 1.05
_MOST_IF_SEARCHED = 4  # ggml's quantisers below 8 bits choose a scale that may clip a block's outliers
_SMALLEST_BLOCK_STEP = 2.0**-18  # a block's scale is a float16


class _BlockSteps(Tensor):
    """For each element of one of ggml's types, the width of its block's range over the number of codes."""

    def __init__(self, base: Tensor) -> None:
        self.shape, self.dtype, self._base = base.shape, _FLOAT32, base

    def read(self, box: Box | None = None) -> Array:
        *rows, columns = box or whole_box(self.shape)
        group, name = self._base.dtype.group, self._base.dtype.name
        start, stop = columns.start // group * group, -(-columns.stop // group) * group
        values = self._base.read((*rows, slice(start, stop)))
        largest = np.abs(values).reshape(*values.shape[:-1], -1, group).max(axis=-1)
        bits = int(re.findall("[0-9]", name)[0]) - ("fp4" in name or name.startswith("iq"))  # uneven steps
        steps = np.repeat(largest * 2.0 ** (1 - bits) + _SMALLEST_BLOCK_STEP, group, axis=-1)
        return np.asarray(steps[..., columns.start - start : columns.stop - start])


def _steps(weight: Weight, values: Tensor) -> Tensor:
    """Return the gap between each element and the next value that its type could hold."""
    if values.dtype in GGML_BLOCKS:
        return _BlockSteps(values)
    stored = weight.stored()
    if not (isinstance(stored, ViewTensor) and (scale := stored.view.scale) is not None):
        return Mapped(values, lambda part, _: np.abs(part) * weight.dtype.eps, _FLOAT32)
    eps = stored.view.dtype.eps
    least = eps**3 if 0 < eps < 0.5 else eps or 1  # float8 has subnormal values down to there
    return Mapped(
        values, lambda part, box: np.abs(part) * eps + np.abs(factors_in(scale, box)) * least, _FLOAT32
    )


def _beyond_steps(match: Match, values: list[Tensor], metrics: Metrics) -> Diagnosis | None:
    """Return how two weights differ, of which one is quantised, or None if that explains it."""
    weights, error = (match.ours, match.theirs), metrics.relative_l2
    if metrics.nonfinite_mismatches:
        return Diagnosis(
            "nonfinite", (f"{metrics.nonfinite_mismatches:,} values are NaN or Inf in one only",)
        )
    steps = [match.arranged(weight, _steps(weight, each)) for weight, each in zip(weights, values)]
    is_searched = any(each.dtype in GGML_BLOCKS and "8" not in each.dtype.name for each in values)
    squares, outside, first = 0.0, 0, None
    for box, ours, theirs in paired_tiles(*map(match.arranged, weights, values)):
        step = steps[0].read(box) + steps[1].read(box)
        is_outside = np.abs(ours - theirs) > (_MOST_IF_SEARCHED if is_searched else _MOST) * step
        if count := int(np.count_nonzero(is_outside)):
            outside, first = outside + count, first or first_index(is_outside, box)
        squares += float(np.nansum(np.square(step), dtype=np.float64))
    # A wrong scale can hide below a coarse type's error, but rounding hardly changes the norm.
    ratio = metrics.actual_norm / (metrics.reference_norm or 1)
    angle, luck = math.sqrt(max(1 - metrics.cosine**2, 0)), 1 / math.sqrt(metrics.size)
    if abs(ratio - 1) > angle * (2 * angle + 6 * luck + 0.1) + _FLOAT16_EPS and error:
        return Diagnosis("scale", (f"its norm is {ratio:.4g} times the reference's",))
    if first is not None:
        text = f"quantisation does not explain {counted(outside, 'value')}, first at {shape_text(first)}"
        return Diagnosis("unknown", (text,))
    if metrics.error_norm > (_MOST_ON_AVERAGE + 2 * luck) * math.sqrt(squares):
        return Diagnosis("unknown", ("that is more than its quantisation explains",))
    return None


def _tolerance(dtypes: tuple[DType, DType], metrics: Metrics) -> Tolerance:
    """Each narrow type may be off by half a step from the value that both were rounded from."""
    narrowest = coarser(*dtypes)
    if narrowest.eps <= _FLOAT32.eps:
        return Tolerance.default(rounding_of(narrowest).fresh, narrowest, metrics)
    underflow = sum(Tolerance.default(Allowance(0, _FLOAT32.eps), each, metrics).atol for each in dtypes)
    return Tolerance(underflow, sum(each.eps for each in dtypes) / 2 * 1.01)


def _narrowest_holder(tensor: Tensor) -> DType:
    """Return the type that a tensor was widened from, if 16 bits hold all its values."""
    import ml_dtypes

    for dtype, element in ((DTYPES["bfloat16"], ml_dtypes.bfloat16), (DTYPES["float16"], np.float16)):
        tiles = map(tensor.read, tensor.tiles())
        if tensor.dtype.name == "float32" and all(np.array_equal(e.astype(element), e) for e in tiles):
            return dtype
    return tensor.dtype


def compare_match(match: Match, override: Override) -> tuple[PairResult, DType | None]:
    """Return the result, and the narrower type that one weight had to be taken as rounded to."""
    values = [match.ours.open(), match.theirs.open()]
    ours, theirs = map(match.arranged, (match.ours, match.theirs), values)
    if override:
        return compare_under(ours, theirs, override), None
    metrics = measure(ours, theirs, see_past_masks=False)
    with np.errstate(all="ignore"):
        if match.ours.is_quantised or match.theirs.is_quantised:
            result = judge(ours, theirs, metrics, Tolerance(math.inf, 0, is_elementwise=False))
            result.diagnosis = None if metrics.identical else _beyond_steps(match, values, metrics)
            result.same = result.diagnosis is None
            return result, None
        result = judge(ours, theirs, metrics, _tolerance((ours.dtype, theirs.dtype), metrics))
        if not result.same and metrics.relative_l2 < DTYPES["bfloat16"].eps and not match.plain.is_constant:
            held = _narrowest_holder(values[0]), _narrowest_holder(values[1])
            again = judge(ours, theirs, metrics, _tolerance(held, metrics))
            if again.same and held[0] != held[1]:
                return again, held[0] if held[0] != ours.dtype else held[1]
    return result, None


def add_diagnosis(match: Match, result: PairResult) -> None:
    """Name the cause of a difference, unless that is known."""
    if result.diagnosis is None and result.metrics:
        ours, theirs = match.open()
        dtype = coarser(ours.dtype, theirs.dtype)
        allowance = rounding_of(dtype).fresh if dtype.eps <= _FLOAT32.eps else Allowance(dtype.eps, dtype.eps)
        noise = Tolerance.default(allowance, dtype, result.metrics)
        result.diagnosis = diagnose(ours, theirs, result.metrics, allowance, noise, dtype)
