"""Reading a core file in GDB, which gives zeros for memory that the core leaves out."""

from __future__ import annotations

import re
from collections.abc import Callable

import gdb

from dbgext.debugger.host.core_files import CoreFile
from dbgext.support.errors import UnreadableMemory

_CORE_PATH = re.compile(r"core dump file:\s+`(.*)',\s+file type elf64")
_NAMED_SECTION = re.compile(r"^\s*(0x\w+) - 0x\w+ is \.", re.MULTILINE)  # a core's own are load1, load2...


class GdbCore:
    """The core file that is open now. It is out of date once GDB loads another, or any library."""

    def __init__(self, say: Callable[[str], None]) -> None:
        listing = gdb.execute("info files", to_string=True)
        path = _CORE_PATH.search(listing)
        self._file = CoreFile(path[1], say) if path else None  # a GPU's core dump has none
        # GDB has found these files by itself, perhaps under another path.
        starts = [int(start, 16) for start in _NAMED_SECTION.findall(listing)]
        mapped = map(self._file.mapped_at, starts) if self._file else iter(())
        self._libraries = {each.path for each in mapped if each}

    def read(self, address: int, length: int, through_gdb: Callable[[int, int], bytes]) -> bytes:
        if self._file is None:
            return through_gdb(address, length)
        data = b""
        while left := length - len(data):
            here = address + len(data)
            is_held, stretch = self._file.stretch_at(here)
            if is_held:
                data += through_gdb(here, min(left, stretch))
            elif (mapped := self._file.mapped_at(here)) and mapped.path in self._libraries:
                data += through_gdb(here, min(left, stretch, mapped.end - here))
            elif part := self._file.read_mapped(here, left):
                data += part
            else:
                raise UnreadableMemory(here)
        return data
