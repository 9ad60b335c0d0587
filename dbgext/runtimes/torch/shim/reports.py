"""Report: an event that the shim sends in order, with what it has measured of some tensors."""

from __future__ import annotations

import mmap
from typing import NamedTuple

from dbgext.capture.calls import Operand
from dbgext.capture.sources.shim.measurements import measurement_in
from dbgext.capture.sources.shim.process import ServedMemory
from dbgext.capture.sources.shim.wire import CALL, SITE, TENSOR, Reported, reported_at


class Report(NamedTuple):
    number: int
    node: int
    threw: int
    tensors: list[Reported]
    site: int
    thread: int
    depth: int
    is_replayed: int  # by a CUDA graph
    device: int  # -1 if it has no tensor on a GPU
    architecture: int
    stream: int
    precision: int  # see precision.py
    text: bytes
    key: bytes  # all of it that is the same when a call is repeated


def report_at(queue: mmap.mmap, start: int, end: int) -> Report:
    _, _, number, node, count, threw = CALL.read(queue, start)
    fixed = start + CALL.size + count * TENSOR.size
    tensors = [reported_at(queue, at) for at in range(start + CALL.size, fixed, TENSOR.size)]
    key = queue[fixed:end]
    return Report._make((number, node, threw, tensors, *SITE.read(key), key[SITE.size :], key))


class Shown:
    """Tensors that came with one event, for an operand that another event has found."""

    def __init__(self, report: Report, memory: ServedMemory) -> None:
        self._memory = memory
        self._tensors = {each.handle: each for each in report.tensors}
        self._values = memory.copy_of_sent()

    def lent(self, found: Operand) -> Operand:
        """Make a tensor readable in the present event. One that has not come is read from the program."""
        if (view := found.view) is None:
            return found
        reported, (low, high) = self._tensors.get(found.handle or 0), view.byte_range()
        self._memory.add_storage(view.address, view.allocation_size or 0, reported.epoch if reported else 0)
        if reported is None:
            return found
        if low in self._values:
            self._memory.add_bytes(low, self._values[low])
        measured = measurement_in(reported, view)
        lacks_values = bool(measured) and not self._memory.can_read(low, high)
        return found._replace(measured=measured, lacks_values=lacks_values)
