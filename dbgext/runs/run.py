"""Run: an ordered list of tensors, whichever tool wrote them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.graph import Graph
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.runs.updates import Update
from dbgext.runs.weights import kept_part, kept_shape
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.tensor.view import check_shape

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array


def damaged_lines(file: object, numbers: Sequence[int], reason: str = "") -> list[Gap]:
    """The gap that such lines leave, if there are any. `reason` is the first one's."""
    more = f", and so are {len(numbers) - 1} more" if len(numbers) > 1 else ""
    state = f"damaged ({reason})" if reason else "cut short or damaged"
    return [Gap(f"line {numbers[0]} of {file} is {state}{more}", GapCode.DAMAGED)] if numbers else []


def _of_one_rank(record: Record) -> Tensor:
    raise DbgextError(f"'{record.name}' belongs to one rank", "load it from run.ranks[N]")


@dataclass
class Run:
    path: Path
    records: list[Record]
    opener: Callable[[Record], Tensor] = field(repr=False)  # given only records that have a file
    info: dict[str, Any] = field(default_factory=dict)  # run.json
    gaps: list[Gap] = field(default_factory=list)  # each reason why the run is incomplete
    ranks: dict[int, Run] = field(default_factory=dict)  # several processes have these and no records
    graph: Graph = field(default_factory=Graph, repr=False)
    updates: list[Update] = field(default_factory=list, repr=False)  # the optimisers' steps, in order

    @staticmethod
    def of_ranks(path: Path, ranks: dict[int, Run]) -> Run:
        gaps = [
            Gap(f"{run.part_kind} {rank}: {gap}", GapCode.OF_A_RANK)
            for rank, run in ranks.items()
            for gap in run.gaps
        ]
        return Run(path, [], _of_one_rank, gaps=gaps, ranks=ranks)

    @property
    def part_kind(self) -> str:
        """What to call one of `ranks`: "process" if no launcher gave it its number, else "rank"."""
        return "process" if self.path.name.startswith("process_") and "rank" not in self.info else "rank"

    @property
    def tensor_count(self) -> int:
        """Of all ranks."""
        return len(self) + sum(map(len, self.ranks.values()))

    @property
    def complete(self) -> bool:
        return not self.gaps

    @property
    def is_filtered(self) -> bool:
        """Whether the user recorded only some of the operators or steps."""
        return bool(self.info.get("filters") or self.info.get("dropped_steps"))

    @property
    def has_missed_operators(self) -> bool:
        """Whether operators went by unseen, so that a write may be missing."""
        return any(gap.code is GapCode.MISSED for gap in self.gaps)

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)

    def __len__(self) -> int:
        return len(self.records)

    def find(self, name: str) -> Record:
        """The first record with this name."""
        for record in self.records:
            if name in (record.name, record.name_with_variable):
                return record
        raise DbgextError(f"{self.path} has no tensor named '{name}'", "list them with `dbgext show`")

    def tensor(self, record: Record) -> Tensor:
        if record.file is not None or record.values_in is not None:
            return self.opener(record)
        if record.is_its_own_sketch:
            return ArrayTensor(self.sketch(record).reshape(record.shape or ()), DTYPES[record.dtype or ""])
        text = f"{self.path} has no values for '{record.name}'"
        if record.error or record.uninitialized:
            raise DbgextError(f"{text}: {record.error or 'it was uninitialised'}")
        if record.phase == "setup":
            raise DbgextError(f"{text}: it builds the model", "to keep the weights, record with --inputs")
        raise DbgextError(f"{text}: only statistics were kept", "record it with --budget none")

    def sketch(self, record: Record) -> Array:
        """Return the numbers of a record's sketch, in float64."""
        from dbgext.tensor.sketch import decoded

        with contextlib.suppress(KeyError, ValueError):
            if record.sketch is not None and record.shape is not None:
                return decoded(record.sketch, record.shape, DTYPES[record.dtype or ""])
        raise DbgextError(f"{self.path} has no sketch of '{record.name}' that can be read", "record it again")

    def load(self, which: Record | str) -> Array:
        """The values of a record, or of the first tensor with a name."""
        return self.tensor(self.find(which) if isinstance(which, str) else which).read()

    @functools.cached_property
    def _by_seq(self) -> dict[int | None, Record]:
        return {each.seq: each for each in self.records}

    def holder(self, given: Input) -> Record | None:
        """Return the record of the output that an operator's input is, if it is all of one."""
        record = None if given.is_part or given.also_from else self._by_seq.get(given.producer)
        return record if record and record.shape == given.shape else None

    def kept(self, given: Input) -> Array | None:
        """Return the values of an operator's input, or only its leading corner if it is large.

        Returns None if the run has neither, and raises if a file is not what the run says it is.
        """
        import numpy as np

        if given.shape is None:
            return None
        check_shape(given.shape)
        if given.file is not None:
            name, shape = given.name or "a weight", kept_shape(given.shape)
            return self.load(
                Record(-1, name, "weight", "input", shape=shape, dtype=given.dtype, file=given.file)
            )
        for record in (self._by_seq.get(given.record), self.holder(given)):
            if record and record.has_values and record.shape == given.shape and not record.replaced:
                return kept_part(self.tensor(record)).read()
        is_a_number = given.shape == () and given.min is not None and "complex" not in (given.dtype or "")
        return np.array(given.min) if is_a_number else None
