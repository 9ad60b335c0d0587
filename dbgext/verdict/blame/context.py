"""Improving a diagnosis with what the rest of the run shows."""

from __future__ import annotations

import re
from collections.abc import Sequence

from dbgext.numerics.causes.suspect import APPROXIMATE, UNRELATED, Diagnosis
from dbgext.numerics.derived import box_around
from dbgext.numerics.metrics import FLOAT16_MAX
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.verdict.blame.arguments import own_arguments
from dbgext.verdict.blame.chance import advice_on_chance
from dbgext.verdict.environment import why_no_vnni
from dbgext.verdict.measuring import CODES
from dbgext.verdict.result import Pair
from dbgext.verdict.side import Side, size_of

_SAMPLED = 1 << 18
_INT8_KERNEL = re.compile(r"x8s8|u8s8|s8s8|int8", re.IGNORECASE)


def _falls_short(pair: Pair) -> bool:
    """Whether the values vary less than the reference's, around whichever zero point they have."""
    tensors = pair.open()
    sample = box_around(tensors[0].shape, [0] * len(tensors[0].shape), _SAMPLED)
    ours, theirs = (each.read(sample).astype(float).reshape(-1) for each in tensors)
    ours, theirs = ours - ours.mean(), theirs - theirs.mean()
    return bool(ours @ theirs < theirs @ theirs)


def _int8_saturation(pair: Pair, ours: Side) -> Diagnosis | None:
    """Without VNNI, x86 adds pairs of 8-bit products in 16 bits. The sums clip deep inside the kernel."""
    record, metrics = pair.actual_record, pair.result.metrics
    implementation = record.implementation or ""
    inputs: Sequence[Record | Input] = ours.given(record) or ours.inputs_of(record)
    int8_inputs = sum(given.dtype in ("int8", "uint8") and size_of(given) > 1 for given in inputs)
    is_int8 = _INT8_KERNEL.search(implementation) or int8_inputs > 1 or record.rounds_to == "int8"
    if ours.kind(record) not in (Kind.CONVOLUTION, Kind.MATMUL) or not (is_int8 or record.dtype in CODES):
        return None
    reason = why_no_vnni(ours.run.info, implementation)
    if not reason or not metrics or metrics.cosine < 0.8 or not all(given.same for given in pair.inputs):
        return None
    # Clipped terms can only pull the sums towards zero.
    if pair.basis != "values" or not _falls_short(pair):
        return None
    evidence = (
        f"an int8 kernel whose sums fall short of the reference's, and {reason}",
        "without VNNI, pairs of products saturate at 16 bits; use 7-bit activations or weights",
    )
    return Diagnosis("saturation", evidence)


def _without_guesses(pair: Pair, diagnosis: Diagnosis) -> Diagnosis:
    """Two tensors alone can only suggest causes. The graph has settled some of them."""
    settled = {UNRELATED: "the values are unrelated"} if pair.reason or pair.edges_agreed else {}
    if pair.reason:
        inside = "an approximate function or a narrower type inside the operator would do this"
        settled[APPROXIMATE] = inside if pair.reason.kind in ("kernel", "strides") else ""
    evidence = (settled.get(each, each) for each in diagnosis.evidence)
    return Diagnosis(diagnosis.cause, tuple(filter(None, evidence)))


def _is_shown(name: str, value: object) -> bool:
    return value not in (None, "", []) and not name.endswith("_views")


def add_context(pair: Pair, ours: Side, theirs: Side) -> None:
    record = pair.actual_record
    if pair.result.diagnosis is None:
        return
    diagnosis = pair.result.diagnosis = _without_guesses(pair, pair.result.diagnosis)
    named = (own_arguments(ours, record), own_arguments(theirs, pair.reference_record))
    pair.arguments = tuple(
        {key: value for key, value in each.items() if _is_shown(key, value)} for each in named
    )
    if record.op == "lift_fresh":
        pair.remarks.append("PyTorch only took these values from Python or NumPy: check preprocessing")
    elif advice := advice_on_chance(ours, record, pair.reference_record):
        pair.remarks.append(advice)
    is_named = pair.reason and pair.reason.kind in ("weights", "argument")
    if diagnosis.cause in ("unknown", "localized") and not is_named:
        pair.result.diagnosis = _int8_saturation(pair, ours) or diagnosis
    elif diagnosis.cause == "nonfinite":
        earlier = [other for other in ours.subjects if other.seq < record.seq][-3:]
        for other in reversed(earlier):
            peak = max(abs(other.min or 0), abs(other.max or 0))
            if other.dtype == "float16" and peak > FLOAT16_MAX / 4:
                text = f"'{other.name}' had already reached {peak:.5g}, and float16 ends at 65504"
                pair.result.diagnosis = Diagnosis(diagnosis.cause, (*diagnosis.evidence, text))
                break
