"""ThreadState: what can be read of a thread that stands still, whoever has stopped it."""

from __future__ import annotations

from typing import Protocol


class ThreadState(Protocol):
    @property
    def id(self) -> int: ...

    def register(self, name: str) -> int:
        """Return a register of the innermost frame, unsigned."""
