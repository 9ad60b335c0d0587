"""Survey: one float tensor, the scales that would suit it, and what is wrong with the one in use."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dbgext.analyses.quant.calibration import Outcome, calibrations, outcome_of, scheme_up_to
from dbgext.analyses.quant.distribution import (
    BULK_PERCENT,
    OUTLIER_FACTOR,
    Distribution,
    distribution_of,
    sampled_magnitudes,
)
from dbgext.analyses.quant.scheme import Scheme, is_wide
from dbgext.support.wording import counted
from dbgext.tensor.source import Tensor

_SQUEEZED = 1 / 64  # of the range of codes: four steps of an 8-bit type
# Seven-bit activations cost 6 dB on purpose, and calibration on other data a few more.
_TOLERATED_LOSS = 14.0
_GOOD_SQNR = 30.0
_RUINOUS_SQNR = 15.0
_MANY_CLIPPED = 0.01
FEWEST_JUDGED = 16  # fewer values say little about a range


class Finding(NamedTuple):
    kind: str
    text: str


@dataclass
class Survey:
    data: Distribution
    calibrated: dict[str, Outcome]
    in_use: Outcome | None
    findings: list[Finding]

    @property
    def best(self) -> tuple[str, Outcome] | None:
        """The calibration with one scale that has the least error."""
        whole = [item for item in self.calibrated.items() if item[1].scheme.axis is None]
        return min(whole, key=lambda item: item[1].error, default=None)


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share < 9.99 else f"{100 * share:,.0f}%"


def scale_text(scheme: Scheme) -> str:
    if scheme.axis is not None:
        return f"{scheme.scales.min():.3g} to {scheme.scales.max():.3g}"
    return f"{scheme.typical_scale:.4g}"


def _advice(method: str, outcome: Outcome) -> str:
    scheme = outcome.scheme
    zero_point = f" with zero point {scheme.zero_point}" if scheme.zero_point else ""
    return f"scale {scale_text(scheme)}{zero_point} ({method}) gives {outcome.sqnr:.1f} dB"


def _squeezes(scheme: Scheme, data: Distribution) -> bool:
    low, high = scheme.limits
    return data.outliers > 0 and data.bulk <= _SQUEEZED * (high - low) * scheme.typical_scale


def _outlier_finding(survey: Survey, scheme: Scheme) -> Finding:
    data, by_channel = survey.data, survey.calibrated.get("per-channel")
    steps = round(data.bulk / scheme.typical_scale)
    codes = steps * (2 if data.sign == "mixed" else 1) + 1
    if by_channel and not _squeezes(by_channel.scheme, data):
        remedy = f"a scale for each index of axis {data.axis} avoids that"
    else:
        clipping = scheme_up_to(OUTLIER_FACTOR * data.bulk, data, scheme.code_type)
        remedy = f"if they may be clipped use scale {scale_text(clipping)}, or else keep this tensor in float"
    text = (
        f"with {counted(data.outliers, 'outlier')} up to {data.peak:.4g}, {BULK_PERCENT}% of the values "
        f"share {counted(codes, 'code')}; {remedy}"
    )
    return Finding("outliers", text)


def _clips_too_much(outcome: Outcome, survey: Survey) -> bool:
    data, clipped = survey.data, round(outcome.clipped * survey.data.finite)
    if clipped <= data.outliers and _squeezes(survey.calibrated["max"].scheme, data):
        return False  # giving up the outliers is the cure for squeezing
    is_many = outcome.clipped >= _MANY_CLIPPED and clipped >= 4
    return outcome.sqnr < (_GOOD_SQNR if is_many else _RUINOUS_SQNR)


def _judge(survey: Survey, outcome: Outcome, best: tuple[str, Outcome]) -> Iterator[Finding]:
    data, scheme = survey.data, outcome.scheme
    low, high = scheme.limits
    is_poor = outcome.sqnr < best[1].sqnr - _TOLERATED_LOSS
    verdict = f"SQNR {outcome.sqnr:.1f} dB, where {_advice(*best)}"
    if outcome.clipping_error**2 > outcome.error**2 / 2:
        if is_poor and _clips_too_much(outcome, survey):
            spans = "the codes span {:.4g} to {:.4g}".format(*scheme.span)
            spans += f" and the data {data.low:.4g} to {data.high:.4g}"
            yield Finding("clipping", f"{percent(outcome.clipped)} of the values clip: {spans}; {verdict}")
    elif is_poor and outcome.sqnr < _GOOD_SQNR and data.finite >= FEWEST_JUDGED:
        used = f"{outcome.codes_used} of {high - low + 1} codes"
        yield Finding("coarse", f"the scale is too large, and the data uses {used}; {verdict}")
    elif _squeezes(scheme, data):
        yield _outlier_finding(survey, scheme)
    wasted = scheme.zero_point - low
    if data.low >= 0 and wasted > (high - low) / 3 and data.finite >= FEWEST_JUDGED:
        text = (
            f"no value is negative, yet {wasted} of {high - low + 1} codes lie below zero; "
            "unsigned codes with zero point 0 would allow a finer step"
        )
        yield Finding("signed", text)


def _findings(survey: Survey) -> Iterator[Finding]:
    if survey.data.nan:
        yield Finding("nonfinite", f"the float data has {survey.data.nan:,} NaN, which no code can hold")
    outcome = survey.in_use or survey.calibrated.get("max")
    if outcome and survey.best and not is_wide(outcome.scheme.code_type):
        yield from _judge(survey, outcome, survey.best)


def survey_of(
    tensors: Sequence[Tensor], axis: int | None, code_type: str | None, scheme: Scheme | None = None
) -> Survey:
    """With no scheme, the max calibration is judged. With no type, the data's sign chooses one."""
    magnitudes = sampled_magnitudes(tensors)
    data = distribution_of(tensors, magnitudes, axis)
    code_type = scheme.code_type if scheme else code_type
    if code_type is None or is_wide(code_type):
        code_type = "uint8" if data.low >= 0 else "int8"
    schemes = calibrations(data, magnitudes, code_type)
    calibrated = {method: outcome_of(each, tensors, data) for method, each in schemes.items()}
    survey = Survey(data, calibrated, outcome_of(scheme, tensors, data) if scheme else None, [])
    survey.findings = list(_findings(survey))
    return survey
