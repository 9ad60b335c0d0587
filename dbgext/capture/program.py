"""Program: what a recording needs from the process that it records."""

from __future__ import annotations

from typing import Protocol

from dbgext.tensor.memory import Memory


class Program(Protocol):
    @property
    def memory(self) -> Memory: ...

    def write(self, address: int, data: bytes) -> None: ...
