"""One benchmark result."""

from __future__ import annotations

from typing import NamedTuple


class Ratio(NamedTuple):
    name: str
    value: float
    target: float | None
    at_most: bool = True
    unit: str = "x"
    detail: str = ""

    @property
    def is_met(self) -> bool:
        return self.target is None or (
            self.value <= self.target if self.at_most else self.value >= self.target
        )

    def __str__(self) -> str:
        target = "" if self.target is None else f"{'<=' if self.at_most else '>='} {self.target:g}"
        verdict = "" if self.is_met else "MISSED"
        return f"{self.name:62} {self.value:8.3g} {self.unit:4} {target:8} {verdict:7} {self.detail}"
