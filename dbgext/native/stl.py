"""libstdc++ containers in programs that have no debug info."""

from __future__ import annotations

from collections.abc import Iterator

from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

STRING_SIZE = 32
MAP_SIZE = 48
_MAX_ITEMS = 1 << 20


def _garbage(what: str, address: int) -> DbgextError:
    return DbgextError(f"no {what} at {address:#x}", "this build's private layout is not supported")


def read_string(memory: Memory, address: int) -> str:
    data, length = memory.unpack("QQ", address)
    if length > 4096 or (length > 15 and data == address + 16):
        raise _garbage("std::string", address)
    return memory.read(data, length).decode("utf-8", "replace")


def vector_items(memory: Memory, address: int, item_size: int) -> range:
    """The address of each item."""
    begin, end = memory.unpack("QQ", address)
    if not 0 <= end - begin <= _MAX_ITEMS * item_size or (end - begin) % item_size:
        raise _garbage("std::vector", address)
    return range(begin, end, item_size)


def map_items(memory: Memory, address: int) -> list[int]:
    """The address of each pair of a std::map, in order."""

    def walk(node: int, depth: int) -> list[int]:
        if not node:
            return []
        if depth > 40:
            raise _garbage("std::map", address)
        left, right = memory.unpack("QQ", node + 16)
        return [*walk(left, depth + 1), node + 32, *walk(right, depth + 1)]

    return walk(memory.pointer(address + 16), 0)


def unordered_map_items(memory: Memory, address: int) -> Iterator[int]:
    node, count = memory.unpack("QQ", address + 16)
    if count > _MAX_ITEMS:
        raise _garbage("std::unordered_map", address)
    for _ in range(count):
        yield node + 8
        node = memory.pointer(node)
