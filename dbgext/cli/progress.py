"""Showing how far a long command has got."""

from __future__ import annotations

import sys
import time
from typing import Any

_QUIET_SECONDS = 1.0


class Progress:
    """A bar on a terminal's standard error, once the job has turned out to be long."""

    def __init__(self, unit: str) -> None:
        self._unit = unit
        self._show_from = time.monotonic() + _QUIET_SECONDS if sys.stderr.isatty() else float("inf")
        self._stage: tuple[str, int] | None = None
        self._bar: Any = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        if time.monotonic() < self._show_from:
            return
        if (stage, total) != self._stage:
            from tqdm import tqdm  # type: ignore[import-untyped]

            self.close()
            self._stage = stage, total
            self._bar = tqdm(desc=stage, total=total, initial=done, unit=f" {self._unit}", leave=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
