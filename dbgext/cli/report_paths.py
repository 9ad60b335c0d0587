"""Where a report may be written."""

from __future__ import annotations

import os
from collections.abc import Iterable

from dbgext.runs.record import MANIFEST, RUN_INFO
from dbgext.support.errors import DbgextError
from dbgext.support.reading import PathLike

_DATA_FILES = (".npy", ".npz", ".safetensors", f"/{MANIFEST}", f"/{RUN_INFO}")


def check_report_paths(reports: Iterable[str | None], inputs: Iterable[PathLike | None]) -> None:
    """Before the long part, and so that a slip of the shell cannot replace an input."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, reports):
        real = os.path.realpath(path)
        if real in taken or real.endswith(_DATA_FILES):
            raise DbgextError(f"writing a report to {path} could replace other data", "choose another path")
        if not os.path.isdir(os.path.dirname(real)):
            raise DbgextError(f"cannot write {path}: its folder does not exist", "choose another path")
        taken.add(real)
