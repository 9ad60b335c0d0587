"""A single .npy file, as a run of one tensor."""

from __future__ import annotations

from pathlib import Path

from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import Entry, has_magic, run_of
from dbgext.runs.run import Run
from dbgext.tensor.npy import open_npy

DESCRIPTION = "a .npy file"


def recognises(path: Path) -> bool:
    return path.is_file() and (path.suffix.lower() == ".npy" or has_magic(path, b"\x93NUMPY"))


def read(path: Path, hints: Hints) -> Run:
    tensor = open_npy(path, bits_of=hints.dtype)
    return run_of(path, [Entry(path.stem, path.name)], "file", lambda _: tensor)
