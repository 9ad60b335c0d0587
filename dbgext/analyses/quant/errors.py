"""How far a quantised tensor is from its float tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from dbgext.analyses.quant.pairing import Link
from dbgext.analyses.quant.sampling import float_tiles
from dbgext.analyses.quant.scheme import Scheme
from dbgext.analyses.quant.selection import is_codes


class Errors(NamedTuple):
    total: float  # relative L2
    before_rounding: float  # what would be left if the float run had gone through the same scheme
    at_limits: float  # the share of codes at an end of their range, unless that end stands for 0
    nonfinite: int  # where the float tensor is finite


def errors_of(link: Link, scheme: Scheme | None, unit: float) -> Errors:
    """`unit` is the size of the float values, and keeps their squares in range."""
    signal = noise = early_noise = 0.0
    at_limits = nonfinite = 0
    for box, values in float_tiles([link.floats]):
        ours, ideal = link.quantised.read(box).astype(np.float64), values
        if scheme:
            codes = ours if is_codes(link.record) else scheme.unclipped_codes(ours, box)
            ours = scheme.dequantised(codes, box) if is_codes(link.record) else ours
            ideal = scheme.round_trip(values, box)
            at_limits += sum(int((codes == end).sum()) for end in scheme.limits if end != scheme.zero_point)
        nonfinite += int(np.count_nonzero(np.isfinite(values) & ~np.isfinite(ours)))
        keep = np.isfinite(values) & np.isfinite(ours)
        signal += float(np.square(values / unit).sum(where=keep))
        noise += float(np.square((ours - values) / unit).sum(where=keep))
        early_noise += float(np.square((ours - ideal) / unit).sum(where=keep))
    # Against a tensor of zeros, any difference is as large as the only signal there is.
    total, early = (math.sqrt(each / (signal or each or 1)) for each in (noise, early_noise))
    return Errors(total, early, at_limits / link.floats.size, nonfinite)
