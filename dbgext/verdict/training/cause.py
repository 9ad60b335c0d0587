"""Cause: what an inquiry into a wrong update finds."""

from __future__ import annotations

from fractions import Fraction
from typing import NamedTuple

from dbgext.check.training.finding import line_of
from dbgext.runs.record import Record
from dbgext.verdict.result import Pair, Reason
from dbgext.verdict.results.rule import Outcome

_NEAR = 1e-5


class Cause(NamedTuple):
    stage: str
    record: Record  # the actual run's operator to look at
    reason: Reason | None
    rank: int | None = None
    pair: Pair | None = None  # if a comparison of operators found it
    wrong_outputs: tuple[Outcome, ...] = ()  # of a model that was given the same samples


def short_line(record: Record) -> str:
    """Return a text such as "train.py:12"."""
    return (line_of(record) or "an unknown line").rpartition("/")[2]


def number_text(value: float) -> str:
    """Return a text such as "3", "3/4" or "0.001065"."""
    fraction = Fraction(value).limit_denominator(16) if 0 < value < 1 else None
    return (
        str(fraction)
        if fraction and abs(fraction - value) < _NEAR * value
        else f"{value:.{6 if value >= 1e4 or abs(value - 1) < 1e-3 else 4}g}"
    )
