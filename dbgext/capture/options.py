"""What the user asks of a recording."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from typing import NamedTuple


class Limits(NamedTuple):
    stats_only: bool = False
    hashes: bool = False
    keep_steps: int | None = None
    budget: float | None = None  # bytes of tensor files; None for the default, and infinite to keep all

    @property
    def is_a_watch(self) -> bool:
        """Whether it only watches a long job, which cannot afford to hash its weights after each update."""
        return self.stats_only and not self.hashes and self.keep_steps is not None


@dataclass(frozen=True)
class RecordOptions:
    folder: str | None = None
    overwrite: bool = False
    inputs: bool = False
    ops: list[str] = field(default_factory=list)
    first_step: int = 0
    end_step: int | None = None  # the first step that is not recorded
    depth: int | None = None
    max_ops: int | None = None
    limits: Limits = field(default_factory=Limits)
    stop_on: tuple[str, ...] = ()
    pass_over: tuple[str, ...] = ()
    replace_from: str | None = None
    at: list[str] = field(default_factory=list)  # the only functions and lines that are traced

    @staticmethod
    def from_flags(flags: argparse.Namespace) -> RecordOptions:
        first_step, end_step = flags.step or (0, None)
        return RecordOptions(
            folder=flags.output,
            overwrite=flags.overwrite,
            inputs=flags.inputs or flags.at is not None,
            ops=[pattern for patterns in flags.op for pattern in patterns.split(",")],
            first_step=first_step,
            end_step=end_step,
            depth=flags.depth,
            max_ops=flags.max_ops,
            limits=Limits(flags.stats_only, flags.hash, flags.keep_last, flags.budget),
            stop_on={None: (), "nonfinite": ("nan", "inf")}.get(flags.stop_on, (flags.stop_on,)),
            pass_over=tuple(flags.pass_over),
            replace_from=flags.replace_from,
            at=[each["location"] for each in flags.at or ()],
        )

    def has_step(self, step: int) -> bool:
        return self.first_step <= step and (self.end_step is None or step < self.end_step)

    def filters(self) -> dict[str, object]:
        """What was left out on request, for run.json."""
        chosen = {name: getattr(self, name) for name in ("ops", "first_step", "end_step", "max_ops", "at")}
        return {name: value for name, value in chosen.items() if value}
