"""Sums of products that do not fit their accumulator."""

from __future__ import annotations

from collections.abc import Sequence

from dbgext.analyses.quant.errors import Errors
from dbgext.analyses.quant.scheme import Scheme, is_wide
from dbgext.analyses.quant.survey import Finding, percent
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.environment import why_no_vnni
from dbgext.verdict.families import family_in

_INT16_MAX = 32767


def stuck_sums(scheme: Scheme, errors: Errors, clipping_error: float) -> Finding | None:
    """One value at the limit is only a max calibration at work, so the float values must lie beyond it."""
    if not (is_wide(scheme.code_type) and errors.at_limits and clipping_error > 1e-3):
        return None
    text = (
        f"{percent(errors.at_limits)} of the sums are stuck at the limits of {scheme.code_type}; "
        "use a wider accumulator, or larger scales for the operands"
    )
    return Finding("saturation", text)


def saturated_pairs(run: Run, record: Record, operands: Sequence[Record], error: float) -> Finding | None:
    """Without VNNI, x86 adds two products of uint8 and int8 in 16 bits. Only the error shows afterwards."""
    reason = why_no_vnni(run.info, record.implementation or "")
    if not (reason and operands and operands[0].dtype == "uint8"):
        return None
    weights = [each for each in operands[1:] if each.dtype == "int8"]
    largest_weight = max((max(-(each.min or 0), each.max or 0) for each in weights), default=127)
    largest_code = operands[0].max or 0
    if family_in(run, record) not in ("conv", "linear") or 2 * largest_code * largest_weight <= _INT16_MAX:
        return None
    text = (
        f"it adds an error of {percent(error)}, probably because pairs of products saturate at 16 bits: "
        f"its input's codes reach {largest_code:.0f}, and {reason}; use 7-bit activations or weights"
    )
    return Finding("saturation", text)
