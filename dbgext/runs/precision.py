"""What a record's `rounds_to`, `summation` and `implementation` say about its rounding."""

from __future__ import annotations

TF32 = "tfloat32"
CUDNN = "cuDNN"

# The values of `summation`.
ATOMIC = "atomic"  # in an order that varies from run to run
SPLIT = "split"  # in a few parts, each of which is rounded to the result's 16-bit type
NARROW = "narrow"  # in an accumulator that has about float16's digits
