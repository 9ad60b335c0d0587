"""LineFile: a JSON Lines file that holds only whole lines, even when the disk fills up."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from dbgext.support.files import replacing, write_at, write_error

MAX_LINE_BYTES = 1 << 20  # readers refuse a longer one
_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False)


def encode_line(fields: dict[str, Any]) -> bytes:
    return (_ENCODER.encode(fields) + "\n").encode()


class Position(NamedTuple):
    """Counted from the first line that the file ever had."""

    size: int = 0
    entries: int = 0


class LineFile:
    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        """Without a descriptor, the file is made when it gets its first line."""
        self._path = path
        self._descriptor = descriptor
        self._start = Position()
        self.end = Position()

    @property
    def count(self) -> int:
        """The entries that it holds now."""
        return self.end.entries - self._start.entries

    @property
    def size(self) -> int:
        return self.end.size - self._start.size

    def append(self, entry: bytes, count: int = 1) -> None:
        size = self.size
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            write_at(self._descriptor, entry, size)
        except OSError as error:
            if self._descriptor is not None:
                os.ftruncate(self._descriptor, size)
            raise write_error(self._path, error) from None
        self.end = Position(self.end.size + len(entry), self.end.entries + count)

    def drop_before(self, position: Position, claim: Callable[[int], None] = lambda descriptor: None) -> None:
        """`claim` gets the new file before it takes the old one's name."""
        if self._descriptor is None or position == self._start:
            return
        with open(self._path, "rb") as old, replacing(self._path) as fresh:
            old.seek(position.size - self._start.size)
            write_at(fresh, old.read(), 0)
            kept = os.dup(fresh)
            claim(kept)
        os.close(self._descriptor)
        self._descriptor, self._start = kept, position

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
