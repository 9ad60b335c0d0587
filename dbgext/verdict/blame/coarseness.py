"""Coarseness: the type or grid that a weight has been rounded to, whichever type it is stored in."""

from __future__ import annotations

import math
from typing import NamedTuple

from dbgext.operators.kernels.pointwise import rounded_to
from dbgext.runs.operators import Input
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, GGML_BLOCKS, DType
from dbgext.tensor.roundings import PER_EPSILON, PER_STEP, rounding_in
from dbgext.verdict.measuring import CODES, is_narrow
from dbgext.verdict.side import dtype_of, size_of


class Coarseness(NamedTuple):
    error: float  # the relative L2 error that rounding to it makes
    name: str

    @property
    def dtype(self) -> DType:
        """The finest float type whose ceiling suits a model with such weights."""
        if self.error <= DTYPES["float16"].eps:
            return DTYPES["float16"]
        return DTYPES["bfloat16" if self.error <= 4 * DTYPES["bfloat16"].eps else "float8_e4m3fn"]


def coarseness_of(weight: Input, values: Array | None) -> Coarseness | None:
    """`values` are those that the run kept, which may be a corner."""
    dtype = dtype_of(weight)
    if dtype in GGML_BLOCKS:
        return Coarseness(2 ** (1 - 8 * dtype.size / dtype.group), dtype.name)
    if dtype.name in CODES and weight.norm and len(weight.shape or ()) > 1:
        return Coarseness(PER_STEP * math.sqrt(size_of(weight)) / weight.norm, dtype.name)
    name, error = weight.rounded_to, weight.rounding_error
    if values is not None:  # they are more than the recorder looked at
        name, error = rounding_in(values, dtype) or (None, None)
    if name and error:
        return Coarseness(error, name)
    return Coarseness(PER_EPSILON * dtype.eps, dtype.name) if is_narrow(dtype) else None


def rounded_from(weight: Input, original: Input) -> Coarseness | None:
    """Return the type that rounds one weight's extremes to another's. Two values alone show no rounding."""
    ends, exact = (weight.min, weight.max), (original.min, original.max)
    for name in ("float16", "bfloat16") if ends != exact else ():
        if all(wide is not None and end == rounded_to(wide, name) for end, wide in zip(ends, exact)):
            return Coarseness(PER_EPSILON * DTYPES[name].eps, name)
    return None
