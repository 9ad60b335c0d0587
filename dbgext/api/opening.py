"""Opening any supported path as a run."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from pathlib import Path
from types import ModuleType

from dbgext import vendors
from dbgext.runs import formats
from dbgext.runs.dump import Hints
from dbgext.runs.folder import is_run_folder, read_run_folder, within
from dbgext.runs.parsing.refusals import refuse_known_folder
from dbgext.runs.parts import gather
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.reading import PathLike


@functools.cache
def readers() -> list[ModuleType]:
    plain = [(each.name, formats) for each in pkgutil.iter_modules(formats.__path__)]
    tools = [(each.name, vendors) for each in pkgutil.iter_modules(vendors.__path__) if each.ispkg]
    return [importlib.import_module(f"{package.__name__}.{name}") for name, package in sorted(plain + tools)]


def _open_ranks(folder: Path, hints: Hints, depth: int) -> Run | None:
    inside = [child.name for child in folder.iterdir() if child.is_dir()]
    matches = [re.fullmatch(r"(?:rank|process)_([0-9]+)", name) for name in inside]
    names = sorted((int(match[1]), match[0]) for match in matches if match)
    parts = {number: _open(within(folder, name), hints, depth + 1) for number, name in names}
    return gather(folder, parts, is_whole=depth == 0) if parts else None


def _read_foreign(path: Path, hints: Hints, fallback: bool) -> Run | None:
    for reader in readers():
        if getattr(reader, "IS_FALLBACK", False) == fallback and reader.recognises(path):
            run: Run = reader.read(path, hints)
            return run
    return None


def _open(path: Path, hints: Hints, depth: int = 0) -> Run:
    if not (path.is_dir() or path.is_file()):
        raise DbgextError(f"{path} is a pipe or a device", "save its contents to a file first")
    if path.is_dir() and is_run_folder(path):
        return read_run_folder(path)
    run = _read_foreign(path, hints, fallback=False)
    if run is None and path.is_dir() and depth < 2:  # a rank may have several processes
        run = _open_ranks(path, hints, depth)
    if run is None:
        run = _read_foreign(path, hints, fallback=True)
    if run is not None:
        return run
    refuse_known_folder(path)
    *known, last = (reader.DESCRIPTION for reader in readers())
    raise DbgextError(f"{path} is not a run", f"give a recorded folder, {', '.join(known)} or {last}")


def open_run(path: PathLike) -> Run:
    """Open a run folder, a launcher's folder of them, or tensors in any other supported format."""
    return open_with(path, Hints())


def open_with(path: PathLike, hints: Hints) -> Run:
    path = Path(path)
    try:
        if not path.exists():
            raise DbgextError(f"{path} does not exist", "check the path")
        return _open(path, hints)
    except OSError as error:
        raise DbgextError(
            f"cannot read {error.filename or path}: {error.strerror}", "check the path"
        ) from None
