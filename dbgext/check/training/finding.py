"""Finding: something that is wrong with a run, and that shows without a reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dbgext.runs.record import Record


class Finding(NamedTuple):
    kind: str  # docs/training.md lists them
    text: str
    name: str  # of a parameter, or else of the operator
    step: int
    source: str | None
    is_certain: bool  # False if a program may mean to do so
    record: Record | None = None  # the operator to look at, if the run still has it
    rank: int | None = None


def line_of(record: Record) -> str | None:
    """Return the user's own line for an operator."""
    return record.called_from or record.source


def some_of(names: Sequence[str]) -> str:
    """Return a text such as "fc.weight and 3 more"."""
    return names[0] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
