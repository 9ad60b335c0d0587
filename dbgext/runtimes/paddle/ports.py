"""What each of Paddle's three ways to run an operator tells of it."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from dbgext.capture.calls import Label


class Role(enum.Enum):
    UNKNOWN = enum.auto()
    COMPUTED = enum.auto()
    WEIGHT = enum.auto()
    FED = enum.auto()
    FETCHED = enum.auto()


class Port(NamedTuple):
    """One tensor that an operator reads or writes."""

    address: int  # 0 for one that is absent
    parameter: str | None = None
    role: Role = Role.UNKNOWN
    variable: str | None = None  # the program's name for it
    is_unwritten: bool = False
    labels: tuple[Label, ...] = ()  # one for each time that the program fetches it


class Operator(NamedTuple):
    name: str
    inputs: list[Port]
    outputs: Callable[[], list[Port]]  # works on return
    arguments: dict[str, Any]
