"""What the readers have in common."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from dbgext.errors import DbgextError
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import Tensor

Header = tuple[tuple[int, ...], DType]


class Entry(NamedTuple):
    name: str
    file: str  # where its values are, within the folder or archive


def natural_key(name: str) -> list[int | str]:
    """Sorts layer2 before layer10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def has_magic(path: Path, magic: bytes) -> bool:
    with open(path, "rb") as file:
        return file.read(len(magic)) == magic


def run_of(
    path: Path,
    entries: Sequence[Entry],
    header_of: Callable[[str], Header],
    tensor_of: Callable[[str], Tensor],
    order: str,
) -> Run:
    """A run in which one bad entry becomes a record with an error, and does not hide the rest.

    `order` says what put the entries in order: "number", "time", "file", or "name" if nothing did.
    """
    records, errors = [], []
    for seq, entry in enumerate(entries):
        record = Record(seq, entry.name, entry.name)
        try:
            record.shape, dtype = header_of(entry.file)
            record.dtype, record.file = dtype.name, entry.file
        except DbgextError as error:
            record.error = str(error)
            errors.append(error)
        records.append(record)
    if errors and len(errors) == len(records):
        raise errors[0]
    more = f" (and {len(errors) - 1} more cannot be read)" if len(errors) > 1 else ""
    gaps = [errors[0].cause + more] if errors else []
    return Run(path, records, lambda record: tensor_of(record.file or ""), {"order": order}, gaps)
