"""Mark: what a page says about one tensor, wherever it draws it."""

from __future__ import annotations

import math
from typing import NamedTuple

from dbgext.verdict.result import INHERITED, ORIGIN

UNJUDGED = "unjudged"
_SEVERITY = {ORIGIN: 2, INHERITED: 1}
_DECADES = 8  # float32's rounding is at the low end


class Mark(NamedTuple):
    status: str  # one of a Pair's, or UNJUDGED
    label: str = ""
    error: float = 0.0

    @property
    def severity(self) -> tuple[int, float]:
        return _SEVERITY.get(self.status, 0), self.error

    @property
    def heat(self) -> float:
        """From 0 for no error to 1 for a relative error of 1 or more, on a logarithmic scale."""
        return round(min(max(1 + math.log10(self.error) / _DECADES, 0), 1), 2) if self.error > 0 else 0


NO_MARK = Mark(UNJUDGED)
