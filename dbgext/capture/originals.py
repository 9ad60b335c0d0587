"""Originals: weights as they were before a runtime packed them in a layout of its own and freed them."""

from __future__ import annotations

import bisect
import contextlib
import os
import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from dbgext.native.process import Process
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import FileMemory, Memory
from dbgext.tensor.view import TensorView

_FIRST_ADDRESS = 1 << 62  # no process has memory there, so the two cannot be confused
_MAX_COPIED = 2 << 30
_CHUNK = 1 << 22
_READ_ONLY_FILE = re.compile(rb"^(\w+)-(\w+) r--s (\w+) \S+ (\d+) +(/.*)$", re.MULTILINE)


class Originals(Memory):
    """Each lies in the model's own file if that is mapped, and otherwise in a temporary one."""

    def __init__(self, process: Process) -> None:
        self._process = process
        self._starts = [_FIRST_ADDRESS]
        self._places: list[tuple[Memory, int]] = []  # a file and a position, for each start
        self._files: dict[tuple[str, int], FileMemory] = {}
        self._copies: FileMemory | None = None
        self._copied = 0

    def read_into(self, address: int, buffer: memoryview) -> None:
        number = bisect.bisect_right(self._starts, address) - 1
        file, position = self._places[number]
        file.read_into(position + address - self._starts[number], buffer)

    def keep(self, view: TensorView) -> TensorView | None:
        """The same tensor in this memory, or None if there is no room for it."""
        low, high = view.byte_range()
        with contextlib.suppress(OSError, DbgextError):
            if low < high and (place := self._in_mapped_file(low, high) or self._copy(low, high)):
                start = self._starts[-1]
                self._places.append(place)
                self._starts.append(start + high - low)
                return replace(view, address=view.address - low + start)
        return None

    def _in_mapped_file(self, low: int, high: int) -> tuple[Memory, int] | None:
        maps = Path(f"/proc/{self._process.pid}/maps").read_bytes() if self._process.is_local else b""
        for start, end, position, inode, path in _READ_ONLY_FILE.findall(maps):
            if int(start, 16) <= low and high <= int(end, 16):
                key = os.fsdecode(path), int(inode)
                if key not in self._files and os.path.exists(path) and os.stat(path).st_ino == key[1]:
                    self._files[key] = FileMemory(key[0])
                if key in self._files:
                    return self._files[key], int(position, 16) + low - int(start, 16)
        return None

    def _copy(self, low: int, high: int) -> tuple[Memory, int] | None:
        position, self._copied = self._copied, self._copied + high - low
        if self._copied > min(_MAX_COPIED, shutil.disk_usage(tempfile.gettempdir()).free // 2):
            self._copied = position
            return None
        if self._copies is None:
            self._scratch = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as this object)
            self._copies = FileMemory(f"/proc/self/fd/{self._scratch.fileno()}")
        self._scratch.seek(position)
        for start in range(low, high, _CHUNK):
            self._scratch.write(self._process.memory.read(start, min(_CHUNK, high - start)))
        self._scratch.flush()
        return self._copies, position
