"""Recording: a run written from a live program, within limits on disk and on history."""

from __future__ import annotations

import collections
import contextlib
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dbgext.capture.options import Limits
from dbgext.capture.stored_values import Contents, Files, default_budget
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import Result
from dbgext.runs.lines import Position, encode_line
from dbgext.runs.operators import OPERATORS, Input, Operator
from dbgext.runs.record import Record
from dbgext.runs.updates import Parameter
from dbgext.runs.weights import KEPT_FILE, kept_file, kept_part
from dbgext.runs.writer import RunWriter, lock_manifest
from dbgext.support.files import DiskFull
from dbgext.support.reading import PathLike
from dbgext.support.wording import counted, size_text
from dbgext.tensor.npy import save_npy, stored_bytes
from dbgext.tensor.source import Tensor

if TYPE_CHECKING:
    from dbgext.tensor.measurement import Measurement

_BYTES_PER_FILE = 128  # the header
_MOST_UNSTORED = 1 << 16
_FIRST_SIZE_TOLD = 256 << 20  # and then each time that it has doubled


@dataclass
class _Step:
    starts: tuple[Position, Position, Position]  # in operators.jsonl, steps.jsonl and the manifest
    first_seq: int
    unreadable: int = 0
    first_error: str | None = None
    files: dict[str, int] = field(default_factory=dict)  # with their sizes; no later step needs these


class Recording(RunWriter):
    def __init__(
        self,
        path: PathLike,
        limits: Limits,
        info: dict[str, Any],
        overwrite: bool = False,
        has_inputs: bool = False,
        say: Callable[[str], None] = lambda text: None,
    ) -> None:
        # A run with inputs is for replays, which need all of an operator's values.
        self.is_selective = not (has_inputs or limits.budget == math.inf)
        self._files = Files() if has_inputs or self.is_selective else None
        self._unstored: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._say, self._next_size_told = say, _FIRST_SIZE_TOLD
        self._limits = limits
        self._steps: collections.deque[_Step] = collections.deque()
        self._last_step = -1
        self._data_bytes = 0
        self._update_starts: collections.deque[tuple[int, Position]] = collections.deque()  # with their steps
        self._is_full = False
        self._kept: dict[str, int] = {}  # the files of weights, with their sizes
        # Each gives texts that a later line may be made from. A weight's file stays while one names it.
        self.remembered: dict[str, Callable[[], Iterable[str]]] = {}
        super().__init__(
            path, overwrite=overwrite, stats_only=limits.stats_only, hashes=limits.hashes, info=info
        )
        processes = max(info.get("world_size") or 1, 1)
        self._budget = default_budget(self.path, processes) if limits.budget is None else limits.budget

    @property
    def count(self) -> int:
        return self._manifest.count

    @property
    def keeps_values(self) -> bool:
        """Whether any more can be stored."""
        return not (self._limits.stats_only or self._is_full)

    @property
    def size(self) -> int:
        files = self._manifest, self._operators, self._results, self._updates
        return self._data_bytes + sum(each.size for each in files)

    def summary(self) -> str:
        return f"{counted(self.count, 'tensor')}, {size_text(self.size)}"

    def remark(self, text: str) -> None:
        self.info.setdefault("notes", []).append(text)
        self._say(f"note: {text}")

    def _tell_the_size(self) -> None:
        if (size := self.size) >= self._next_size_told:
            self._next_size_told = 1 << size.bit_length()
            is_capped = self.keeps_values and self._budget < math.inf
            cap = f"; beyond {size_text(int(self._budget))} it keeps only sketches" if is_capped else ""
            self._say(f"the run has grown to {size_text(size)}{cap}")

    def left_unstored(self, seq: int) -> None:
        """Note a record whose values a selective run has no use for."""
        self._unstored[seq] = None
        if len(self._unstored) > _MOST_UNSTORED:
            self._unstored.popitem(last=False)

    def is_unstored(self, seq: int | None) -> bool:
        return seq in self._unstored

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
        self._tell_the_size()

    @property
    def next_seq(self) -> int:
        return self._next_seq

    def add_lines(self, records: list[str], operators: list[str]) -> None:
        """Finished lines of the latest step, whose records are numbered from `next_seq`."""
        self._manifest.append("".join(records).encode(), len(records))
        self._next_seq += len(records)
        self._operators.append("".join(operators).encode(), len(operators))
        self._tell_the_size()

    def shared_file(self, contents: Contents) -> tuple[str | None, str | None]:
        """Return a record's `file` and `values_in`, if the run holds its bytes already."""
        if self._files is None:
            return None, None
        file = self._files.holding(contents)
        reshaped = None if file or not self.is_selective else self._files.holding_reshaped(contents)
        for step in self._steps:  # the file must now last as long as the latest step
            if (name := file or reshaped or "") in step.files:
                self._steps[-1].files[name] = step.files.pop(name)
        return file, reshaped

    def add_file(self, name: str, header: bytes, data: memoryview, contents: Contents, role: str) -> bool:
        """For a record that `add_lines` will get. False if a limit or a failure needs `add_tensor`'s care."""
        size, path = len(data) + _BYTES_PER_FILE, f"{self.path}/{name}"
        if self._data_bytes + size > self._budget:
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
        if is_whole:
            self._note_file(name, size, contents, role)
        else:
            os.unlink(path)
        return is_whole

    def _note_file(self, name: str, size: int, contents: Contents, role: str) -> None:
        self._data_bytes += size
        if self._files:
            self._files.note(contents, role, name)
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
        return self._add_with_file(record, self._measured(record, tensor))

    def add_tensor(self, record: Record, tensor: Tensor, known: Measurement | None, is_needed: bool) -> None:
        """Append a record, with its values if they are needed and there is room for them."""
        self._note_step(record.step)
        tensor, size = self._measured(record, tensor, known), stored_bytes(tensor) + _BYTES_PER_FILE
        contents = Contents(record.checksum, record.sketch, record.dtype, tensor.shape)
        is_needed = record.phase != "setup" and (is_needed or not self.is_selective)
        if is_needed and self.keeps_values:
            record.file, record.values_in = self.shared_file(contents)
        if is_needed and not (record.file or record.values_in) and self._has_room_for(size):
            try:
                self._note_file(self._add_with_file(record, tensor).file or "", size, contents, record.role)
                return
            except DiskFull:
                self._disk_filled_up()
        self._append(record)
        if not is_needed:
            self.left_unstored(record.seq)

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
        """Return whether a file may be written. Only --keep-last makes room again in a spent budget."""
        if not self.keeps_values or self._data_bytes + size <= self._budget:
            return self.keeps_values
        if "budget" not in self.info:
            self.info["budget"] = int(self._budget)
            budget = size_text(int(self._budget))
            self.remark(f"the --budget of {budget} is spent, so further tensors have only sketches")
        self._is_full = self._limits.keep_steps is None
        return False

    def _disk_filled_up(self) -> None:
        self._is_full = True
        self._add_gap(Gap("the disk filled up, so later tensors have only statistics", GapCode.NO_SPACE))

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
        if self._files:
            self._files.forget(oldest.files)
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
