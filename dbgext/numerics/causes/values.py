"""Causes that show in the wrong values themselves."""

from __future__ import annotations

import numpy as np

from dbgext.numerics.causes.regions import map_nonfinite
from dbgext.numerics.causes.suspect import APPROXIMATE, Diagnosis, Suspect
from dbgext.numerics.derived import Mapped
from dbgext.numerics.metrics import FLOAT16_MAX
from dbgext.numerics.tolerance import rounding_of
from dbgext.numerics.ulps import numpy_float
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import Tensor
from dbgext.tensor.stats import statistics_of
from dbgext.tensor.view import shape_text

_NARROW_TYPES = ("float8_e5m2", "float8_e4m3fn", "bfloat16", "float16", "float32")
_LARGEST_APPROXIMATION = 5e-3  # relative L2; a little above bfloat16's rounding


def nonfinite(suspect: Suspect) -> Diagnosis | None:
    metrics, first = suspect.metrics, suspect.metrics.first_nonfinite
    if first is None:
        return None
    counts = {"NaN": metrics.nan_mismatches, "Inf": metrics.inf_mismatches}
    found = " and ".join(f"{count:,} {kind}" for kind, count in counts.items() if count)
    evidence = [
        f"{found} on one side only; the first is at {shape_text(first.at)}, "
        f"{first.actual:.6g} against {first.reference:.6g}"
    ]
    if np.isinf(first.actual) and FLOAT16_MAX <= abs(first.reference) < np.inf:
        finite = statistics_of(suspect.actual)
        if max(abs(finite.min or 0), abs(finite.max or 0)) <= FLOAT16_MAX:
            evidence.append("that is beyond 65504, the largest float16, and no finite value here exceeds it")
    if metrics.nonfinite_mismatches > 1 and metrics.mask is None:
        evidence += map_nonfinite(suspect.actual, suspect.reference).where()
    return Diagnosis("nonfinite", tuple(evidence))


def _clipping(clipped: Tensor, free: Tensor, suspect: Suspect) -> str | None:
    """The levels at which `clipped` cuts off `free`, if that is all the difference."""
    ours, theirs = statistics_of(clipped), statistics_of(free)
    low, high = ours.min, ours.max
    if low is None or high is None or theirs.min is None or theirs.max is None or low == high:
        return None
    tolerance = suspect.tolerance
    gaps = ((low, low - theirs.min), (high, theirs.max - high))
    levels = [level for level, gap in gaps if gap > tolerance.atol + tolerance.rtol * abs(level)]
    if not levels:
        return None
    prediction = Mapped(
        free, lambda values, _: np.clip(values.astype(np.float64), low, high), DTYPES["float64"]
    )
    if not suspect.is_explained_by(prediction, clipped):
        return None
    # Lowering the one largest element also "clips" it, so a level has to be shared.
    tiles = (clipped.read(box) for box in clipped.tiles())
    stuck = sum(int(np.count_nonzero(np.isin(tile, levels))) for tile in tiles)
    text = " and ".join(f"{level:.6g}" for level in levels)
    span = f"{theirs.min:.6g} to {theirs.max:.6g}"
    return (
        f"clipped at {text} ({counted(stuck, 'element')}); the other side spans {span}"
        if stuck >= max(2, suspect.errors.count / 2)
        else None
    )


def saturated(suspect: Suspect) -> Diagnosis | None:
    if suspect.is_complex or suspect.actual.dtype.kind == "bool" or suspect.errors.count < 2:
        return None
    if text := _clipping(suspect.actual, suspect.reference, suspect):
        return Diagnosis("saturation", (f"the values are {text}",))
    if text := _clipping(suspect.reference, suspect.actual, suspect):
        return Diagnosis("saturation", (f"a clamp is missing: the reference is {text}",))
    return None


def zeroed(suspect: Suspect) -> Diagnosis | None:
    errors, metrics = suspect.errors, suspect.metrics
    if not metrics.actual_norm:
        return Diagnosis("zeroed", (f"every value is 0; the reference reaches {metrics.abs_error:.3g}",))
    if errors.count < 2 or errors.zeros < errors.count:
        return None
    # Small values that were zeroed pass the tolerance, and would be taken for noise elsewhere.
    with_holes = Mapped(
        suspect.reference, lambda values, box: np.where(suspect.actual.read(box) == 0, 0, values)
    )
    if not (_rest_is_noise(suspect) or suspect.is_explained_by(with_holes)):
        return None
    evidence = [f"{counted(errors.count, 'element')} are 0 and should not be", *errors.where()]
    if errors.largest_reference < metrics.scale / 2 and errors.largest_reference < 1e-4:
        evidence.append(f"all should be below {errors.largest_reference:.3g}, so they may have underflowed")
    return Diagnosis("zeroed", tuple(evidence))


def _rest_is_noise(suspect: Suspect) -> bool:
    bar = suspect.tolerance.relative_l2
    return bar is None or suspect.errors.rest_norm <= bar * suspect.metrics.reference_norm


def localized(suspect: Suspect, largest_share: float = 0.5) -> Diagnosis | None:
    errors, metrics, tolerance, worst = (
        suspect.errors,
        suspect.metrics,
        suspect.tolerance,
        suspect.metrics.max_abs,
    )
    if not errors.count or worst is None or not _rest_is_noise(suspect):
        return None
    region = errors.region()
    # The tail of widespread noise also pokes out in a few places, but only just.
    rest = errors.rest_norm / np.sqrt(metrics.size)
    stands_out = (
        worst.error > 2 * (tolerance.atol + tolerance.rtol * abs(worst.reference)) or worst.error > 100 * rest
    )
    if region and region[0] <= largest_share and (stands_out or errors.count >= 8):
        return Diagnosis("localized", errors.where())
    if stands_out and errors.count <= metrics.size / 100:
        text = (
            f"wrong in {counted(errors.count, 'scattered element')}, the first at {shape_text(errors.first)}"
        )
        return Diagnosis("localized", (text,))
    return None


def narrowly_localized(suspect: Suspect) -> Diagnosis | None:
    """A region so small that it says more than the scale or offset that also fits it."""
    return localized(suspect, 0.26)


def _rounded(values: Array, name: str) -> Array:
    return values.astype(numpy_float(name)).astype(values.dtype)


def _is_exact_in(name: str, values: Array) -> bool:
    """Counting digits rules most values out, and spares the slow import of the narrow types."""
    digits = np.frexp(values)[0] * (2 / DTYPES[name].eps)
    return np.array_equal(digits, digits.round()) and np.array_equal(_rounded(values, name), values)


def narrower_type(values: Array, other: Array, dtype: DType) -> DType | None:
    """The type that holds all of `values` exactly but not `other`, if one narrower than `dtype` does."""
    narrower = (name for name in _NARROW_TYPES if DTYPES[name].eps > dtype.eps)
    holders = [name for name in narrower if _is_exact_in(name, values)]
    if np.count_nonzero(values) < 3 or not holders:
        return None
    # Several can hold the values: float16's subnormals are exact in bfloat16 too.
    best = min(holders, key=lambda name: np.count_nonzero(_rounded(other, name) != values))
    return None if np.array_equal(_rounded(other, best), other) else DTYPES[best]


def rounded(suspect: Suspect) -> Diagnosis | None:
    """One side went through a narrower type."""
    if suspect.is_complex or not (suspect.actual.dtype.eps and suspect.reference.dtype.eps):
        return None
    ours, theirs = suspect.sample()
    for side, values, other in (("actual", ours, theirs), ("reference", theirs, ours)):
        if narrow := narrower_type(values, other, DTYPES["float64"]):
            tolerance = suspect.tolerance.default(rounding_of(narrow).fresh, narrow, suspect.metrics)
            outside = tolerance.count_outside(suspect.actual, suspect.reference, suspect.metrics)
            if tolerance.accepts(suspect.metrics, outside):
                text = f"the {side} values are exact in {narrow}, and the error is that type's rounding"
                return Diagnosis("precision", (text,))
    return None


def quantised(suspect: Suspect) -> Diagnosis | None:
    """The actual values are the reference's, rounded to a few evenly spaced levels."""
    if suspect.is_complex or not suspect.actual.dtype.eps:
        return None
    ours, theirs = suspect.sample()
    levels = np.unique(ours)
    if not 2 <= len(levels) <= min(256, len(np.unique(theirs)) / 8):
        return None
    step = float(np.diff(levels).min())
    codes = (levels - levels[0]) / step
    is_even = np.abs(codes - codes.round()).max() < 0.1
    if not is_even or suspect.metrics.abs_error > 0.55 * step + suspect.tolerance.atol:
        return None
    text = f"the values are rounded to steps of {step:.4g}, and use about {counted(len(levels), 'level')}"
    return Diagnosis("precision", (text,))


def approximate(suspect: Suspect) -> Diagnosis | None:
    """A small error all over the tensor."""
    metrics = suspect.metrics
    if not suspect.dtype.eps:
        is_code = suspect.dtype.kind != "bool" and suspect.dtype.size == 1
        if is_code and metrics.abs_error == 1 and suspect.errors.count > 1 and not suspect.errors.region():
            text = f"{counted(suspect.errors.count, 'code')} are off by one, as when ties round differently"
            return Diagnosis("precision", (text,))
        return None
    is_spread = metrics.abs_error <= 200 * metrics.rms_error and metrics.size >= 4
    is_confined = suspect.errors.region() and _rest_is_noise(suspect)
    if metrics.relative_l2 > _LARGEST_APPROXIMATION or not is_spread or is_confined:
        return None
    bits = -np.log2(metrics.relative_l2)
    evidence = (
        f"a small error all over: about {bits:.0f} bits are right",
        APPROXIMATE,
    )
    return Diagnosis("precision", evidence)
