"""Extremes: where values first came close to the largest of their type, on their way to an overflow."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable

from dbgext.capture.held import Input
from dbgext.runs.record import Record

_LIMITS = {"float16": 65504.0, "bfloat16": 3.3895313892515355e38, "float32": 3.4028234663852886e38}
_MOST_RECORDS = 1 << 12


def peak_near_limit(record: Record) -> float | None:
    """Its largest finite magnitude, if that is above half the limit. The type's lowest value is a mask."""
    limit = _LIMITS.get(record.dtype or "")
    if limit is None:
        return None
    peak = max((abs(end) for end in (record.min, record.max) if end is not None and end != -limit), default=0)
    return peak if peak > limit / 2 else None


class Extremes:
    def __init__(self) -> None:
        self._origins: OrderedDict[int, Record] = OrderedDict()  # by the seq of each record near its limit

    def note(self, record: Record, inputs: Iterable[Input]) -> None:
        if peak_near_limit(record):
            self._origins[record.seq] = self.origin_of(inputs, record) or record
            if len(self._origins) > _MOST_RECORDS:
                self._origins.popitem(last=False)

    def origin_of(self, inputs: Iterable[Input], output: Record) -> Record | None:
        """The first record in an unbroken line of such values that leads to an operator's output."""
        origins = (self._origins.get(seq) for each in inputs for seq in each.producers)
        of_its_type = (each for each in origins if each and each.dtype == output.dtype)
        return min(of_its_type, key=lambda each: each.seq, default=None)
