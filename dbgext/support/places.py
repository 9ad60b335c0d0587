"""Places in a program's code."""

from __future__ import annotations

from typing import NamedTuple


class Place(NamedTuple):
    function: str | None
    source: str | None  # file:line


class Instruction(NamedTuple):
    text: str  # in AT&T syntax on x86, unless another was asked for
    length: int
