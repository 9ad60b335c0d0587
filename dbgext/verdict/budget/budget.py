"""Holding each pair against the error that it may have."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.budget.along_edges import EdgeBudget
from dbgext.verdict.budget.forks import past_a_fork
from dbgext.verdict.budget.judged import Allowed, Judged, held_against
from dbgext.verdict.budget.noise import FEW
from dbgext.verdict.budget.precision import Precision
from dbgext.verdict.graphless.drift import Drift
from dbgext.verdict.measuring import Measured
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.regions import Regions
from dbgext.verdict.side import Side

_FLOAT32_EPS = DTYPES["float32"].eps
_NOISE_MARGIN = 3  # two healthy runs' errors at one place differ by less
_NOISE_PEAK_MARGIN = 5  # a largest error varies more than a mean


@dataclass(frozen=True)
class Budget:
    judged: tuple[Judged, ...]  # in the actual run's order
    notes: tuple[str, ...] = ()
    doubt: str | None = None  # why some pairs could not be judged


@functools.cache
def _own_rounding(dtype: DType) -> Allowed:
    return Allowed(rounding_of(dtype).fresh, dtype, f"of {dtype}'s rounding")


def _is_quiet(measured: Measured) -> bool:
    """Whether a wide type's own rounding explains the error, so that no edge has to be followed."""
    metrics, dtype = measured.metrics, measured.dtype
    if measured.basis != "values" or not metrics or measured.override or not 0 < dtype.eps <= _FLOAT32_EPS:
        return False
    fresh = _own_rounding(dtype).allowance
    return measured.error <= fresh.level / 2 and metrics.abs_error <= fresh.peak * metrics.scale


def _by_noise_run(usual: Judged, healthy: Measured | None) -> Judged:
    """Where the healthy run measured no error, the usual verdict holds."""
    measured, metrics = usual.measured, healthy.metrics if healthy else None
    if not (healthy and metrics and metrics.error_norm and metrics.scale):
        return usual
    level, peak = _NOISE_MARGIN * healthy.level, _NOISE_PEAK_MARGIN * metrics.abs_error / metrics.loud_scale
    is_luck = (
        metrics.size < FEW or measured.basis != "values" or healthy.level < usual.allowed.dtype.eps / FEW
    )
    if is_luck or usual.allowed.dtype.eps <= _FLOAT32_EPS:  # in a wide type the usual bar is tight already
        level, peak = map(max, (level, peak), usual.allowed.allowance if usual.same or is_luck else (0, 0))
    why = f"the healthy run's error there is {healthy.level:.2g}"
    again = held_against(
        measured, usual.allowed._replace(allowance=Allowance(level, peak), why=why, is_measured=True)
    )
    return usual if usual.excuse and not again.same else again


def judge_all(
    pairs: Sequence[Measured], ours: Side, theirs: Side, options: Options, noise: Mapping[int, Measured]
) -> Budget:
    """`noise` has a healthy run's pairs, by the reference's seq."""
    precision, drift = Precision(pairs, ours, theirs), Drift()
    regions = Regions(ours, theirs, [each.link for each in pairs])
    outputs = {ours.original(each).seq for each in ours.outputs if each.phase != "backward"}
    edges = EdgeBudget(regions, precision, outputs) if ours.has_graph else None
    is_noisy = not all(each.is_exact for each in pairs)
    judged = []
    for done, measured in enumerate(pairs):
        options.progress("judging", done, len(pairs))
        if (measured.is_exact and (edges or not is_noisy)) or (edges and _is_quiet(measured)):
            one = held_against(measured, _own_rounding(measured.dtype))
            one = edges.take_quiet(one) if edges else one
        else:
            dtype = precision.judged_type(measured, has_edges=False)
            fallback = functools.partial(drift.allowed, measured, dtype)
            one = edges.judge(measured, fallback) if edges else drift.judge(measured, dtype)
            one = _by_noise_run(one, noise.get(measured.theirs.seq))
            one = edges.carry(one) if edges else one
        if is_noisy:
            drift.absorb(one)
        judged.append(one)
    settled, doubt = past_a_fork(judged, ours, regions)
    return Budget(tuple(settled), tuple(precision.notes), doubt)
