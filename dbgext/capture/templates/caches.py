"""Cache: the writes to one KV cache while a step repeats, kept as MemoryHistory would keep them."""

from __future__ import annotations

import dataclasses
import zlib

from dbgext.capture.history import MOST_WRITES, MemoryHistory, Region
from dbgext.capture.regions import is_solid, showing_ranges


class Cache:
    def __init__(self, low: int, high: int, rows: Region) -> None:
        """`rows` is the part of its range that the step's first run wrote."""
        self.low, self.high, self._rows = low, high, rows
        self._read = rows  # what the step reads of it, once `bytes_read` is known
        self.bytes_read = 0
        self._seqs: dict[tuple[int, int], str] = {}  # by the range that was written, the oldest first
        self._journal: dict[int, tuple[int, int]] = {}  # a seq and a fingerprint, by the start of the rows
        self._top: int | None = None  # the end of the last write, if each lies above the one before
        self.edge = ""  # a reader's, which names those writes

    def note_read(self, region: Region) -> bool:
        """Return whether an input is the cache's start, as far as any other reader takes it."""
        self._read, self.bytes_read = region, self.bytes_read or region.high - region.low
        return (region.low, region.high) == (self.low, self.low + self.bytes_read) and is_solid(region.view)

    def begin(self, history: MemoryHistory) -> bool:
        """Return whether it is read, and its writes are plain enough to follow."""
        read = self._read
        writes = history.writes_around(read)
        self._seqs = {(each.region.low, each.region.high): str(each.seq) for each in writes}
        ends = [read.low, *(end for each in self._seqs for end in each), read.high]
        self._top = ends[-2] if ends == sorted(ends) else None
        are_plain = all(each.seq is not None and is_solid(each.region.view) for each in writes)
        return bool(self.bytes_read) and are_plain and len(self._seqs) == len(writes)

    def wrote(self, low: int, data: memoryview, seq: int) -> None:
        seqs, high = self._seqs, low + len(data)
        self._top = high if self._top is not None and low >= self._top else None
        seqs.pop((low, high), None)
        seqs[low, high] = str(seq)
        self._journal.pop(low, None)
        self._journal[low] = seq, zlib.crc32(data)
        for table in (seqs, self._journal):
            if len(table) > MOST_WRITES:
                del table[next(iter(table))]  # type: ignore[arg-type]
        showing = list(seqs.values())[::-1]
        if self._top is None:
            places = showing_ranges(self._read.low, self._read.high, list(seqs)[::-1])
            showing = [showing[place] for place in places]
        others = f', "also_from": [{", ".join(showing[1:])}]' if len(showing) > 1 else ""
        self.edge = f'{seq}, "is_part": true{others}'

    def hand_back(self, history: MemoryHistory) -> None:
        view = self._rows.view
        moved = [
            (Region(dataclasses.replace(view, offset=(low - view.address) // view.dtype.size)), *made)
            for low, made in self._journal.items()
        ]
        history.wrote_earlier(self._read, moved)
