"""Plan: what a `break-seq` command asks for."""

from __future__ import annotations

from typing import NamedTuple


class Step(NamedTuple):
    target: str
    repeats: str  # an expression
    condition: str | None
    text: str

    @property
    def needs_runtime(self) -> bool:
        return self.target == "executor" or self.target.startswith("op:")

    @property
    def has_breakpoint(self) -> bool:
        return not self.needs_runtime and self.target != "return"


class Plan(NamedTuple):
    steps: list[Step]
    any_thread: bool
    repeats: bool
    times: str | None  # an expression for the number of stops, if it repeats and has an end
    commands: list[str]
    goes_on: bool  # after the commands

    def commands_at(self, stop: int) -> list[str]:
        return [command.replace("{n}", str(stop)) for command in self.commands]
