"""Suspect: the operator that an error is laid to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Optional

from dbgext.runs.record import Record
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.result import Reason

# Judges two more records by the standard of a neighbouring pair. None if they cannot be compared.
Retry = Callable[[Record, Record, Judged], Optional[Judged]]

_MOST_NAMED = 3


class Suspect(NamedTuple):
    judged: Judged  # the pair that shows the error
    remarks: tuple[str, ...] = ()
    reason: Reason | None = None
    culprit: Record | None = None  # if it is an unpaired operator before that pair
    inputs_agreed: bool = False

    @staticmethod
    def remarks_on_unpaired(records: Sequence[Record]) -> tuple[str, ...]:
        names = ", ".join(f"'{record.name}'" for record in records[-_MOST_NAMED:])
        more = f" and {len(records) - _MOST_NAMED:,} more" if len(records) > _MOST_NAMED else ""
        poisoned = [f"'{record.name}' already holds {record.nan:,} NaN" for record in records if record.nan]
        return f"the fault may lie just before it, in the unpaired {names}{more}", *poisoned[:1]
