"""What the forward pass's noise does to gradients, where it takes an element over a kink such as a ReLU's."""

from __future__ import annotations

import math
from collections.abc import Iterable

from dbgext.runs.aten_kinds import base_name
from dbgext.runs.record import Record

KINKS = ("relu", "relu6", "leaky_relu", "hardtanh", "clamp", "clamp_min", "threshold", "prelu")
_LUCK = 1.5


def error_from_kinks(healthy: Iterable[tuple[Record, float]]) -> float:
    """Return the relative L2 error to expect in gradients, given that of each output that passed.

    The share of the elements that change sides is about the relative noise, and each changes wholly.
    """
    forward = ((base_name(record.op), error) for record, error in healthy if record.phase == "forward")
    return _LUCK * math.sqrt(sum(error for name, error in forward if name in (*KINKS, "max_pool")))
