"""Symbols of an ELF file, read without the debugger, whose own loading takes seconds a library.

Loading and breakpoints may use only the standard library, and pyelftools needs minutes for libtorch.
"""

from __future__ import annotations

import array
import bisect
import hashlib
import mmap
import os
import re
import struct
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from dbgext.support.errors import DbgextError
from dbgext.support.files import cached, cached_json

MAGIC = b"\x7fELF\x02\x01"  # 64-bit, little-endian
PT_LOAD, PT_NOTE, PT_GNU_EH_FRAME = 1, 4, 0x6474E550
_SYMBOL_TABLES = (2, 11)  # SHT_SYMTAB, SHT_DYNSYM
_DATA, _CODE = 1, 2  # STT_OBJECT, STT_FUNC
_RELOCATIONS = 4  # SHT_RELA
_IMPORTS = (6, 7)  # R_X86_64_GLOB_DAT, R_X86_64_JUMP_SLOT


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    size: int
    alignment: int


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


def segments_of(start: bytes | mmap.mmap) -> list[Segment]:
    """From the first page of a file, or of its image in memory."""
    table, entry_size, count = struct.unpack_from("<32xQ14xHH", start)
    return [Segment._make(struct.unpack_from("<II6Q", start, table + n * entry_size)) for n in range(count)]


class ElfFile:
    def __init__(self, path: str) -> None:
        self.path = path
        try:
            with open(path, "rb") as file:
                self._stat = os.fstat(file.fileno())
                self.data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            if self.data[: len(MAGIC)] != MAGIC:
                raise ValueError("not a 64-bit ELF file")
            table, count, self._names_section = struct.unpack_from("<40xQ12xHH", self.data)
            self._sections = [
                _Section._make(struct.unpack_from("<II16xQQI", self.data, table + 64 * number))
                for number in range(count)
            ]
        except (OSError, ValueError, struct.error) as error:
            raise DbgextError(f"cannot read {path}: {error}", "it must exist on this machine too") from None

    @cached_property
    def build_id(self) -> str | None:
        for segment in segments_of(self.data):
            position, end = segment.offset, segment.offset + segment.file_size
            while segment.type == PT_NOTE and position + 12 <= end:
                name_size, size, kind = struct.unpack_from("<III", self.data, position)
                start = position + 12 + (name_size + 3) // 4 * 4
                if kind == 3 and self.data[position + 12 : start] == b"GNU\0":
                    return self.data[start : start + size].hex()
                position = start + (size + 3) // 4 * 4
        return None

    @cached_property
    def identity(self) -> str:
        """A cache key. Stripping a file keeps its build id, so the size is part of it."""
        stamp = f"{os.path.realpath(self.path)} {self._stat.st_mtime_ns}".encode(errors="replace")
        return f"{self.build_id or hashlib.sha256(stamp).hexdigest()[:40]}-{self._stat.st_size}"

    @cached_property
    def has_debug_info(self) -> bool:
        if not self._sections:
            return False
        names = self._sections[self._names_section]
        return b"debug_info\0" in self.data[names.offset : names.offset + names.size]

    @cached_property
    def imports(self) -> dict[int, str]:
        """The names that the loader looks up for an x86-64 file, by the address of the slot that it fills."""
        found = {}
        for table in (each for each in self._sections if each.type == _RELOCATIONS and each.link):
            symbols = self._sections[table.link]
            for slot, kind, row in struct.iter_unpack(
                "<QII8x", self.data[table.offset : table.offset + table.size]
            ):
                if kind in _IMPORTS:
                    (name,) = struct.unpack_from("<I", self.data, symbols.offset + 24 * row)
                    name += self._sections[symbols.link].offset
                    found[slot] = self.data[name : self.data.find(b"\0", name)].decode("utf-8", "replace")
        return found

    def _tables(self) -> list[tuple[_Section, _Section]]:
        return [
            (table, self._sections[table.link]) for table in self._sections if table.type in _SYMBOL_TABLES
        ]

    @property
    def _is_large(self) -> bool:
        return sum(table.size for table, _ in self._tables()) > 200_000

    def _rows(self, *kinds: int) -> Iterator[tuple[int, int, int]]:
        return (
            (address, size, strings.offset + name)
            for table, strings in self._tables()
            for name, info, section, address, size in struct.iter_unpack(
                "<IBxHQQ", self.data[table.offset : table.offset + table.size]
            )
            if section and info & 15 in kinds
        )

    @cached_property
    def function_starts(self) -> frozenset[int]:
        """Constants may lie in an executable segment too, so only a symbol's type tells that it is code."""
        return frozenset(address for address, _, _ in self._rows(_CODE))

    def _build_index(self) -> bytes:
        rows = sorted(self._rows(_DATA, _CODE))
        return b"".join(array.array("Q", column).tobytes() for column in zip(*rows))

    @cached_property
    def _index(self) -> bytes:
        """Three columns sorted by address: addresses, sizes, and file positions of names."""
        return (
            cached(f"indexes/{self.identity}", self._build_index) if self._is_large else self._build_index()
        )

    def _symbol(self, row: int) -> Symbol:
        columns = memoryview(self._index).cast("Q")
        address, size, name = columns[row :: len(columns) // 3]
        return Symbol(self.data[name : self.data.find(b"\0", name)].decode("utf-8", "replace"), address, size)

    def _named_at(self, position: int) -> Iterator[Symbol]:
        key, names = struct.pack("<Q", position), len(self._index) // 3 * 2
        found = self._index.find(key, names)
        while found >= 0:
            if found % 8 == 0:
                yield self._symbol((found - names) // 8)
            found = self._index.find(key, found + 1)

    def find(self, name: str) -> Symbol | None:
        """By its exact, mangled name."""
        return next(iter(self.matching(name)), None)

    def matching(self, pattern: str) -> list[Symbol]:
        """Symbols whose whole mangled name matches. A literal prefix makes this fast."""
        if not self._is_large:
            return self._search(pattern)
        key = f"symbols/{self.identity}-{hashlib.sha256(pattern.encode()).hexdigest()[:16]}"
        return [Symbol(*row) for row in cached_json(key, lambda: self._search(pattern))]

    def containing(self, text: str) -> list[Symbol]:
        """Symbols whose mangled name holds a text anywhere."""
        wanted = text.encode()

        def search() -> list[Symbol]:
            spans = [(strings.offset, strings.offset + strings.size) for _, strings in self._tables()]
            if all(self.data.find(wanted, *span) < 0 for span in spans):
                return []
            data, names = self.data, memoryview(self._index).cast("Q")[len(self._index) // 24 * 2 :]
            rows = (row for row, at in enumerate(names) if data.find(wanted, at, data.find(b"\0", at)) >= 0)
            return sorted(set(map(self._symbol, rows)))

        if not self._is_large:
            return search()
        key = f"symbols/{self.identity}-with-{hashlib.sha256(wanted).hexdigest()[:16]}"
        return [Symbol(*row) for row in cached_json(key, search)]

    def _search(self, pattern: str) -> list[Symbol]:
        expression = re.compile(pattern.replace(".", r"[^\0]").encode() + rb"(?=\0)")
        positions = {
            match.start()
            for _, strings in self._tables()
            for match in expression.finditer(self.data, strings.offset, strings.offset + strings.size)
        }
        if len(positions) < 20:
            return sorted({symbol for position in positions for symbol in self._named_at(position)})
        names = memoryview(self._index).cast("Q")[len(self._index) // 24 * 2 :]
        return sorted({self._symbol(row) for row, name in enumerate(names) if name in positions})

    def symbol_at(self, address: int) -> Symbol | None:
        addresses = memoryview(self._index).cast("Q")[: len(self._index) // 24]
        row = bisect.bisect_right(addresses, address) - 1
        symbol = self._symbol(row) if row >= 0 else None
        return symbol if symbol and address < symbol.address + symbol.size else None
