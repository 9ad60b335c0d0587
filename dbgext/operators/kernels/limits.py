"""Keeps the arguments and shapes of an untrusted run from asking for any amount of memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

MOST_ELEMENTS = 1 << 28


def check_size(shape: Iterable[int]) -> None:
    """Raises ValueError for an array that is too large to make."""
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise ValueError("it would need too much memory")
