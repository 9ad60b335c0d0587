"""Virtual functions of a stripped library, found through its RTTI.

They are read from the file, because a debugger hears of a library before it has been relocated.
"""

from __future__ import annotations

import contextlib
import re
import struct
from collections.abc import Iterator

from dbgext.native.elf import PT_LOAD, ElfFile, segments_of
from dbgext.native.process import Module
from dbgext.support.demangle import demangle_type
from dbgext.support.errors import UnreadableMemory
from dbgext.support.files import cached_json
from dbgext.tensor.memory import Memory

_PT_DYNAMIC = 2
_EXECUTABLE, _WRITABLE = 1, 2
_DT_SYMTAB, _DT_RELA, _DT_RELASZ = 6, 7, 8
_R_X86_64_64, _R_X86_64_RELATIVE = 1, 8
_BASE_IN_TYPE_INFO = (16, 24)  # with a single base, and the first of several
_SECOND_BASE, _PUBLIC_AT_START = 40, 2  # it shares the vtable if the first has no virtual functions
_CLASS_NAME = re.compile(rb"\*?([N\d][\w.$]+)\0")
_VIRTUAL_BASE = 1
_SLOTS = 16
# `lea N(%rdi),%rax; ret`, or the same with `mov`
_GETTER = re.compile(rb"(?:\xf3\x0f\x1e\xfa)?\x48([\x8d\x8b])\x87(....)\xc3", re.DOTALL)
_WORTH_CACHING = 1 << 22  # bytes


class _Image:
    """The file's data as it would be in memory, at the addresses that it was linked for."""

    def __init__(self, file: ElfFile) -> None:
        self._data = file.data
        self._segments = [each for each in segments_of(file.data) if each.type == PT_LOAD]
        # Only a program at a fixed address can keep pointers in memory that is never writable.
        is_fixed = self._segments[0].address != 0
        self._parts = {
            each.address: bytearray(file.data[each.offset : each.offset + each.file_size])
            for each in self._segments
            if is_fixed or each.flags & _WRITABLE
        }
        self._relocate()

    def _relocate(self) -> None:
        """Packed (RELR) relocations need nothing, since their targets are already in place."""
        tags: dict[int, int] = {}
        for each in segments_of(self._data):
            if each.type == _PT_DYNAMIC:
                tags = dict(struct.iter_unpack("<qQ", self.read(each.address, each.file_size // 16 * 16)))
        table = self.read(tags.get(_DT_RELA, 0), tags.get(_DT_RELASZ, 0))
        for place, kind, symbol, target in struct.iter_unpack("<QIIq", table):
            if kind == _R_X86_64_64:
                defined = int.from_bytes(self.read(tags[_DT_SYMTAB] + 24 * symbol + 8, 8), "little")
                target = defined and defined + target
            for start, part in self._parts.items() if kind in (_R_X86_64_64, _R_X86_64_RELATIVE) else ():
                if start <= place <= start + len(part) - 8:
                    struct.pack_into("<q", part, place - start, target)

    def read(self, address: int, length: int) -> bytes:
        """From the file, so without relocations."""
        for each in self._segments:
            if each.address <= address < each.address + each.file_size:
                position = address - each.address + each.offset
                return self._data[position : position + length]
        return b""

    def word(self, address: int) -> int:
        for start, part in self._parts.items():
            if start <= address < start + len(part):
                return int.from_bytes(part[address - start : address - start + 8], "little")
        return 0

    def is_code(self, address: int) -> bool:
        return address > 0 and any(
            each.flags & _EXECUTABLE and 0 <= address - each.address < each.size for each in self._segments
        )

    def pointers_to(self, address: int) -> Iterator[int]:
        key = re.compile(re.escape(struct.pack("<Q", address)))
        for start, part in self._parts.items():
            yield from (place for found in key.finditer(part) if (place := start + found.start()) % 8 == 0)

    def type_infos(self, name: str) -> Iterator[int]:
        for found in re.finditer(re.escape(name.encode()) + b"\0", self._data):
            for each in self._segments:
                if 0 <= found.start() - each.offset < each.file_size:
                    yield from (at - 8 for at in self.pointers_to(found.start() - each.offset + each.address))

    def name_of(self, type_info: int) -> str | None:
        found = _CLASS_NAME.match(self.read(self.word(type_info + 8), 1024))
        return found[1].decode() if found else None


def _scan(file: ElfFile, base: str, most: int) -> dict[str, list[int]]:
    if file.data.find(base.encode() + b"\0") < 0:
        return {}
    image, tables = _Image(file), {}
    waiting = list(image.type_infos(base))
    seen = set(waiting)
    while waiting:
        type_info = waiting.pop()
        for place in image.pointers_to(type_info):
            offsets = _BASE_IN_TYPE_INFO + (_SECOND_BASE,) * (image.word(place + 8) == _PUBLIC_AT_START)
            derived = [place - offset for offset in offsets if image.name_of(place - offset)]
            slots = [image.word(place + 8 + 8 * slot) for slot in range(most)]
            if image.word(place - 8) == 0 and image.is_code(slots[0]):
                count = next((n for n, each in enumerate(slots) if not image.is_code(each)), most)
                tables[image.name_of(type_info) or base] = slots[:count]
            elif derived and derived[0] not in seen:
                seen.add(derived[0])
                waiting.append(derived[0])
    return tables


def vtables(module: Module, base: str, most: int = _SLOTS) -> dict[str, list[int]]:
    """The first virtual functions of a class and of each one derived from it, all by mangled type name."""
    file = module.file
    if len(file.data) < _WORTH_CACHING:
        tables = _scan(file, base, most)
    else:
        tables = cached_json(f"vtables/{file.identity}-{base}-{most}", lambda: _scan(file, base, most))
    return {name: [address + module.bias for address in slots] for name, slots in tables.items()}


def member_getters(memory: Memory, address: int, loads: bool = False) -> Iterator[int]:
    """The offsets of the members whose address, or value, a live object's first virtual functions return."""
    for function in memory.unpack(f"{_SLOTS // 2}Q", memory.pointer(address)):
        with contextlib.suppress(UnreadableMemory):
            found = _GETTER.match(memory.read(function, 12))
            if found and (found[1] == b"\x8b") == loads:
                yield int.from_bytes(found[2], "little")


def type_name(memory: Memory, type_info: int) -> str:
    return demangle_type(memory.c_string(memory.pointer(type_info + 8)).removeprefix("*")) or ""


def _type_info_of(memory: Memory, instance: int) -> int:
    return memory.pointer(memory.pointer(instance) - 8)


def bases_of(memory: Memory, type_info: int, address: int) -> Iterator[tuple[str, int]]:
    """An object's class and all its bases, each before its own bases, with where that part of it lies."""
    yield type_name(memory, type_info), address
    kind = type_name(memory, _type_info_of(memory, type_info))
    if "__si_" in kind:
        yield from bases_of(memory, memory.pointer(type_info + 16), address)
    elif "__vmi_" in kind:
        for number in range(memory.unpack("I", type_info + 20)[0]):
            base, flags = memory.unpack("Qq", type_info + 24 + 16 * number)
            offset = flags >> 8
            if flags & _VIRTUAL_BASE:  # the offset is then one in the vtable
                (offset,) = memory.unpack("q", memory.pointer(address) + offset)
            yield from bases_of(memory, base, address + offset)


def first_bases(memory: Memory, address: int) -> Iterator[str]:
    """A live object's class, then that class's first base, and so on."""
    current = _type_info_of(memory, address)
    while True:
        yield type_name(memory, current)
        kind = type_name(memory, _type_info_of(memory, current))
        if "__si_" not in kind and "__vmi_" not in kind:
            return
        current = memory.pointer(current + _BASE_IN_TYPE_INFO["__vmi_" in kind])
