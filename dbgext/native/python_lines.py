"""The line tables of CPython's code objects. The debugger's own Python may be another version."""

from __future__ import annotations

import struct
from collections.abc import Iterator


def _signed_varint(table: Iterator[int]) -> int:
    value = shift = 0
    for byte in table:
        value |= (byte & 63) << shift
        shift += 6
        if not byte & 64:
            break
    return -(value >> 1) if value & 1 else value >> 1


def _from_locations(table: bytes, line: int, offset: int) -> int:
    rest, end = iter(table), 0
    for byte in rest:
        if byte & 128:  # only an entry's first byte has this bit
            kind = byte >> 3 & 15
            line += _signed_varint(rest) if kind in (13, 14) else kind - 10 if kind in (11, 12) else 0
            end += 2 * ((byte & 7) + 1)
            if offset < end:
                break
    return line


def line_at(minor: int, table: bytes, first_line: int, offset: int) -> int:
    """The line of the instruction at a byte offset, in Python 3.`minor`."""
    if minor >= 11:
        return _from_locations(table, first_line, offset)
    line, position = first_line, 0
    for length, step in struct.iter_unpack("Bb", table):
        position += length
        if minor == 10 and step != -128:
            line += step
        if offset < position:
            break
        if minor < 10:
            line += step
    return line
