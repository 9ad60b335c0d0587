"""What a record's `rounds_to`, `summation` and `implementation` say about its rounding."""

from __future__ import annotations

import math

from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import DTYPES, DType

TF32 = "tfloat32"
TFLOAT32 = DType(TF32, "float", 4, "<f4", 2.0**-10)  # no tensor is stored in it
CUDNN = "cuDNN"

# The values of `summation`.
ATOMIC = "atomic"  # in an order that varies from run to run
SPLIT = "split"  # in a few parts, each of which is rounded to the result's 16-bit type
NARROW = "narrow"  # in an accumulator that has about float16's digits

_FLOAT32 = DTYPES["float32"]
_PER_ROUNDING = 0.25  # epsilons of relative L2 error
_TERMS_AT_ONCE = 16  # that a tensor core adds before it rounds
_TERMS_IN_A_PART, _MOST_PARTS = 128, 32
_OF_A_TRANSFORM = 256  # epsilons, for Winograd's and the FFT's convolutions


def rounded_to(record: Record) -> DType | None:
    """Return the float type that a record's operator may round its operands to."""
    dtype = TFLOAT32 if record.rounds_to == TF32 else DTYPES.get(record.rounds_to or "")
    return dtype if dtype and dtype.eps else None


def summing_error(operator: Operator | None, record: Record) -> float:
    """Return the relative L2 error that an operator's way of adding may make, beyond an ordinary sum's."""
    dtype = DTYPES.get(record.dtype or "")
    if not (operator and dtype and dtype.eps and (record.summation or record.implementation == CUDNN)):
        return 0.0
    wide = min(dtype.eps, _FLOAT32.eps)
    if operator.kind is Kind.CONVOLUTION and record.implementation == CUDNN:
        return _OF_A_TRANSFORM * wide
    *_, second, largest = sorted([1, 1, *(math.prod(each.shape or ()) for each in operator.inputs)])
    made = max(math.prod(record.shape or ()), 1)
    if record.summation == ATOMIC:  # in its own type, and only some places may get terms at all
        roundings, eps = largest / max(made - (record.zeros or 0), 1), dtype.eps
    elif record.summation == NARROW:
        roundings, eps = math.sqrt(largest * second / made) / _TERMS_AT_ONCE, DTYPES["float16"].eps
    elif record.summation == SPLIT:
        roundings, eps = min(math.sqrt(largest * second / made) // _TERMS_IN_A_PART, _MOST_PARTS), dtype.eps
    else:
        return 0.0
    return _PER_ROUNDING * eps * math.sqrt(roundings)
