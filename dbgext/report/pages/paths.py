"""Short paths. A long one hides the name that matters, and tells strangers about the user's disk."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from dbgext.report.source import place_of
from dbgext.runs.record import Record

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/")
_RUN_PARTS = 2
_MOST_PARTS = 8


def _endings(paths: set[str], fewest: int) -> dict[str, str]:
    """Each path's last parts, as many as tell it from the others."""
    endings: dict[str, str] = {}
    for count in range(_MOST_PARTS, fewest - 1, -1):
        tried = {path: "/".join(path.split("/")[-count:]) for path in paths}
        uses = collections.Counter(tried.values())
        endings.update({path: ending for path, ending in tried.items() if uses[ending] == 1})
    return endings


class ShortPaths:
    """Shortens only what was recorded as a path, since ONNX's name `/fc/Gemm` looks like one too."""

    def __init__(self, runs: Iterable[object], records: Iterable[Record], others: Iterable[str] = ()) -> None:
        places = {place for each in records for place in (each.source, each.called_from, each.forward_source)}
        files = {found[0] for found in map(place_of, places) if found} | set(others)
        files = {file for file in files if file.startswith("/")}
        installed = {file: file[found.end() :] for file in files if (found := _INSTALLED.match(file))}
        folders = {str(run).rstrip("/") for run in runs if str(run).startswith("/")}
        known = {**_endings(files - installed.keys(), 1), **installed, **_endings(folders, _RUN_PARTS)}
        self._short = {path: short for path, short in known.items() if short}
        choices = "|".join(map(re.escape, sorted(self._short, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![\w./])(?:{choices})(?![\w+-])") if choices else None

    def within(self, text: str) -> str:
        if self._pattern is None or "/" not in text:
            return text
        return self._pattern.sub(lambda found: self._short[found[0]], text)


def paths_in(settings: Iterable[str | None]) -> list[str]:
    """Of command lines and environment variables."""
    return [path for text in settings for path in re.findall(r"(?<![^\s=:'\"])/[^\s:'\"]+", text or "")]
