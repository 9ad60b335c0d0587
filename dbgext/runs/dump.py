"""Dump: a run that another tool wrote, with what that tool's files leave open."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import check_shape


class Hints(NamedTuple):
    """What the user knows and the files do not say."""

    dtype: DType | None = None
    shape: tuple[int, ...] | None = None
    prototxt: Path | None = None
    graph_path: Path | None = None


class SourceLine(NamedTuple):
    file: str
    line: int
    code: str = ""
    is_users: bool = True

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Dump(Run):
    tool: str = ""
    # The next four are keyed by seq.
    stacks: dict[int, list[SourceLine]] = field(default_factory=dict, repr=False)  # outermost call first
    shapeless: set[int] = field(default_factory=set, repr=False)  # flat only because no shape was saved
    padding: dict[int, tuple[int, ...]] = field(default_factory=dict, repr=False)  # each axis's block length
    quantised: set[int] = field(default_factory=set, repr=False)
    for_values: str = ""  # how to make the tool keep the values that it left out

    def tensor(self, record: Record) -> Tensor:
        if self.for_values and not (record.has_values or record.error):
            raise DbgextError(f"{self.path} holds only a summary of '{record.name}'", self.for_values)
        return super().tensor(record)


def tool_of(run: Run) -> str:
    return run.tool if isinstance(run, Dump) else ""


def parse_shape(text: str) -> tuple[int, ...]:
    """Such as 64,3,7,7 or 64x3x7x7 or [64, 3, 7, 7]. One size may be -1."""
    sizes = re.split(" ?[,xX] ?| ", inner) if (inner := " ".join(text.strip("[](){}, ").split())) else []
    if not all(re.fullmatch(r"[0-9]{1,20}|-1", size) for size in sizes) or sizes.count("-1") > 1:
        raise DbgextError(f"'{text}' is not a shape", "write it as 64,3,7,7")
    check_shape([abs(int(size)) for size in sizes])
    return tuple(map(int, sizes))
