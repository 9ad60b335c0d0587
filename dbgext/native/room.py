"""Room for a few instructions in a process: the unused rest of the last page of a file's code."""

from __future__ import annotations

from collections.abc import Callable

from dbgext.native.elf import PT_LOAD
from dbgext.native.process import Module
from dbgext.support.errors import DbgextError

_MAGIC = b"dbgext"
HEADER_BYTES = len(_MAGIC) + 2
_PAGE, _REACH = 4096, 1 << 30
_EXECUTABLE = 1  # PF_X


def with_header(code: bytes) -> bytes:
    """The header keeps later code from being planted over it."""
    return _MAGIC + (HEADER_BYTES + len(code)).to_bytes(2, "little") + code


def spare_room(modules: list[Module], read: Callable[[int, int], bytes], near: int, block: bytes) -> int:
    """Where a block with its header can go, or already is, within a jump of an address."""
    code = [
        module.bias + segment.address + segment.size
        for module in modules
        for segment in module.segments
        if segment.type == PT_LOAD and segment.flags & _EXECUTABLE
    ]
    for end in sorted((end for end in code if abs(end - near) < _REACH), key=lambda end: abs(end - near)):
        start, last = end, end + -end % _PAGE - len(block)
        while start <= last and (found := read(start, len(block))) != block and found.startswith(_MAGIC):
            start += int.from_bytes(found[len(_MAGIC) : HEADER_BYTES], "little")
        if start <= last:
            return start
    raise DbgextError("its code has no room to spare")
