"""What the recorder and the floating-point traps tell each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dbgext.capture.calls import Call, Operand
from dbgext.capture.traps import Trap, TrapCount


@dataclass
class Running:
    call: Call
    inputs: list[Operand]
    traps: list[TrapCount] = field(default_factory=list)


class Activity:
    def __init__(self) -> None:
        self.is_traced = False
        self.is_trapping = False
        self.loading = 0
        self.running: list[Running] = []
        self.counts: dict[tuple[int, str], TrapCount] = {}
        # These two take the debugger's thread first.
        self.on_entry: Callable[[Any], None] = lambda thread: None
        self.on_exit: Callable[[Any, Running], None] = lambda thread, running: None
        self.on_stray_trap: Callable[[TrapCount], None] = lambda count: None
        self.traps_are_findings: Callable[[Trap], bool] = lambda trap: False  # even outside an operator

    def running_call(self, call: Call) -> Running | None:
        return next((each for each in self.running if each.call is call), None)

    def operator_of(self, thread_id: int) -> Running | None:
        """A worker thread runs part of whichever operator began last."""
        own = (each for each in reversed(self.running) if each.call.thread == thread_id)
        return next(own, self.running[-1] if self.running else None)

    def file(self, tally: TrapCount) -> TrapCount:
        """Add to the table by site."""
        total = self.counts.setdefault((tally.first.pc, tally.verdict), TrapCount(tally.first, tally.verdict))
        total.count += tally.count
        total.was_muted |= tally.was_muted
        return total
