"""Which values a default run leaves out, and which file already holds a tensor's bytes."""

from __future__ import annotations

import collections
import math
import shutil
from collections.abc import Collection, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

from dbgext.capture.calls import Call, Operand
from dbgext.runs.operators import Input
from dbgext.runs.weights import KEPT_WHOLE_UP_TO

_SHARE_OF_THE_DISK, _LARGEST_BUDGET = 0.1, 10 << 30
_MOST_FILES = 1 << 14  # in each of the two tables
_RESHAPED_FROM = 1 << 14  # elements; a smaller tensor gets a file in its own shape
_PREPARED_FROM = 1 << 12  # elements; a smaller tensor has a weight's shape by chance


def default_budget(folder: Path, processes: int) -> int:
    """Return the bytes that one process of a job may store. The disk must also hold the run to compare."""
    free = shutil.disk_usage(folder).free
    return int(min(_SHARE_OF_THE_DISK * free / processes, _LARGEST_BUDGET))


class Contents(NamedTuple):
    checksum: str | None
    sketch: str | None
    dtype: str | None
    shape: tuple[int, ...]


class Files:
    """The files that a run has written lately, by their contents."""

    def __init__(self) -> None:
        # Outputs have a table of their own, so that they cannot push the weights out.
        self._tables: dict[str, collections.OrderedDict[Hashable, str]] = {
            role: collections.OrderedDict() for role in ("input", "output")
        }

    def note(self, contents: Contents, role: str, file: str) -> None:
        table = self._tables[role]
        table[contents] = file
        if (size := math.prod(contents.shape)) >= _RESHAPED_FROM:
            table[contents[:-1], size] = file
        while len(table) > _MOST_FILES:
            table.popitem(last=False)

    def _find(self, key: Hashable) -> str | None:
        for table in self._tables.values():
            if key in table:
                table.move_to_end(key)
                return table[key]
        return None

    def holding(self, contents: Contents) -> str | None:
        return self._find(contents)

    def holding_reshaped(self, contents: Contents) -> str | None:
        return self._find((contents[:-1], math.prod(contents.shape)))

    def forget(self, files: Collection[str]) -> None:
        for table in self._tables.values():
            for key in [key for key, file in table.items() if file in files]:
                del table[key]


class WeightCopies:
    """Tells the outputs that only prepare a model's weights, or show a large one again."""

    def __init__(self) -> None:
        self._shapes: set[tuple[int, ...]] = set()
        self._has_run_a_model = False

    @property
    def state(self) -> int:
        """It changes whenever `includes` may give another answer."""
        return -1 if self._has_run_a_model else len(self._shapes)

    def note(self, call: Call, outputs: Sequence[Operand]) -> None:
        if call.origin.phase == "setup":
            shapes = [each.view.shape for each in outputs if each.view and each.view.size >= _PREPARED_FROM]
            self._shapes.update(shapes, (each[::-1] for each in shapes))
        else:
            self._has_run_a_model |= bool(call.origin.scope)

    def includes(self, call: Call, inputs: Sequence[Input], output: Operand) -> bool:
        if output.view is None:
            return False
        if output.is_alias and output.view.size > KEPT_WHOLE_UP_TO and inputs and inputs[0].is_weight:
            return True
        return not self._has_run_a_model and output.view.shape in self._shapes
