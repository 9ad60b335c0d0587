"""Where a line that a cached graph names is in this program.

The cache of compiled code outlives edits that move a line, and serves any program that has the same graph.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path

from dbgext.capture.sources.python.origins import is_framework_file, is_installed
from dbgext.support.errors import DbgextError
from dbgext.support.reading import read_text


def _lines_of(file: str) -> list[str]:
    try:
        return [line.strip() for line in read_text(Path(file)).splitlines()]
    except (DbgextError, OSError):
        return []


class Places:
    def __init__(self, running: Collection[str], imported: Callable[[], Collection[str]]) -> None:
        """The program's files: those on the stack, and all that it has imported, which take long to list."""
        self._running, self._imported = running, functools.cache(imported)
        self._lines_of = functools.cache(_lines_of)

    def _in_file(self, file: str, number: int, code: str) -> list[str]:
        lines = self._lines_of(file)
        if lines[number - 1 : number] == [code]:
            return [f"{file}:{number}"]
        return [f"{file}:{at}" for at, line in enumerate(lines, 1) if line == code]

    def present(self, file: str, number: int, code: str) -> str | None:
        """None unless exactly one line fits."""
        if is_framework_file(file) or file in self._running or file in self._imported():
            if not (code and self._lines_of(file)):
                return f"{file}:{number}"
            files = [file]
        else:
            own = [
                each for each in {*self._running, *self._imported()} if code and not is_framework_file(each)
            ]
            files = [each for each in own if os.path.basename(each) == os.path.basename(file)]
            files = files or [each for each in own if not is_installed(each)]
        found = [place for each in files for place in self._in_file(each, number, code)]
        return found[0] if len(found) == 1 else None
