"""Backlog: keeps a run's lines in order while some wait for measurements, as those from a device will."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dbgext.tensor.measurement import Measurement


class LateMeasurement:
    """A source sets its `value` when that has come, and then calls the recorder's `measured`."""

    value: Measurement | None = None


class Backlog:
    def __init__(self) -> None:
        self._waiting: collections.deque[tuple[Callable[[], object], Sequence[LateMeasurement]]] = (
            collections.deque()
        )
        self.has_lost_some = False  # an action has had to run without a measurement

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, action: Callable[[], object], awaited: Sequence[LateMeasurement] = ()) -> None:
        """Run an action after all earlier ones, and once it has its measurements. That is usually at once."""
        if self._waiting or awaited:
            self._waiting.append((action, awaited))
        else:
            action()

    def release(self, is_final: bool = False) -> None:
        """Run the actions that can now run, or all if no more measurements will come."""
        while self._waiting:
            action, awaited = self._waiting[0]
            if not all(each.value for each in awaited):
                if not is_final:
                    return
                self.has_lost_some = True
            try:
                action()
            except BaseException:
                self._waiting.clear()  # later lines would name records that the run lacks
                raise
            self._waiting.popleft()
