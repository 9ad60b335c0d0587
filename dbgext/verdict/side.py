"""One run's records, sorted into those that are judged and those that are only evidence."""

from __future__ import annotations

import collections
import math

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.operators import MOVES, family_of
from dbgext.verdict.summaries import has_statistics


def is_move(record: Record) -> bool:
    return family_of(record.op) in MOVES


def is_comparable(record: Record) -> bool:
    is_known = record.file is not None or record.hash is not None or has_statistics(record)
    return is_known and not record.error


class Side:
    """A traced operator's inputs are only evidence: they include folded weights and unfilled buffers."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.subjects: list[Record] = []
        self.setup: list[Record] = []  # weights in the making, which count once an operator reads them
        has_run_a_model = any(record.phase != "setup" for record in run)
        self.inputs: dict[int, list[Record]] = collections.defaultdict(list)  # by call
        self._first_uninitialized = min(
            (record.seq for record in run if record.uninitialized), default=math.inf
        )
        producing = {record.call for record in run if record.role == "output"} - {None}
        for record in run:
            if record.uninitialized:
                continue
            if record.phase == "setup" and has_run_a_model:
                self.setup += [record] if record.role == "output" else []
            elif (
                record.role == "input"
                and record.call is not None
                and record.call in producing
                and record.op != "input"
            ):
                self.inputs[record.call].append(record)
            else:
                self.subjects.append(record)

    def inputs_of(self, record: Record) -> list[Record]:
        return [] if record.call is None else self.inputs.get(record.call, [])

    def has_uninitialized_before(self, record: Record) -> bool:
        return self._first_uninitialized < record.seq
