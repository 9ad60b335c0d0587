"""Separating the operator that made an error from those that inherited it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.metrics import FLOAT16_MAX
from dbgext.verdict.chance import is_random
from dbgext.verdict.environment import why_no_vnni
from dbgext.verdict.operators import family_of
from dbgext.verdict.result import INHERITED, ORIGIN, Pair
from dbgext.verdict.side import Side

_JUMP = 10.0  # an error that grows this much in one operator is a new one
_INT8_KERNEL = re.compile(r"x8s8|u8s8|s8s8|int8", re.IGNORECASE)


def _peak(pair: Pair) -> float:
    metrics = pair.result.metrics
    return (
        metrics.abs_error / metrics.scale if metrics and metrics.scale and pair.error < math.inf else math.inf
    )


def label_origins(pairs: Sequence[Pair]) -> None:
    """Mark each failing pair as an origin or as inherited. Recorded inputs settle it; else the size does."""
    noise = error = peak = 0.0
    step = None
    for pair in pairs:
        if pair.same:
            if step is not None and pair.actual_record.step != step:
                error = peak = 0.0  # a step that starts well starts afresh
            noise = noise if pair.excuse else pair.error or noise
        else:
            is_jump = pair.error > _JUMP * error and _peak(pair) > _JUMP * peak
            pair.status = ORIGIN if pair.inputs_agreed or is_jump or not error else INHERITED
            pair.error_before = (
                max(given.error for given in pair.inputs) if pair.inputs_agreed else error or noise
            )
            if not pair.actual_record.replaced:  # or else nothing could inherit it
                error, peak = max(error, pair.error), max(peak, _peak(pair))
        step = pair.actual_record.step


def _int8_saturation(pair: Pair, ours: Side) -> Diagnosis | None:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits. The sums clip deep inside the kernel."""
    record, metrics = pair.actual_record, pair.result.metrics
    implementation = record.implementation or ""
    int8_inputs = sum(given.dtype in ("int8", "uint8") for given in ours.inputs_of(record))
    if family_of(record.op) not in ("conv", "linear") or not (
        _INT8_KERNEL.search(implementation) or int8_inputs > 1
    ):
        return None
    reason = why_no_vnni(ours.run.info, implementation)
    if not reason or not metrics or metrics.cosine < 0.8 or not all(given.same for given in pair.inputs):
        return None
    # Clipped terms can only pull the sums towards zero.
    if pair.basis != "values" or metrics.cosine * metrics.actual_norm >= metrics.reference_norm:
        return None
    evidence = (
        f"an int8 kernel whose sums fall short of the reference's, and {reason}",
        "without VNNI, pairs of products saturate at 16 bits; use 7-bit activations or weights",
    )
    return Diagnosis("saturation", evidence)


def add_context(pair: Pair, ours: Side) -> None:
    """Improve a diagnosis with what the rest of the run shows."""
    diagnosis, record = pair.result.diagnosis, pair.actual_record
    if diagnosis is None:
        return
    if record.op == "lift_fresh":
        pair.remarks.append("PyTorch only took these values from Python or NumPy: check preprocessing")
    elif is_random(record) and "dropout" not in record.op.lower():
        pair.remarks.append("this operator draws random numbers; give both runs the same seed")
    elif is_random(record):
        pair.remarks.append("dropout is random in training; give both runs the same seed, or turn it off")
    is_scattered = diagnosis.cause == "localized" and "scattered" in diagnosis.evidence[0]
    if diagnosis.cause == "unknown" or is_scattered:
        pair.result.diagnosis = _int8_saturation(pair, ours) or diagnosis
    elif diagnosis.cause == "nonfinite":
        earlier = [other for other in ours.subjects if other.seq < record.seq][-3:]
        for other in reversed(earlier):
            peak = max(abs(other.min or 0), abs(other.max or 0))
            if other.dtype == "float16" and peak > FLOAT16_MAX / 4:
                text = f"'{other.name}' had already reached {peak:.5g}, and float16 ends at 65504"
                pair.result.diagnosis = Diagnosis(diagnosis.cause, (*diagnosis.evidence, text))
                break
