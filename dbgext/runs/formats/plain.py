"""Raw binary files, and text files of numbers, such as what GDB's `print` shows."""

from __future__ import annotations

import re
from pathlib import Path

from dbgext.runs.dump import Dump, Hints
from dbgext.runs.parsing.files import fitted_shape, raw_tensor
from dbgext.runs.parsing.printed import read_numbers
from dbgext.runs.parsing.refusals import refuse_known_file
from dbgext.runs.parsing.text import head_text
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.source import Tensor

DESCRIPTION = "a raw or text file"
IS_FALLBACK = True

RAW_SUFFIXES = (".bin", ".raw")
TEXT_SUFFIXES = (".txt", ".csv", ".tsv")

_OPENING = re.compile(r"\s*(?:[-+.\d{\[#$]|\([a-z_]|nan|inf|true|false)", re.IGNORECASE)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


class NeedsDtype(DbgextError):
    pass


def recognises(path: Path) -> bool:
    return path.is_file()


def _read_raw(path: Path, hints: Hints) -> Tensor:
    if (dtype := hints.dtype) is None:
        raise NeedsDtype(f"{path} is not a run or a known file", "if it holds raw values, add --dtype")
    size = path.stat().st_size
    if size % dtype.size or not size:
        raise DbgextError(
            f"{path} has {size:,} bytes, which is no whole number of {dtype} values",
            "it was cut short, or --dtype is wrong",
        )
    count = size // dtype.size * dtype.group
    return raw_tensor(
        path, (count,) if hints.shape is None else fitted_shape(path, count, hints.shape), dtype
    )


def _is_text(path: Path) -> bool:
    if path.suffix.lower() in (*RAW_SUFFIXES, *TEXT_SUFFIXES):
        return path.suffix.lower() in TEXT_SUFFIXES
    head = head_text(path)[:4096]
    return bool(_OPENING.match(head)) and head.isascii() and not _CONTROL.search(head)


def read(path: Path, hints: Hints) -> Run:
    refuse_known_file(path)
    notes: list[str] = []
    tensor = read_numbers(path, hints, notes) if _is_text(path) else _read_raw(path, hints)
    record = Record(0, path.stem, path.stem, shape=tensor.shape, dtype=tensor.dtype.name, file=path.name)
    shapeless = {0} if hints.shape is None and len(tensor.shape) == 1 else set()
    return Dump(
        path, [record], lambda _: tensor, {"order": "file", "notes": notes}, tool="plain", shapeless=shapeless
    )
