"""Which memory from `empty` no operator has written yet."""

from __future__ import annotations

from dataclasses import dataclass, field

from dbgext.record.calls import Operand
from dbgext.tensor.view import TensorView

_MAX_BUFFERS = 4096


def _key(view: TensorView) -> tuple[object, ...]:
    return view.offset, view.shape, view.strides


@dataclass
class _Buffer:
    elements: int
    views: set[tuple[object, ...]] = field(default_factory=set)
    ranges: list[tuple[int, int]] = field(default_factory=list)  # dense parts, merged
    written: int = 0

    def holds(self, view: TensorView) -> bool:
        low, high = view.byte_range()
        return _key(view) in self.views or any(start <= low and high <= end for start, end in self.ranges)

    def write(self, view: TensorView) -> None:
        self.written += 0 if self.holds(view) else view.size
        low, high = view.byte_range()
        if high - low > view.size * view.dtype.size:
            self.views.add(_key(view))
            return
        touching = [(start, end) for start, end in self.ranges if start <= high and low <= end]
        merged = min([low, *(start for start, _ in touching)]), max([high, *(end for _, end in touching)])
        self.ranges = [*(each for each in self.ranges if each not in touching), merged]


class Unwritten:
    """Buffers go by their address. One that is filled part by part stays until every part is."""

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}

    def __contains__(self, view: TensorView) -> bool:
        return view.address in self._buffers

    def allocated(self, view: TensorView) -> None:
        self._buffers[view.address] = _Buffer(view.size)
        if len(self._buffers) > _MAX_BUFFERS:
            del self._buffers[next(iter(self._buffers))]

    def forget(self, view: TensorView) -> None:
        self._buffers.pop(view.address, None)

    def written(self, view: TensorView) -> None:
        if buffer := self._buffers.get(view.address):
            buffer.write(view)
            if buffer.written >= buffer.elements:
                self.forget(view)

    def marked(self, found: Operand) -> Operand:
        buffer = self._buffers.get(found.view.address) if found.view and found.view.size else None
        return (
            found._replace(uninitialized=True)
            if buffer and found.view and not buffer.holds(found.view)
            else found
        )
