"""SteppedRun: a long run that is read a few steps at a time."""

from __future__ import annotations

import array
import bisect
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dbgext.runs.checked_json import parse_object
from dbgext.runs.folder import UNSETTLED, GraphChecker, open_tensor, read_info, within
from dbgext.runs.graph import GRADIENT
from dbgext.runs.lines import MAX_LINE_BYTES
from dbgext.runs.operators import OPERATORS, STEPS
from dbgext.runs.record import MANIFEST, Record
from dbgext.runs.run import Run
from dbgext.support.reading import open_input

_STEP = re.compile(rb'"step": ?(\d{1,18})\b')
_GRADIENT = re.compile(rb'"kind": ?"%s"' % GRADIENT.encode())


class _Lines:
    """Where each step lies in one file. Raises ValueError unless the steps follow each other."""

    def __init__(self, path: Path, expected: object) -> None:
        self._path = path
        self.steps, self.counts, self._starts = array.array("q"), array.array("q"), array.array("q")
        position = count = 0
        for line in self._all():
            if found := _STEP.search(line):  # a line without one continues the one before
                if not self.steps or int(found[1]) != self.steps[-1]:
                    self.steps.append(int(found[1]))
                    self.counts.append(count)
                    self._starts.append(position)
                count += 1
            position += len(line)
        self._starts.append(position)
        if expected not in (None, count) or list(self.steps) != sorted(self.steps):
            raise ValueError(f"{path} is not in the order of its steps")

    def _all(self) -> Iterator[bytes]:
        if os.path.lexists(self._path):
            with open_input(self._path) as file:
                yield from iter(lambda: file.readline(MAX_LINE_BYTES + 1), b"")

    def of(self, first: int, last: int) -> list[bytes]:
        start = self._starts[bisect.bisect_left(self.steps, first)]
        if not (size := self._starts[bisect.bisect_right(self.steps, last)] - start):
            return []
        with open(self._path, "rb") as file:
            return os.pread(file.fileno(), size, start).splitlines()

    def mentions(self, pattern: re.Pattern[bytes]) -> bool:
        return any(map(pattern.search, self._all()))


class SteppedRun:
    """Whatever is amiss in its files raises ValueError, and is then for `read_run_folder` to describe."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.info, gaps = read_info(folder)
        with os.scandir(folder) as entries:
            if gaps or any(UNSETTLED.fullmatch(each.name) for each in entries):
                raise ValueError("the run is incomplete")
        self._manifest = _Lines(within(folder, MANIFEST), self.info.get("records"))
        self._operators = _Lines(within(folder, OPERATORS), self.info.get("operator_lines"))
        self._results = _Lines(within(folder, STEPS), self.info.get("step_lines"))
        self.steps = self._manifest.steps

    @property
    def has_gradients(self) -> bool:
        return bool(self.info.get("update_lines")) or self._results.mentions(_GRADIENT)

    def size_of(self, first: int, last: int) -> int:
        """Return how many records some steps have, given by their places."""
        counts = self._manifest.counts
        return (counts[last + 1] if last + 1 < len(counts) else int(self.info["records"])) - counts[first]

    def raw(self, step: int) -> tuple[list[Any], list[Any]]:
        """Return a step's lines of the manifest and of steps.jsonl, parsed but not checked."""
        records, results = (
            json.loads(b"[%s]" % b",".join(each.of(step, step))) for each in (self._manifest, self._results)
        )
        folder = f"{self.folder}/"
        if not all(os.access(folder + each["file"], os.F_OK) for each in records if each["file"]):
            raise ValueError("a file is missing")
        return records, results

    def _records(self, first: int, last: int) -> list[Record]:
        return [Record.from_json(parse_object(each.decode())) for each in self._manifest.of(first, last)]

    def _earlier(self, seqs: set[int], start: Record) -> list[Record]:
        """Return some records that come before the first of a step."""
        counts, steps = self._manifest.counts, self.steps
        offset = start.seq - counts[bisect.bisect_left(steps, start.step)]  # --keep-last has dropped so many
        lines = functools.lru_cache(maxsize=1)(lambda at: self._manifest.of(steps[at], steps[at]))
        found = []
        for number in sorted(seq - offset for seq in seqs if offset <= seq < start.seq):
            at = bisect.bisect_right(counts, number) - 1
            found.append(Record.from_json(parse_object(lines(at)[number - counts[at]].decode())))
        return found

    def window(self, first: int, last: int) -> Run:
        """Return some steps as a run, with the earlier records that they read, such as a cache."""
        records = self._records(first, last)
        operators, results = (
            [parse_object(line.decode()) for line in each.of(first, last)]
            for each in (self._operators, self._results)
        )
        inputs = (given for each in operators for given in each.get("inputs", ()))
        read = {each.get("from") for each in inputs if not (each.get("is_weight") and each.get("hash"))}
        read |= {result["record"] for each in results for result in each.get("results", ())}
        earlier = [each for each in self._earlier(read - {None}, records[0]) if each.phase != "setup"]
        checker = GraphChecker([*earlier, *records], oldest=records[0].seq)
        for line in operators:
            checker.operator(line)
        for line in results:
            checker.step(line)
        opener = functools.partial(open_tensor, self.folder)
        return Run(self.folder, [*earlier, *records], opener, self.info, graph=checker.graph())
