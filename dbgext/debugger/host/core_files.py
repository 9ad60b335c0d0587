"""Memory that a core file leaves out because a mapped file holds it. GDB reads that by itself."""

from __future__ import annotations

import os
import struct
from typing import NamedTuple

from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.reading import open_input

_PT_NOTE, _NT_FILE = 4, 0x46494C45


class MappedFile(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class MissingFromCore(UnreadableMemory):
    def __init__(self, address: int, path: str, problem: str) -> None:
        DbgextError.__init__(
            self,
            f"the core file leaves {address:#x} to the mapped file {path}, which {problem}",
            "restore that file, or set the program's /proc/PID/coredump_filter to 0x3f before it dumps",
        )
        self.address = address


def _files_in(notes: bytes) -> list[MappedFile]:
    position = 0
    while position + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from("<III", notes, position)
        start = position + 12 + (name_size + 3) // 4 * 4
        if kind == _NT_FILE:
            count, page = struct.unpack_from("<QQ", notes, start)
            names = start + 16 + 24 * count
            rows = zip(struct.iter_unpack("<QQQ", notes[start + 16 : names]), notes[names:].split(b"\0"))
            return [
                MappedFile(low, high, pages * page, os.fsdecode(path)) for (low, high, pages), path in rows
            ]
        position = start + (size + 3) // 4 * 4
    return []


class CoreFile:
    def __init__(self, path: str) -> None:
        self.path = path
        self._files: list[MappedFile] = []
        with open_input(path) as core:
            self._written = os.fstat(core.fileno()).st_mtime
            table, entry_size, count = struct.unpack("<32xQ14xHH", core.read(58))
            for number in range(count):
                kind, offset, size = struct.unpack(
                    "<I4xQ16xQ", os.pread(core.fileno(), 40, table + number * entry_size)
                )
                if kind == _PT_NOTE:
                    self._files += _files_in(os.pread(core.fileno(), size, offset))

    def read_mapped(self, address: int, length: int) -> bytes:
        """Up to the end of the page, since the core may hold the next. Empty where no file is mapped."""
        mapped = next((each for each in self._files if each.start <= address < each.end), None)
        if mapped is None:
            return b""
        if not os.path.isfile(mapped.path):
            raise MissingFromCore(address, mapped.path, "is missing")
        if os.path.getmtime(mapped.path) > self._written:
            raise MissingFromCore(address, mapped.path, "has changed since")
        with open_input(mapped.path) as file:
            return os.pread(
                file.fileno(), min(length, 4096 - address % 4096), mapped.offset + address - mapped.start
            )
