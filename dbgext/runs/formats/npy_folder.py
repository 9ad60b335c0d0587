"""A plain folder of .npy files, in the order of their leading numbers or else of their times."""

from __future__ import annotations

import re
from pathlib import Path

from dbgext.runs.dump import Hints
from dbgext.runs.parsing.files import Entry, files_at, natural_key, run_of
from dbgext.runs.run import Run
from dbgext.tensor.npy import open_npy

DESCRIPTION = "a folder of .npy files"
IS_FALLBACK = True  # other tools' dumps are folders of .npy files too

_NUMBERED = re.compile(r"([0-9]+)(?:[-_. ]+(.*))?", re.DOTALL)


def _files(folder: Path) -> list[Path]:
    return files_at(folder, r"\.npy$")


def recognises(path: Path) -> bool:
    return path.is_dir() and bool(_files(path))


def _name(file: Path) -> str:
    """Without the leading number, which shifts when one side has an extra operator."""
    match = _NUMBERED.fullmatch(file.stem)
    return (match and match[2]) or file.stem


def read(path: Path, hints: Hints) -> Run:
    files = sorted(_files(path), key=lambda file: (file.stat().st_mtime_ns, natural_key(file.name)))
    numbers = {file: int(match[1]) for file in files if (match := _NUMBERED.fullmatch(file.stem))}
    by_number = iter(sorted(numbers, key=numbers.__getitem__))
    files = [next(by_number) if file in numbers else file for file in files]
    entries = [Entry(_name(file), file.name) for file in files]
    order = "number" if len(numbers) == len(files) else "time"
    return run_of(path, entries, order, lambda file: open_npy(path / file, bits_of=hints.dtype))
