"""What the precision checker would have called a tensor, and what its MD5 would have been."""

from __future__ import annotations

import collections
import hashlib
import re

import numpy as np

from dbgext.runs.dump import tool_of
from dbgext.runs.run import Run
from dbgext.tensor.decode import Array
from dbgext.tensor.source import Tensor


def keys_of(run: Run) -> dict[int, str]:
    """By seq. The checker numbers the tensors of one name and direction, afresh in each iteration."""
    if tool_of(run) == "infinitrain":
        return {record.seq: record.name for record in run}
    counts: collections.Counter[tuple[int, str, str]] = collections.Counter()
    keys = {}
    for record in run:
        name = re.sub(r"\s", "_", re.sub(r":(in)?\d+$", "", record.name))
        phase = record.phase or "forward"
        index = counts[record.step, name, phase]
        counts[record.step, name, phase] += 1
        keys[record.seq] = f"{name}_{index}_{phase}" if index else f"{name}_{phase}"
    return keys


def _rounded(values: Array, tolerance: float) -> Array:
    """As the checker does it: by a product, and with halves away from zero, unlike NumPy's rounding."""
    with np.errstate(all="ignore"):
        steps = values.astype(np.float32).astype(np.float64) * (1.0 / tolerance)
        whole = np.trunc(steps)
        whole = np.where(np.abs(steps - whole) >= 0.5, whole + np.sign(steps), whole)
        return np.asarray((whole * tolerance).astype("<f4"))


def md5_of(tensor: Tensor, tolerance: float) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for box in tensor.tiles(in_order=True):
        values = tensor.read(box).reshape(-1)
        if tolerance:
            values = _rounded(values.real, tolerance)
        elif tensor.dtype.name == "bfloat16":
            values = (values.view("<u4") >> 16).astype("<u2")
        digest.update(values.tobytes())
    return digest.hexdigest()
