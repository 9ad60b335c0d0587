"""Scratch: the program's memory as a call that is followed on paper sees it. The real memory is only read."""

from __future__ import annotations

from dbgext.debugger.footprints.numbers import MASKS, Number, Root, Roots, could_be_address
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory

_CHUNK = 512


class _Cell:
    __slots__ = ("number", "size", "start", "time")

    def __init__(self, start: int, size: int, number: Number, time: int) -> None:
        self.start, self.size, self.number, self.time = start, size, number, time

    def byte_at(self, address: int) -> Number:
        return None if self.number is None else self.number >> 8 * (address - self.start) & 0xFF


class Scratch:
    def __init__(self, memory: Memory, roots: Roots) -> None:
        self._memory, self._roots = memory, roots
        self._chunks: dict[int, bytes] = {}
        self._cells: dict[int, _Cell] = {}  # by each of their bytes
        self._blanks: dict[Root | None, tuple[int, int, int]] = {}  # a range, and when it last grew
        self._blank_locals: dict[range, int] = {}  # these are also read as slots of a frame
        self.stores: list[tuple[int, int, Number, Number]] = []  # address, size, old and new

    def _real(self, address: int, size: int) -> Number:
        chunk, offset = divmod(address, _CHUNK)
        if chunk not in self._chunks or offset + size > _CHUNK:
            try:
                if offset + size > _CHUNK:
                    return self._memory.integer(address, size, signed=False)
                self._chunks[chunk] = self._memory.read(chunk * _CHUNK, _CHUNK)
            except DbgextError:
                return None
        return int.from_bytes(self._chunks[chunk][offset : offset + size], "little")

    def _is_blank(self, address: int, root: Root | None) -> bool:
        low, high, time = self._blanks.get(root, (0, 0, 0))
        return low <= address < high and (address not in self._cells or self._cells[address].time < time)

    def is_written(self, address: int) -> bool:
        return address in self._cells or any(low <= address < high for low, high, _ in self._blanks.values())

    def load(self, address: int, size: int, root: Root | None) -> Number:
        """Return up to eight bytes. `root` is the pointer that led to them, or None for the stack."""
        cells = self._cells
        if root and (self._is_blank(address, root) or (root.is_allocated and address not in cells)):
            return None
        cell = cells.get(address)
        for span, time in self._blank_locals.items():
            if address in span and (cell is None or cell.time < time):
                return None
        if cell and cell.start == address and cell.size == size:
            return cell.number
        if cell is None and address + size - 1 not in cells:
            number = self._real(address, size)
            if number and size == 8 and could_be_address(number):
                return self._roots.tagged(Root(number, address, root))
            return number
        number = 0
        for at in reversed(range(address, address + size)):
            byte = cells[at].byte_at(at) if at in cells else self._real(at, 1)
            if byte is None:
                return None
            number = number << 8 | byte
        return number

    def store(self, address: int, size: int, number: Number) -> None:
        cells, time = self._cells, len(self.stores)
        number = number if number is None or size == 8 else number & MASKS[size]
        cell = cells.get(address)
        if cell and cell.start == address and cell.size == size:
            self.stores.append((address, size, cell.number, number))
            cell.number, cell.time = number, time
            return
        self.stores.append((address, size, None, number))
        covered = range(address, address + size)
        for old in {cells[at] for at in covered if at in cells}:
            for at in range(old.start, old.start + old.size):
                cells[at] = _Cell(at, 1, old.byte_at(at), old.time)
        cells.update(dict.fromkeys(covered, _Cell(address, size, number, time)))

    def blank(self, root: Root, low: int, high: int, is_local: bool) -> None:
        """Note that a range has been written, without its contents."""
        if is_local:
            self._blank_locals[range(low, high)] = len(self.stores)
        old_low, old_high, _ = self._blanks.get(root, (low, high, 0))
        self._blanks[root] = min(low, old_low), max(high, old_high), len(self.stores)

    def pointers(self) -> dict[int, Root]:
        """Return the pointers that the call has left in memory, by where they lie."""
        words = {cell.start: cell.number for cell in self._cells.values() if cell.size == 8 and cell.number}
        found = ((start, number, self._roots.of(number)) for start, number in words.items())
        return {start: root for start, number, root in found if root and number & MASKS[8] == root.address}
