"""MemoryHistory: which records wrote the memory that a tensor lies in.

Memory may also change where no hook sees it, or be freed and used again. So each buffer has a fingerprint,
and what is known of the buffer is dropped when that no longer matches. That of a large buffer takes only
samples, so a part that has a description is checked whole.
"""

from __future__ import annotations

import bisect
import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from dbgext.capture.regions import CHECKED_WHOLE_UP_TO, Marks, fingerprint, is_solid, showing_ranges
from dbgext.runs.operators import Input
from dbgext.runs.weights import measure_weight
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import Memory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

_MOST_BUFFERS = 1 << 14
_MOST_TENSORS = 1 << 14
MOST_WRITES = 256  # to parts of one buffer; older ones are forgotten
_MOST_DESCRIPTIONS = 256


class Region:
    """A view, with what is asked of it again and again."""

    __slots__ = ("high", "low", "place", "view")

    def __init__(self, view: TensorView) -> None:
        self.view = view
        self.low, self.high = view.byte_range()
        self.place = (self.low, self.high, view.shape, view.strides, view.dtype.name)

    def overlaps(self, low: int, high: int) -> bool:
        return self.low < high and low < self.high


class Made(NamedTuple):
    region: Region
    seq: int | None  # None for an operator that was not recorded
    time: int
    is_setup: bool = False
    fingerprint: int | None = None  # of its own range
    passes_on: bool = False  # it only repeats an earlier record
    view_before: Made | None = None  # then the latest view of the same place that does not


class Buffer:
    __slots__ = ("descriptions", "fingerprint", "high", "known_since", "latest_line", "lost", "low", "writes")

    def __init__(self, low: int, high: int, contents: int | None, time: int) -> None:
        self.low, self.high = low, high
        self.fingerprint = contents
        self.known_since = time  # `writes` has every one from then on that still shows
        self.writes: list[Made] = []
        self.lost: list[Made] = []  # those that something unseen has overwritten
        self.latest_line: str | None = None  # of the last operator that read or wrote it
        # Of the values that it holds now, each with the checksum of its own part if it needs one.
        self.descriptions: dict[Hashable, tuple[int | None, Input]] = {}

    def description(self, region: Region, memory: Memory) -> Input:
        """Return what a region holds, measured once for each value. The buffer must come from `buffer_of`."""
        if region.place not in self.descriptions:
            if len(self.descriptions) >= _MOST_DESCRIPTIONS:
                self.descriptions.clear()
            measured = measure_weight(ViewTensor(region.view, memory))
            is_sampled = self.high - self.low > CHECKED_WHOLE_UP_TO and not memory.watched_version
            contents = memory.checksum(region.low, region.high) if is_sampled else None
            self.descriptions[region.place] = contents, measured
        return self.descriptions[region.place][1]

    def has_stale_description(self, region: Region, memory: Memory) -> bool:
        """Return whether a region has changed between the samples of the buffer's fingerprint."""
        contents, _ = self.descriptions.get(region.place, (None, None))
        try:
            return contents is not None and contents != memory.checksum(region.low, region.high)
        except DbgextError:
            return True

    def is_of_another_allocation(self, view: TensorView) -> bool:
        size = view.allocation_size
        return size is not None and (self.low < view.address or view.address + size < self.high)


def _showing(region: Region, writes: list[Made]) -> list[Made]:
    """The writes that made some element of a region, the latest first."""
    near = [each for each in writes if each.region.low < region.high and region.low < each.region.high]
    if not near or near[-1].region.place == region.place:
        return near[-1:]
    last = near[-1].region
    if last.low <= region.low and region.high <= last.high and is_solid(last.view):
        return near[-1:]
    regions = [region, *(each.region for each in near)]
    if all(is_solid(each.view) for each in regions):
        ranges = [(each.low, each.high) for each in regions[:0:-1]]
        return [near[-1 - place] for place in showing_ranges(region.low, region.high, ranges)]
    low, high = min(each.low for each in regions), max(each.high for each in regions)
    unit = math.gcd(*(each.view.dtype.size for each in regions), *(each.low - low for each in regions))
    wanted, found = Marks(low, high, unit), []
    wanted.of(region.view)[...] = True
    for write in reversed(near):
        if (marks := wanted.of(write.region.view)).any():
            found.append(write)
            marks[...] = False
    return found


class MemoryHistory:
    def __init__(self) -> None:
        self._starts: list[int] = []  # sorted; buffers never overlap
        self._buffers: OrderedDict[int, Buffer] = OrderedDict()  # the least recently used come first
        self._tensors: OrderedDict[Hashable, Made] = OrderedDict()  # by place and handle
        self._time = 0

    def _overlapping(self, low: int, high: int) -> list[Buffer]:
        starts, buffers = self._starts, self._buffers
        first = bisect.bisect_right(starts, low)
        first -= bool(first and buffers[starts[first - 1]].high > low)
        return [buffers[start] for start in starts[first : bisect.bisect_left(starts, high, first)]]

    def _remove(self, buffer: Buffer) -> None:
        del self._buffers[buffer.low], self._starts[bisect.bisect_left(self._starts, buffer.low)]

    def _replace(self, old: list[Buffer], low: int, high: int, contents: int | None) -> Buffer:
        for each in old:
            self._remove(each)
        if len(self._buffers) >= _MOST_BUFFERS:
            self._remove(next(iter(self._buffers.values())))
        self._time += 1
        buffer = self._buffers[low] = Buffer(low, high, contents, self._time)
        bisect.insort(self._starts, low)
        return buffer

    def _verify(self, buffer: Buffer, read: Region, memory: Memory) -> None:
        self._buffers.move_to_end(buffer.low)
        now = fingerprint(memory, buffer.low, buffer.high)
        has_changed, before = now is None or now != buffer.fingerprint, buffer.writes
        if not has_changed and buffer.has_stale_description(read, memory):
            has_changed = True
            buffer.writes = [each for each in buffer.writes if not each.region.overlaps(read.low, read.high)]
        if has_changed:
            self._time += 1
            buffer.fingerprint, buffer.known_since, buffer.descriptions = now, self._time, {}
            # A part may have outlived the rest, as when a small tensor lies where a large one was.
            buffer.writes = [
                each
                for each in buffer.writes
                if each.fingerprint is not None
                and each.fingerprint == fingerprint(memory, each.region.low, each.region.high)
            ]
            buffer.lost = [each for each in before if each not in buffer.writes] if now is not None else []

    def buffer_of(self, region: Region, memory: Memory) -> Buffer:
        """The one buffer that holds all of a region, with nothing stale in it."""
        found = self._overlapping(region.low, region.high)
        for each in found:
            if each.is_of_another_allocation(region.view) and not any(
                write.region.place == region.place for write in each.writes
            ):
                return self._joined([], region, memory)
            self._verify(each, region, memory)
        if len(found) == 1 and found[0].low <= region.low and region.high <= found[0].high:
            return found[0]
        return self._joined([each for each in found if each.writes], region, memory)

    def _joined(self, kept: list[Buffer], region: Region, memory: Memory) -> Buffer:
        low = min([region.low, *(each.low for each in kept)])
        high = max([region.high, *(each.high for each in kept)])
        buffer = self._replace(self._overlapping(low, high), low, high, fingerprint(memory, low, high))
        writes = [write for each in kept for write in each.writes]
        buffer.writes = sorted(writes, key=lambda write: write.time)[-MOST_WRITES:]
        return buffer

    def kept_files(self) -> list[str]:
        """Return the files of the values that it has described, and that may still be in memory."""
        described = (each for buffer in self._buffers.values() for _, each in buffer.descriptions.values())
        return [each.file for each in described if each.file]

    def forget(self, region: Region) -> None:
        for each in self._overlapping(region.low, region.high):
            self._remove(each)

    def wrote(
        self, region: Region, handle: int | None, seq: int | None, is_setup: bool, memory: Memory
    ) -> Buffer:
        low, high, view = region.low, region.high, region.view
        found, contents = self._overlapping(low, high), fingerprint(memory, low, high)
        # Whatever else lay where a whole allocation now lies has been freed.
        is_whole = high - low == view.allocation_size or all(low <= b.low and b.high <= high for b in found)
        if not found or (is_whole and is_solid(view)):
            buffer = self._replace(found, low, high, contents)
        elif len(found) == 1 and found[0].low <= low and high <= found[0].high:
            buffer = found[0]
            is_same_range = (low, high) == (buffer.low, buffer.high)
            buffer.fingerprint = contents if is_same_range else fingerprint(memory, buffer.low, buffer.high)
            buffer.descriptions = {}
        else:
            is_of_it = [
                each for each in found if any(w.region.view.address == view.address for w in each.writes)
            ]
            buffer = self._joined(is_of_it, region, memory)
        self._time += 1
        buffer.writes = [each for each in buffer.writes if each.region.place != region.place]
        buffer.writes.append(Made(region, seq, self._time, is_setup, contents))
        if handle is not None:
            self._remember((region.place, handle), buffer.writes[-1])
        if len(buffer.writes) > MOST_WRITES:
            buffer.known_since = max(buffer.known_since, buffer.writes.pop(0).time)
        buffer.lost = []
        return buffer

    def had(self, region: Region, handle: int | None, writes: list[Made]) -> bool:
        """Return whether this very tensor held what some writes made, and not another that lies there now."""
        made = self._tensors.get((region.place, handle))
        return made is not None and any(each.time <= made.time for each in _showing(region, writes))

    def writes_around(self, region: Region) -> list[Made]:
        """Those to the buffer that holds a region, the oldest first."""
        found = self._overlapping(region.low, region.high)
        return found[0].writes if len(found) == 1 else []

    def wrote_earlier(self, within: Region, writes: list[tuple[Region, int, int]]) -> None:
        """Each with its seq and the fingerprint that it had then, by which it is checked when next read."""
        for buffer in self._overlapping(within.low, within.high):
            places = {region.place for region, _, _ in writes}
            buffer.writes = [each for each in buffer.writes if each.region.place not in places]
            for region, seq, contents in writes:
                self._time += 1
                buffer.writes.append(Made(region, seq, self._time, False, contents))
            buffer.writes, buffer.fingerprint = buffer.writes[-MOST_WRITES:], None

    def aliased(self, region: Region, handle: int | None, seq: int, is_setup: bool, passes_on: bool) -> None:
        """A record holds what the region holds now, although its operator wrote nothing."""
        self._time += 1
        made = Made(
            region, seq, self._time, is_setup, None, passes_on, self._view(region) if passes_on else None
        )
        self._remember((region.place, handle), made)
        self._remember((region.place, None), made)

    def _view(self, region: Region) -> Made | None:
        """Return the latest view of a region that did more than pass it on."""
        made = self._tensors.get((region.place, None))
        return made.view_before if made and made.passes_on else made

    def _remember(self, key: Hashable, made: Made) -> None:
        self._tensors[key] = made
        self._tensors.move_to_end(key)
        if len(self._tensors) > _MOST_TENSORS:
            self._tensors.popitem(last=False)

    def _since(self, made: Made | None, region: Region, buffer: Buffer) -> list[Made]:
        if made is None or made.time < buffer.known_since:
            return []
        return _showing(region, [made, *(each for each in buffer.writes if each.time > made.time)])

    def makers(self, region: Region, handle: int | None, buffer: Buffer) -> list[Made]:
        """What made the values of a region of `buffer`, the latest first."""
        if found := self._since(self._tensors.get((region.place, handle)), region, buffer):
            return found
        found = _showing(region, buffer.writes)
        if (region.place, handle) in self._tensors or any(
            w.region.place == region.place for w in buffer.writes
        ):
            return found
        # Autograd saves a view under a new handle.
        return self._since(self._tensors.get((region.place, None)), region, buffer) or found

    def first_makers(self, region: Region, buffer: Buffer) -> list[Made]:
        """Return `makers` without the records that only passed the values on."""
        return self._since(self._view(region), region, buffer) or _showing(region, buffer.writes)
