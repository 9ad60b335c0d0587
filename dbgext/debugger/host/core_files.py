"""Memory that a core file leaves out because a mapped file holds it."""

from __future__ import annotations

import bisect
import ctypes
import os
import shlex
import struct
from collections.abc import Callable
from typing import NamedTuple

from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.support.reading import open_input

_PT_LOAD, _PT_NOTE, _NT_FILE = 1, 4, 0x46494C45
_MANY_SEGMENTS = 0xFFFF  # the real count is then in the first section's header
_AT_FDCWD, _STATX_BTIME = -100, 0x800
_END = 1 << 64
_RESTORE = "restore that file, or set the program's /proc/PID/coredump_filter to 0x3f before it dumps"


class MappedFile(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class NotInCore(UnreadableMemory):
    def __init__(self, address: int, cause: str, advice: str) -> None:
        DbgextError.__init__(self, cause, advice)
        self.address = address


class MissingFromCore(NotInCore):
    def __init__(self, address: int, path: str, problem: str, advice: str) -> None:
        cause = f"the core file leaves {address:#x} to the mapped file {path}, which {problem}"
        super().__init__(address, cause, advice)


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


def _birth_time(path: str) -> float | None:
    """Return when a file was made, if its file system knows."""
    statx, facts = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, facts):
        return None
    known, seconds, nanoseconds = struct.unpack_from("<I76xqI", facts)
    return seconds + nanoseconds / 1e9 if known & _STATX_BTIME else None


class CoreFile:
    def __init__(self, path: str, say: Callable[[str], None]) -> None:
        self.path, self._say = path, say
        self._files: list[MappedFile] = []
        self._held: list[tuple[int, int]] = []
        self._segments: list[tuple[int, int]] = []  # with what it leaves out of them
        self._doubted: set[str] = set()
        with open_input(path) as core:
            self._written = os.fstat(core.fileno()).st_mtime
            table, entry_size, count = struct.unpack("<32xQ14xHH", core.read(58))
            if count == _MANY_SEGMENTS:
                (sections,) = struct.unpack("<Q", os.pread(core.fileno(), 8, 40))
                (count,) = struct.unpack("<I", os.pread(core.fileno(), 4, sections + 44))
            for number in range(count):
                kind, offset, address, size, extent = struct.unpack(
                    "<I4xQQ8xQQ", os.pread(core.fileno(), 48, table + number * entry_size)
                )
                if kind == _PT_NOTE:
                    self._files += _files_in(os.pread(core.fileno(), size, offset))
                elif kind == _PT_LOAD:
                    self._held += [(address, address + size)] * (size > 0)
                    self._segments.append((address, address + extent))
        self._held.sort()

    def stretch_at(self, address: int) -> tuple[bool, int]:
        """Return whether the core itself holds an address, and for how many bytes that stays so."""
        following = bisect.bisect(self._held, (address, _END))
        if following and address < self._held[following - 1][1]:
            return True, self._held[following - 1][1] - address
        return False, (self._held[following][0] if following < len(self._held) else _END) - address

    def mapped_at(self, address: int) -> MappedFile | None:
        return next((each for each in self._files if each.start <= address < each.end), None)

    def read_mapped(self, address: int, length: int) -> bytes:
        """Read up to where the mapping ends or the core takes over. Empty where no file is mapped."""
        is_held, stretch = self.stretch_at(address)
        mapped = self.mapped_at(address)
        if not (mapped or is_held) and any(start <= address < end for start, end in self._segments):
            raise NotInCore(
                address,
                f"the core file leaves out the memory at {address:#x}",
                "the program had never written to it, or had excluded it from dumps",
            )
        if mapped is None or is_held:
            return b""
        self._check(mapped.path, address)
        with open_input(mapped.path) as file:
            length = min(length, stretch, mapped.end - address)
            data = os.pread(file.fileno(), length, mapped.offset + address - mapped.start)
        if not data:
            raise MissingFromCore(
                address, mapped.path, "ends before that place", "check the shape, or " + _RESTORE
            )
        return data

    def _check(self, path: str, address: int) -> None:
        """Refuse a file that was written after the crash. A core has no checksum to test a copy with."""
        if not os.path.isfile(path):
            raise MissingFromCore(address, path, "is missing", _RESTORE)
        if os.path.getmtime(path) <= self._written:
            return
        if (born := _birth_time(path)) is not None and born <= self._written:
            accept = shlex.join(["touch", "-r", self.path, path])
            raise MissingFromCore(
                address, path, "has been written to since", f"if it holds the same bytes, run `{accept}`"
            )
        if path not in self._doubted:
            self._doubted.add(path)
            self._say(
                f"the core file leaves this memory to {path}, which is newer; it is taken to be a true copy"
            )
