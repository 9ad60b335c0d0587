"""Finding a dump's files, and making a run of them."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Union
from zipfile import ZipInfo

from dbgext.runs.gaps import Gap, GapCode
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import open_input
from dbgext.tensor.dtypes import DType
from dbgext.tensor.memory import FileMemory, Memory
from dbgext.tensor.npy import HoldsText, checked_shape
from dbgext.tensor.source import Tensor, ViewTensor
from dbgext.tensor.view import TensorView, shape_text

Described = Union[Tensor, TensorView]  # either has a shape and a type

_ZIP_HEADER_BYTES = 30


class Entry(NamedTuple):
    name: str
    file: str  # where its values are, within the folder or archive


def natural_key(name: str) -> list[int | str]:
    """Sorts layer2 before layer10."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]+)", name))]


def head_bytes(path: Path, length: int) -> bytes:
    with open_input(path) as file:
        return file.read(length)


def has_magic(path: Path, magic: bytes) -> bool:
    return head_bytes(path, len(magic)) == magic


def start_of_member(memory: Memory, member: ZipInfo) -> int:
    """Return where a zip archive has a member's bytes: past its header, its name and its extra field."""
    name_start = member.header_offset + _ZIP_HEADER_BYTES
    return name_start + int(sum(memory.unpack("HH", name_start - 4)))


def visible(folder: Path, pattern: str = "") -> list[Path]:
    """The children whose names hold the pattern. Every reader lists every folder, so names go first."""
    is_wanted = re.compile(pattern, re.IGNORECASE).search
    # macOS leaves a hidden "._x.npy" beside each file that it copies.
    names = (name for name in os.listdir(folder) if is_wanted(name) and not name.startswith("."))
    return [folder / name for name in sorted(names, key=natural_key)]


def files_at(path: Path, pattern: str = "") -> list[Path]:
    """Such files of a folder, or the one file that the path is."""
    if path.is_dir():
        return [child for child in visible(path, pattern) if child.is_file()]
    return [path] if re.search(pattern, path.name, re.IGNORECASE) else []


def fitted_shape(path: Path, count: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    known = math.prod(size for size in shape if size >= 0)
    fitted = tuple(count // max(known, 1) if size < 0 else size for size in shape)
    if math.prod(fitted) != count:
        raise DbgextError(
            f"{path} holds {count:,} values, which does not fit shape {shape_text(shape)}",
            "it was cut short, or --shape or --dtype is wrong",
        )
    return fitted


def raw_tensor(path: Path, shape: tuple[int, ...], dtype: DType) -> Tensor:
    """A headerless file, which must be exactly as long as its shape says."""
    if not os.path.isfile(path):
        raise DbgextError(f"{path} is missing", "copy the whole folder")
    size, needed = path.stat().st_size, -(-math.prod(checked_shape(path, shape)) // dtype.group) * dtype.size
    if size != needed:
        raise DbgextError(
            f"{path} has {size:,} bytes, but {dtype} {shape_text(shape)} needs {needed:,}",
            "it was cut short, or has another shape or type",
        )
    return ViewTensor(TensorView(0, shape, dtype, type_name="file"), FileMemory(path))


def describe_files(records: Sequence[Record], opener: Callable[[Record], Described]) -> list[Gap]:
    """Fill in each file's shape and type, or else its error. Returns the run's gaps."""
    errors = []
    for record in records:
        try:
            if record.file is not None:
                tensor = opener(record)
                record.shape, record.dtype = tensor.shape, tensor.dtype.name
        except DbgextError as error:
            record.file, record.error = None, str(error)
            errors.append(error)
    if errors and len(errors) == len(records):
        raise errors[0]
    more = f" (and {len(errors) - 1} more cannot be read)" if len(errors) > 1 else ""
    return [Gap(errors[0].cause + more, GapCode.UNREADABLE)] if errors else []


def run_of(
    path: Path,
    entries: Sequence[Entry],
    order: str,
    tensor_of: Callable[[str], Tensor],
    header_of: Callable[[str], Described] | None = None,
) -> Run:
    """A run in which one bad entry becomes a record with an error, and does not hide the rest.

    `order` says what put the entries in order: "number", "time", "file", or "name" if nothing did.
    `header_of` is for entries that are costly to open.
    """
    found: dict[str, Described | DbgextError] = {}
    for entry in entries:
        try:
            described = (header_of or tensor_of)(entry.file)
            found[entry.file] = TensorView(0, described.shape, described.dtype)  # keeps no file open
        except DbgextError as error:
            found[entry.file] = error

    def describe(record: Record) -> Described:
        if isinstance(result := found[record.file or ""], DbgextError):
            raise result
        return result

    texts = [entry.name for entry in entries if isinstance(found[entry.file], HoldsText)]
    kept = [entry for entry in entries if not isinstance(found[entry.file], HoldsText)] or entries
    records = [Record(seq, name, name, file=file) for seq, (name, file) in enumerate(kept)]
    gaps = describe_files(records, describe)
    notes = {"notes": [f"these hold text, and were left out: {', '.join(texts[:10])}"]} if texts else {}
    return Run(path, records, lambda record: tensor_of(record.file or ""), {"order": order, **notes}, gaps)
