"""Strings, tuples and dictionaries in the memory of a CPython 3.9 to 3.14."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection

from dbgext.support.errors import DbgextError, UnreadableMemory
from dbgext.tensor.memory import Memory

PYTHON_HEADER = 16  # the reference count and the type
FREE_THREADED_HEADER = 32
# Offsets from the end of the header.
_TYPE, _TYPE_NAME, _TYPE_CALL, _TYPE_FLAGS, _TYPE_BASE, _TYPE_MRO = -8, 8, 112, 152, 240, 328
_TYPE_SIZE, _TYPE_BUFFER, _TYPE_DICT = 16, 144, 248
_SHARED_KEYS = 40  # in a class that Python made, from its table of buffer functions
_MEMBER, _MEMBER_OFFSET = 24, 16  # in the descriptor of a slot, and then in its PyMemberDef
_MAX_BASES = 64
_MAX_ITEMS = 1 << 16
_HAS_INLINE_VALUES, _HAS_MANAGED_DICT = 1 << 2, 1 << 4
_IS_A_LIST, _IS_A_TUPLE, _IS_A_DICT = 1 << 25, 1 << 26, 1 << 29


def class_names(memory: Memory, address: int, header: int = PYTHON_HEADER) -> list[str]:
    """An object's class and those that it takes its layout from; none if it is no Python object."""
    names: list[str] = []
    with contextlib.suppress(UnreadableMemory):
        current = memory.pointer(address + header + _TYPE)
        while current and len(names) < _MAX_BASES:
            names.append(memory.c_string(memory.pointer(current + header + _TYPE_NAME)))
            current = memory.pointer(current + header + _TYPE_BASE)
    return names if names[-1:] == ["object"] else []


class PythonObjects:
    def __init__(self, memory: Memory, minor: int, dict_offset_in_type: int, is_free_threaded: bool) -> None:
        self._memory = memory
        self._minor = minor
        self._dict_offset_in_type = dict_offset_in_type
        self._is_free_threaded = is_free_threaded
        self.header = FREE_THREADED_HEADER if is_free_threaded else PYTHON_HEADER

    def _field(self, address: int, offset: int) -> int:
        return self._memory.pointer(address + self.header + offset)

    def _of_type(self, address: int, offset: int) -> int:
        return self._field(self._field(address, _TYPE), offset)

    def _size(self, address: int) -> int:
        size = self._field(address, 0)
        if not 0 <= size <= _MAX_ITEMS << 6:
            raise DbgextError(f"no Python object at {address:#x}")
        return size

    def type_name(self, address: int) -> str:
        return self._memory.c_string(self._of_type(address, _TYPE_NAME))

    def is_alive(self, address: int) -> bool:
        """Return whether an object that the collector tracks, and that was seen earlier, is still there."""
        counts = (12, "Iq") if self._is_free_threaded else (0, "q")
        with contextlib.suppress(UnreadableMemory):
            has_references = any(self._memory.unpack(counts[1], address + counts[0]))
            return has_references and bool(class_names(self._memory, address, self.header))
        return False

    def call_slot(self, address: int) -> int:
        """The native function that calls the object."""
        return self._of_type(address, _TYPE_CALL)

    def derives_from(self, address: int, class_name: str) -> bool:
        classes = self.sequence(self._of_type(address, _TYPE_MRO))
        return any(self._memory.c_string(self._field(each, _TYPE_NAME)) == class_name for each in classes)

    def cell_contents(self, address: int) -> int:
        return self._field(address, 0)

    def text(self, address: int, longest: int = _MAX_ITEMS) -> str:
        length, _, state = self._memory.unpack("qqH", address + self.header)
        state >>= 8 if self._is_free_threaded and self._minor >= 14 else 2  # past the `interned` field
        width, is_compact, is_ascii = state & 7, state & 8, state & 16
        if not is_compact or width not in (1, 2, 4) or not 0 <= length <= longest:
            return "?"
        start = (24 if is_ascii else 40) if self._minor >= 12 else (32 if is_ascii else 56)
        encoding = {1: "latin-1", 2: "utf-16-le", 4: "utf-32-le"}[width]
        return self._memory.read(address + self.header + start, length * width).decode(encoding, "replace")

    def number(self, address: int) -> int | float | None:
        """None for any other type."""
        name = self.type_name(address)
        if name not in ("int", "bool"):
            is_float = name in ("float", "numpy.float64")
            return self._memory.unpack("d", address + self.header)[0] if is_float else None
        size = self._memory.integer(address + self.header)
        count, sign = (size >> 3, 1 - (size & 3)) if self._minor >= 12 else (abs(size), -1 if size < 0 else 1)
        digits = self._memory.unpack(f"{count}I", address + self.header + 8)
        value = sign * int(sum(digit << 30 * place for place, digit in enumerate(digits)))
        return bool(value) if name == "bool" else value

    def raw_bytes(self, address: int) -> bytes:
        return self._memory.read(address + self.header + 16, self._size(address))

    def sequence(self, address: int) -> tuple[int, ...]:
        """The items of a tuple or a list; none for any other type."""
        flags = address and self._of_type(address, _TYPE_FLAGS)
        if not flags & (_IS_A_LIST | _IS_A_TUPLE):
            return ()
        items = address + self.header + (16 if self._minor >= 14 else 8)
        items = items if flags & _IS_A_TUPLE else self._field(address, 8)
        # An empty list has no array of items.
        return self._memory.unpack(f"{self._size(address)}Q", items) if items else ()

    def dict_version(self, address: int) -> int | None:
        """A number that no other dictionary ever had."""
        return self._field(address, 8) if self._minor < 14 else None

    def dict_items(self, address: int) -> list[tuple[int, int]]:
        """None for anything but a dictionary."""
        if not address or not self._of_type(address, _TYPE_FLAGS) & _IS_A_DICT:
            return []
        return self._entries(*self._memory.unpack("QQ", address + self.header + 16))

    def dict_words(self, address: int, only_of: Collection[int] | None = None) -> list[int]:
        """Return the addresses of words that stay the same only while a dictionary's items do.

        With `only_of`, that holds just for the items which have these values.
        """
        if not address or not self._of_type(address, _TYPE_FLAGS) & _IS_A_DICT:
            return []
        count, tables = address + self.header, address + self.header + 16
        keys, values = self._slots(*self._memory.unpack("QQ", tables))
        if only_of is None:
            return [count, tables, tables + 8, *keys, *values]
        return [
            tables,
            tables + 8,
            *(at for at, value in zip(values, self._words(values)) if value in only_of),
        ]

    def _slots(self, keys: int, values: int) -> tuple[range, range]:
        """Return the addresses of a table's keys, and those of its values."""
        if self._minor >= 11:
            index_bits, kind, count = self._memory.unpack("9xBB13xq", keys)
            entries, size = keys + 32 + (1 << index_bits), 16 if kind else 24
        else:
            slots, count = self._memory.unpack("8xq16xq", keys)
            entries, size = keys + 40 + slots * (1 if slots < 256 else 2 if slots < 1 << 16 else 4), 24
        count = count if 0 <= count <= _MAX_ITEMS else 0
        end = entries + count * size
        if values:  # a split table, which shares its keys with the other instances of a class
            values += 8 if self._minor >= 13 else 0
            return range(entries + size - 16, end, size), range(values, values + 8 * count, 8)
        return range(entries + size - 16, end, size), range(entries + size - 8, end, size)

    def _words(self, addresses: range) -> tuple[int, ...]:
        if not addresses:
            return ()
        count = (addresses[-1] - addresses[0]) // 8 + 1
        return self._memory.unpack(f"{count}Q", addresses[0])[:: addresses.step // 8]

    def _entries(self, keys: int, values: int) -> list[tuple[int, int]]:
        return [(key, value) for key, value in zip(*map(self._words, self._slots(keys, values))) if value]

    def instance_dict(self, address: int) -> int | None:
        offset = self._memory.integer(self._field(address, _TYPE) + self._dict_offset_in_type)
        found = self._memory.pointer(
            address + (offset if offset > 0 else -8 if self._is_free_threaded else -24)
        )
        return found if found and not found & 1 else None

    def item(self, table: int, name: str) -> int:
        """Of a dictionary whose keys are strings; 0 if it has none."""
        return next((value for key, value in self.dict_items(table) if self.text(key) == name), 0)

    def class_attribute(self, address: int, name: str) -> int:
        """Return an attribute of the object's class or of a base, or 0."""
        classes = self.sequence(self._of_type(address, _TYPE_MRO))[:-1]  # the last is `object`
        return next(filter(None, (self.item(self._field(each, _TYPE_DICT), name) for each in classes)), 0)

    def _bare_values(self, address: int) -> int:
        """Return the values of an object that has no dictionary yet, as from 3.11, or else 0."""
        flags = self._of_type(address, _TYPE_FLAGS)
        if self._minor < 11 or not flags & _HAS_MANAGED_DICT or self.instance_dict(address):
            return 0
        if self._minor == 11:
            return self._memory.pointer(address - 32)
        if self._minor == 12:
            tagged = self._memory.pointer(address - 24)
            return tagged and tagged + 1
        return address + self._of_type(address, _TYPE_SIZE) if flags & _HAS_INLINE_VALUES else 0

    def field(self, address: int, name: str) -> int:
        """Return an attribute of a plain object, wherever Python keeps it; 0 if it has none."""
        declared = self.class_attribute(address, name)
        if declared and self.type_name(declared) == "member_descriptor":
            offset = self._memory.integer(self._field(declared, _MEMBER) + _MEMBER_OFFSET)
            return self._memory.pointer(address + offset)
        if values := self._bare_values(address):
            keys = self._memory.pointer(self._of_type(address, _TYPE_BUFFER) + _SHARED_KEYS)
            return next((value for key, value in self._entries(keys, values) if self.text(key) == name), 0)
        has_dict = self._memory.integer(self._field(address, _TYPE) + self._dict_offset_in_type)
        return self.attribute(address, name) if has_dict else 0

    def path(self, address: int, *names: str) -> int:
        """Return the end of a chain of fields, or 0 if one is missing."""
        return functools.reduce(lambda found, name: found and self.field(found, name), names, address)

    def attribute(self, address: int, name: str) -> int:
        """From the object's own dictionary; 0 if it has none."""
        return address and self.item(self.instance_dict(address) or 0, name)
