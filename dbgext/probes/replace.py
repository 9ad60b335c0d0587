"""Overwriting each output with a reference run's, so that no operator inherits another's error."""

from __future__ import annotations

from collections import Counter
from typing import Optional

from dbgext.errors import DbgextError
from dbgext.native.process import Process
from dbgext.runs.opening import open_run
from dbgext.runs.record import Record
from dbgext.tensor.scatter import check_writable, write_tensor
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView

_Key = tuple[int, str, str, Optional[str], int]


class _Places:
    """An output is known by its step, its names, the output before it, and how often those have recurred."""

    def __init__(self) -> None:
        self._previous: dict[int | None, tuple[int, str]] = {}
        self._seen: Counter[tuple[int, str, str, str | None]] = Counter()

    def key(self, record: Record) -> _Key:
        step, before = self._previous.get(record.thread, (-1, ""))
        self._previous[record.thread] = record.step, record.name
        place = (record.step, record.name, record.op, before if step == record.step else None)
        self._seen[place] += 1
        return (*place, self._seen[place])


def _has_values(record: Record) -> bool:
    is_output = record.role == "output" and record.phase != "setup"
    return is_output and not record.uninitialized and record.error is None


class Replacer:
    def __init__(self, path: str, rank: int | None) -> None:
        run = open_run(path)
        self._run = run.ranks.get(rank, run) if rank is not None else run
        places = _Places()
        self._reference = {places.key(record): record for record in self._run.records if _has_values(record)}
        if not any(record.file for record in self._reference.values()):
            raise DbgextError(
                f"{path} has no output values to replace with", "record it without --stats-only"
            )
        self._places = _Places()
        self._planned: list[tuple[TensorView, Tensor]] = []
        self.replaced = 0
        self.skipped: Counter[str] = Counter()

    def plan(self, record: Record, view: TensorView | None, is_view: bool) -> None:
        """Mark an output's record, before it is written, if the output can be replaced."""
        if view is None or not _has_values(record):
            return
        partner = self._reference.get(self._places.key(record))
        if is_view or view.size == 0:  # writing to a view would change the operator's input
            return
        try:
            if partner is None or partner.file is None:
                raise DbgextError("the reference has no values for the same operator at the same place")
            values = self._run.tensor(partner)
            both_float = values.dtype.kind == view.dtype.kind == "float"
            if values.shape != view.shape or not (both_float or values.dtype == view.value_dtype):
                raise DbgextError("the reference has another shape or type there")
            check_writable(view)
        except DbgextError as error:
            self.skipped[error.cause] += 1
            return
        record.replaced = True
        self._planned.append((view, values))

    def apply(self, process: Process) -> None:
        """Once the run has the operator's own outputs."""
        planned, self._planned = self._planned, []
        for view, values in planned:
            write_tensor(ViewTensor(view, process.memory), values, process.write, exact=False)
            self.replaced += 1

    def summary(self) -> str:
        skipped = "".join(f"; {count} were left alone, since {why}" for why, count in self.skipped.items())
        return f"{self.replaced} outputs were replaced by the reference's{skipped}"
