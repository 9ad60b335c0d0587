"""Cache: the writes to one KV cache while a graph is replayed, kept as MemoryHistory would keep them."""

from __future__ import annotations

import dataclasses
import zlib

from dbgext.capture.history import MOST_WRITES, MemoryHistory, Region
from dbgext.capture.regions import is_solid, showing_ranges


class Cache:
    def __init__(self) -> None:
        self._seqs: dict[tuple[int, int], str] = {}  # by the range that was written, the oldest first
        self._journal: dict[int, tuple[int, int]] = {}  # a seq and a fingerprint, by the start of the rows
        self._top: int | None = None  # the end of the last write, if each lies above the one before
        self.edge = ""  # the part of a reader's line that names them

    def begin(self, history: MemoryHistory, read: Region, rows: Region) -> bool:
        """`read` is what the graph reads of it. Returns whether its writes are plain enough to follow."""
        self._read, self._rows = read, rows
        writes = history.writes_around(read)
        self._seqs = {(each.region.low, each.region.high): str(each.seq) for each in writes}
        ends = [read.low, *(end for each in self._seqs for end in each), read.high]
        self._top = ends[-2] if ends == sorted(ends) else None
        are_plain = all(each.seq is not None and is_solid(each.region.view) for each in writes)
        return are_plain and len(self._seqs) == len(writes)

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
        self.edge = f'"from": {seq}, "is_part": true{others}'

    def hand_back(self, history: MemoryHistory) -> None:
        view = self._rows.view
        moved = [
            (Region(dataclasses.replace(view, offset=(low - view.address) // view.dtype.size)), *made)
            for low, made in self._journal.items()
        ]
        history.wrote_earlier(self._read, moved)
