"""Which memory from `empty` nothing has written yet."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from dbgext.capture.calls import Operand
from dbgext.capture.regions import Marks, fingerprint, is_solid
from dbgext.tensor.memory import Memory
from dbgext.tensor.view import TensorView

if TYPE_CHECKING:
    from dbgext.tensor.decode import Array

_MAX_BUFFERS = 4096


@dataclass
class _Buffer:
    whole: TensorView
    fingerprint: int | None
    written: Marks | None = None

    def fits(self, view: TensorView) -> bool:
        (low, high), (start, end) = self.whole.byte_range(), view.byte_range()
        return low <= start and end <= high

    def marks_of(self, view: TensorView) -> Array:
        self.written = (self.written or Marks(*self.whole.byte_range(), self.whole.dtype.size)).finer(view)
        return self.written.of(view)


class Unwritten:
    """Buffers go by their address. One that is filled part by part stays until every part is."""

    def __init__(self, memory: Memory | None = None) -> None:
        """With `memory`, a buffer counts as written once its contents change behind the operators' backs."""
        self._memory = memory
        self._buffers: dict[int, _Buffer] = {}

    def __contains__(self, view: TensorView) -> bool:
        return view.address in self._buffers

    def has_buffer_at(self, address: int) -> bool:
        return address in self._buffers

    def _fingerprint(self, view: TensorView) -> int | None:
        return fingerprint(self._memory, *view.byte_range()) if self._memory else None

    def allocated(self, view: TensorView) -> None:
        self._buffers[view.address] = _Buffer(view, self._fingerprint(view))
        if len(self._buffers) > _MAX_BUFFERS:
            del self._buffers[next(iter(self._buffers))]

    def forget(self, view: TensorView) -> None:
        self._buffers.pop(view.address, None)

    def written(self, view: TensorView, mark: Callable[[Array], None] | None = None) -> None:
        """`mark` sets the elements that were written, in an array of the view's shape, if not all were."""
        buffer = self._buffers.get(view.address)
        if buffer is None:
            return
        is_whole = not mark and view.byte_range() == buffer.whole.byte_range() and is_solid(view)
        if is_whole or not buffer.fits(view):
            self.forget(view)
            return
        marks = buffer.marks_of(view)
        if mark is None or view.is_vast:
            marks[...] = True
        else:
            for part in range(marks.shape[-1]):
                mark(marks[..., part])
        if buffer.marks_of(buffer.whole).all():
            self.forget(view)
        else:
            buffer.fingerprint = self._fingerprint(buffer.whole)

    def marked(self, found: Operand, looks: bool = True) -> Operand:
        """It is uninitialised if any of its elements is. Without `looks`, its contents do not count."""
        view = found.view
        buffer = self._buffers.get(view.address) if view and view.size else None
        if buffer is None or view is None:
            return found
        if not buffer.fits(view) or (looks and buffer.fingerprint != self._fingerprint(buffer.whole)):
            self.forget(view)
            return found
        return found if buffer.written and buffer.marks_of(view).all() else found._replace(uninitialized=True)
