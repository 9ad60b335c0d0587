"""Recording: a run written from a live program, within limits on disk and on history."""

from __future__ import annotations

import collections
import contextlib
import itertools
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from dbgext.record.options import Limits
from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.operators import OPERATORS, Operator
from dbgext.runs.record import MANIFEST, Record
from dbgext.runs.writer import RunWriter, already_a_run, lock_manifest
from dbgext.support.files import DiskFull, replacing, write_at, write_error
from dbgext.support.reading import PathLike
from dbgext.tensor.npy import stored_bytes
from dbgext.tensor.source import Tensor

_BYTES_PER_FILE = 128  # the header


class _Step(NamedTuple):
    manifest_start: int
    first_seq: int
    files: dict[str, int]


def check_unused(folder: Path) -> None:
    if (folder / MANIFEST).exists():
        raise already_a_run(folder)


def unused_folder(stem: str = "dbgext-run", first: int = 1) -> Path:
    """Makes the folder, so that a recording which starts at the same moment takes the next."""
    for number in itertools.count(first):
        path = Path(f"{stem}-{number}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
        except OSError as error:
            raise write_error(path, error) from None
    return path


class Recording(RunWriter):
    def __init__(self, path: PathLike, limits: Limits, info: dict[str, Any], overwrite: bool = False) -> None:
        self._limits = limits
        self._steps: collections.deque[_Step] = collections.deque()
        self._last_step = -1
        self._data_bytes = 0
        self._is_disk_full = False
        super().__init__(
            path, overwrite=overwrite, stats_only=limits.stats_only, hashes=limits.hashes, info=info
        )

    @property
    def count(self) -> int:
        return self._count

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
        try:
            self.close()
        except DiskFull:
            text = "the disk is full, so run.json could not be finished"
            self._gaps.append(Gap(text, GapCode.NO_SPACE))

    def add_operator(self, operator: Operator) -> None:
        self._add_operator(operator)

    def add_step_outputs(self, step: int, seqs: list[int]) -> None:
        self._add_step_outputs(step, seqs)

    def add_without_values(self, record: Record) -> Record:
        self._note_step(record.step)
        return self._append(record)

    def add_dump(self, record: Record, tensor: Tensor) -> Record:
        """A tensor that the user asked for by name keeps its values, whatever the limits."""
        self.stats_only = False
        return self._add_tensor(record, tensor)

    def add_tensor(self, record: Record, tensor: Tensor) -> Record:
        self._note_step(record.step)
        size, budget = stored_bytes(tensor) + _BYTES_PER_FILE, self._limits.budget
        self.stats_only = self._limits.stats_only or self._is_disk_full or record.phase == "setup"
        if not self.stats_only and budget is not None and self._data_bytes + size > budget:
            self.stats_only = True
            text = f"the disk budget of {budget} bytes ran out, so some tensors have only statistics"
            self._add_gap(Gap(text, GapCode.NO_SPACE))
        try:
            self._add_tensor(record, tensor)
        except DiskFull:
            if self.stats_only:
                raise
            self._is_disk_full = True
            text = "the disk filled up, so later tensors have only statistics"
            self._add_gap(Gap(text, GapCode.NO_SPACE))
            return self.add_tensor(record, tensor)
        if record.file:
            self._data_bytes += size
            if self._steps:
                self._steps[-1].files[record.file] = size
        return record

    def _note_step(self, step: int) -> None:
        if self._limits.keep_steps is not None and step > self._last_step:
            self._last_step = step
            self._steps.append(_Step(self._manifest_bytes, self._next_seq, {}))
            if len(self._steps) > self._limits.keep_steps:
                self._drop_oldest_step()

    def _drop_oldest_step(self) -> None:
        """Records go before their files, so that a record never names a missing file."""
        oldest, cut = self._steps[0], self._steps[1].manifest_start
        if self._operator_lines:
            lines = (self.path / OPERATORS).read_bytes().splitlines(keepends=True)
            lines = [
                each
                for each in lines
                if min(json.loads(each)["outputs"], default=-1) >= self._steps[1].first_seq
            ]
            with replacing(self.path / OPERATORS) as fresh:
                write_at(fresh, b"".join(lines), 0)
            self._operator_lines = len(lines)
        with open(self.path / MANIFEST, "rb") as manifest, replacing(self.path / MANIFEST) as fresh:
            manifest.seek(cut)
            write_at(fresh, manifest.read(), 0)
            kept = os.dup(fresh)
            lock_manifest(kept, self.path)
        os.close(self._open_manifest())
        self._manifest = kept
        self._manifest_bytes -= cut
        self._count -= self._steps[1].first_seq - oldest.first_seq
        self._steps.popleft()
        self._steps = collections.deque(
            s._replace(manifest_start=s.manifest_start - cut) for s in self._steps
        )
        self.info["dropped_steps"] = self.info.get("dropped_steps", 0) + 1
        for file, size in oldest.files.items():
            (self.path / file).unlink(missing_ok=True)
            self._data_bytes -= size
