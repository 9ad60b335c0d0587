"""Overwriting each output with a reference run's, so that no operator inherits another's error."""

from __future__ import annotations

from collections import Counter
from typing import Optional

from dbgext.api.opening import open_run
from dbgext.capture.calls import Operand
from dbgext.capture.program import Program
from dbgext.runs.graph import RESULT_COPY
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.scatter import check_writable, write_tensor
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView
from dbgext.verdict.families import epilogue
from dbgext.verdict.pairing.places import distance, nearest_first
from dbgext.verdict.pairing.probing import TWIN

_Key = tuple[int, str, str, Optional[str], int]
_MOST_FUSED = 3


class _Places:
    """An output is known by its step, its names, the output before it, and how often those have recurred."""

    def __init__(self, names: set[str]) -> None:
        """Only `names` count as the output before, so an operator that one side inserts hides no other."""
        self._names = names
        self._previous: dict[int | None, tuple[int, str]] = {}
        self._seen: Counter[tuple[int, str, str, str | None]] = Counter()

    def key(self, record: Record) -> _Key:
        step, before = self._previous.get(record.thread, (-1, ""))
        if record.name in self._names:
            self._previous[record.thread] = record.step, record.name
        place = (record.step, record.name, record.op, before if step == record.step else None)
        self._seen[place] += 1
        return (*place, self._seen[place])


def _has_values(record: Record) -> bool:
    is_output = record.role == "output" and record.phase != "setup" and record.op != RESULT_COPY
    return is_output and not record.uninitialized and record.error is None


class Replacer:
    def __init__(self, path: str, rank: int | None) -> None:
        run = open_run(path)
        self._run = run.ranks.get(rank or 0, run)
        self._outputs = list(filter(_has_values, self._run.records))
        names = {record.name for record in self._outputs}
        places = _Places(names)
        self._reference = {places.key(record): place for place, record in enumerate(self._outputs)}
        if not any(record.file for record in self._outputs):
            raise DbgextError(
                f"{path} has no output values to replace with", "record it without --stats-only"
            )
        self._places = _Places(names)
        self._planned: list[tuple[TensorView, int]] = []
        self.replaced = 0
        self.skipped: Counter[str] = Counter()

    def plan(self, record: Record, found: Operand, is_view: bool) -> None:
        """Mark an output's record, before it is written, if the output can be replaced."""
        if (view := found.view) is None or not _has_values(record):
            return
        place = self._reference.get(self._places.key(record))
        if is_view or view.size == 0:  # writing to a view would change the operator's input
            return
        try:
            if found.lacks_values:
                raise DbgextError("a CUDA graph made them")
            if found.memory is not None:
                raise DbgextError("they are in a device's memory")
            if place is None or not self._outputs[place].has_values:
                raise DbgextError("the reference has no values for the same operator at the same place")
            values = self._run.tensor(self._outputs[place])
            both_float = values.dtype.kind == view.dtype.kind == "float"
            if values.shape != view.shape or not (both_float or values.dtype == view.value_dtype):
                raise DbgextError("the reference has another shape or type there")
            check_writable(view)
        except DbgextError as error:
            self.skipped[error.cause] += 1
            return
        record.replaced = True
        self._planned.append((view, place))

    def _values_for(self, ours: Tensor, place: int) -> Tensor:
        """An operator that has absorbed the next few, as when a norm is folded, gets the last's values."""
        own = self._outputs[place]
        values = self._run.tensor(own)
        fused = list(epilogue(self._run, own, self._outputs[place + 1 : place + 1 + _MOST_FUSED]))
        if not fused or ours.dtype.kind != "float" or (error := distance(ours, values)) < TWIN:
            return values
        nearer = [each for gap, each in nearest_first(self._run, ours, fused) if gap < error / 2]
        return self._run.tensor(nearer[0]) if nearer else values

    def apply(self, program: Program) -> None:
        """Once the run has the operator's own outputs."""
        planned, self._planned = self._planned, []
        for view, place in planned:
            ours = ViewTensor(view, program.memory)
            write_tensor(ours, self._values_for(ours, place), program.write, exact=False)
            self.replaced += 1

    def summary(self) -> str:
        skipped = "".join(f"; {count} were left alone, since {why}" for why, count in self.skipped.items())
        return f"{self.replaced} outputs were replaced by the reference's{skipped}"
