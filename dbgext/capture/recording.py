"""Recording: a run written from a live program, within limits on disk and on history."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from dbgext.capture.options import Limits
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import Result
from dbgext.runs.lines import Position, encode_line
from dbgext.runs.operators import OPERATORS, Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.updates import Parameter
from dbgext.runs.weights import KEPT_FILE, hash_of, kept_file, kept_part
from dbgext.runs.writer import RunWriter, lock_manifest
from dbgext.support.files import DiskFull
from dbgext.support.reading import PathLike
from dbgext.tensor.npy import save_npy, stored_bytes
from dbgext.tensor.source import Tensor

_BYTES_PER_FILE = 128  # the header
_MOST_SHARED = 1 << 14  # in each of the two tables
_VALUES = ("shape", "dtype", "min", "max", "mean", "nan", "inf", "first_nan", "negative_inf", "file")

_Contents = tuple[str, tuple[int, ...], str]  # a hash, a shape and a type


@dataclass
class _Step:
    starts: tuple[Position, Position, Position]  # in operators.jsonl, steps.jsonl and the manifest
    first_seq: int
    unreadable: int = 0
    first_error: str | None = None
    files: dict[str, int] = field(default_factory=dict)  # with their sizes; no later step needs these


class _SavedValues:
    """The records that have files, by their contents."""

    def __init__(self) -> None:
        # Outputs have a table of their own, so that they cannot push the weights out.
        self._tables: dict[str, collections.OrderedDict[_Contents, Record]] = {
            role: collections.OrderedDict() for role in ("input", "output")
        }

    def note(self, contents: _Contents, record: Record) -> None:
        table = self._tables[record.role]
        table[contents] = record
        table.move_to_end(contents)
        if len(table) > _MOST_SHARED:
            table.popitem(last=False)

    def find(self, contents: _Contents) -> Record | None:
        for table in self._tables.values():
            if contents in table:
                table.move_to_end(contents)
                return table[contents]
        return None

    def forget(self, files: dict[str, int]) -> None:
        for table in self._tables.values():
            for contents in [key for key, record in table.items() if record.file in files]:
                del table[contents]


class Recording(RunWriter):
    def __init__(
        self,
        path: PathLike,
        limits: Limits,
        info: dict[str, Any],
        overwrite: bool = False,
        shares: bool = False,
    ) -> None:
        """With `shares`, a record may name the file of an earlier one that has the same values."""
        self._saved = _SavedValues() if shares and not limits.stats_only else None
        self._limits = limits
        self._has_checksums = limits.stats_only or limits.hashes
        self._steps: collections.deque[_Step] = collections.deque()
        self._last_step = -1
        self._data_bytes = 0
        self._update_starts: collections.deque[tuple[int, Position]] = collections.deque()  # with their steps
        self._is_disk_full = False
        self._kept: dict[str, int] = {}  # the files of weights, with their sizes
        # Each gives texts that a later line may be made from. A weight's file stays while one names it.
        self.remembered: dict[str, Callable[[], Iterable[str]]] = {}
        super().__init__(
            path, overwrite=overwrite, stats_only=limits.stats_only, hashes=limits.hashes, info=info
        )

    @property
    def count(self) -> int:
        return self._manifest.count

    @property
    def keeps_values(self) -> bool:
        return not self._limits.stats_only

    def kept_from(self, step: int) -> int:
        """The first seq that stays in the run for as long as this step does."""
        self._note_step(step)
        return self._steps[-1].first_seq if self._steps else 0

    @property
    def gaps(self) -> list[Gap]:
        return self._all_gaps()

    @property
    def first_error(self) -> str | None:
        return self._first_error

    def add_gap(self, reason: Gap) -> None:
        self._add_gap(reason)

    def save_info(self, finished: bool) -> None:
        with contextlib.suppress(DiskFull):
            self._save_info(finished)

    def finish(self, gaps: list[Gap]) -> None:
        self._gaps += gaps
        if self._steps:
            self.remembered.clear()
            self._drop_unnamed_weights()
        try:
            self.close()
        except DiskFull:
            text = "the disk is full, so run.json could not be finished"
            self._gaps.append(Gap(text, GapCode.NO_SPACE))

    def add_operator(self, operator: Operator) -> None:
        self._note_step(operator.step)
        self._add_operator(operator)

    @property
    def next_seq(self) -> int:
        return self._next_seq

    def add_lines(self, records: list[str], operators: list[str]) -> None:
        """Finished lines of the latest step, whose records are numbered from `next_seq`."""
        self._manifest.append("".join(records).encode(), len(records))
        self._next_seq += len(records)
        self._operators.append("".join(operators).encode(), len(operators))

    def add_file(self, name: str, header: bytes, data: memoryview) -> bool:
        """For a record that `add_lines` will get. False if a limit or a failure needs `add_tensor`'s care."""
        size, budget, path = len(data) + _BYTES_PER_FILE, self._limits.budget, f"{self.path}/{name}"
        if self._is_disk_full or (budget is not None and self._data_bytes + size > budget):
            return False
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except OSError:
            return False
        try:
            is_whole = os.writev(descriptor, (header, data)) == len(header) + len(data)
        except OSError:
            is_whole = False
        finally:
            os.close(descriptor)
        self._note_file(name, size) if is_whole else os.unlink(path)
        return is_whole

    def _note_file(self, name: str, size: int) -> None:
        self._data_bytes += size
        if self._steps:
            self._steps[-1].files[name] = size

    def add_results(self, results: list[Result]) -> None:
        self._add_results(results)

    def add_update(self, lines: list[Parameter]) -> None:
        """Under --keep-last the last two stay, even if their steps do not."""
        starts, keep_steps = self._update_starts, self._limits.keep_steps
        if keep_steps is not None:
            starts.append((lines[0].step, self._updates.end))
            while len(starts) > 2 and starts[0][0] <= self._last_step - keep_steps:
                starts.popleft()
            self._updates.drop_before(starts[0][1])
        self._updates.append(b"".join(encode_line(each.to_json()) for each in lines), len(lines))

    def add_without_values(self, record: Record) -> Record:
        self._note_step(record.step)
        self._append(record)
        if record.error and self._steps:
            step = self._steps[-1]
            step.unreadable += 1
            step.first_error = step.first_error or f"{record.name}: {record.error}"
        return record

    def add_dump(self, record: Record, tensor: Tensor) -> Record:
        """A tensor that the user asked for by name keeps its values, whatever the limits."""
        self.stats_only = False
        return self._add_tensor(record, tensor)

    def add_tensor(self, record: Record, tensor: Tensor, may_share: bool = False) -> Record:
        self._note_step(record.step)
        if self._saved is None or record.phase == "setup":
            return self._add_own(record, tensor)
        contents = (hash_of(tensor), tensor.shape, tensor.dtype.name)
        earlier = self._saved.find(contents) if may_share else None
        if earlier is None:
            if self._add_own(record, tensor).file:
                self._saved.note(contents, record)
            return record
        for name in _VALUES:
            setattr(record, name, getattr(earlier, name))
        record.hash, record.checksum = earlier.hash, earlier.checksum
        for step in self._steps:  # the file must now last as long as the latest step
            if record.file in step.files:
                self._steps[-1].files[record.file] = step.files.pop(record.file)
        return self._append(record)

    def keep(self, described: Input, tensor: Tensor) -> str | None:
        """Return the file with a weight's values or its corner, or None if there is no room for one."""
        name = described.file or kept_file(described)
        if name not in self._kept:
            part = kept_part(tensor)
            if not self._has_room_for(size := stored_bytes(part) + _BYTES_PER_FILE):
                return None
            try:
                save_npy(self.path / name, part)
            except DiskFull:
                self._disk_filled_up()
                return None
            self._kept[name] = size
            self._data_bytes += size
        return name

    def _has_room_for(self, size: int) -> bool:
        """Return whether a file may be written. If the budget forbids it, the run gets a gap."""
        budget = self._limits.budget
        if self._limits.stats_only or self._is_disk_full:
            return False
        if budget is not None and self._data_bytes + size > budget:
            text = f"the disk budget of {budget} bytes ran out, so some tensors have only statistics"
            self._add_gap(Gap(text, GapCode.NO_SPACE))
            return False
        return True

    def _disk_filled_up(self) -> None:
        self._is_disk_full = True
        self._add_gap(Gap("the disk filled up, so later tensors have only statistics", GapCode.NO_SPACE))

    def _add_own(self, record: Record, tensor: Tensor) -> Record:
        size = stored_bytes(tensor) + _BYTES_PER_FILE
        self.stats_only = record.phase == "setup" or not self._has_room_for(size)
        try:
            self._add_tensor(record, tensor)
        except DiskFull:
            if self.stats_only:
                raise
            self._disk_filled_up()
            return self._add_own(record, tensor)
        if record.file:
            self._note_file(record.file, size)
        return record

    def _note_step(self, step: int) -> None:
        if self._limits.keep_steps is not None and step > self._last_step:
            self._last_step = step
            starts = (self._operators.end, self._results.end, self._manifest.end)
            self._steps.append(_Step(starts, self._next_seq))
            if len(self._steps) > self._limits.keep_steps:
                self._drop_oldest_step()

    def _drop_oldest_step(self) -> None:
        """Operators go before their records, and those before their files, so nothing names what is gone."""
        operators, results, manifest = self._steps[1].starts
        self._operators.drop_before(operators)
        self._results.drop_before(results)
        self._manifest.drop_before(manifest, lambda descriptor: lock_manifest(descriptor, self.path))
        oldest = self._steps.popleft()
        self._unreadable -= oldest.unreadable
        self._first_error = next((step.first_error for step in self._steps if step.first_error), None)
        self.info["dropped_steps"] = self.info.get("dropped_steps", 0) + 1
        if self._saved:
            self._saved.forget(oldest.files)
        for file, size in oldest.files.items():
            (self.path / file).unlink(missing_ok=True)
            self._data_bytes -= size
        self._drop_unnamed_weights()

    def _drop_unnamed_weights(self) -> None:
        def lines() -> list[str]:
            with contextlib.suppress(FileNotFoundError):
                return [(self.path / OPERATORS).read_text()]
            return []

        unnamed = set(self._kept)
        for texts in (lines, *self.remembered.values()):
            if unnamed:
                unnamed.difference_update(KEPT_FILE.findall(" ".join(texts())))
        for file in unnamed:
            (self.path / file).unlink(missing_ok=True)
            self._data_bytes -= self._kept.pop(file)
