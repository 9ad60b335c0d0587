"""What is run, and what dbgext has to say about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    """With no `place` the variant is healthy. `place` is a glob."""

    name: str
    about: str
    command: Sequence[str]
    place: str | None = None  # the tensor of the operator that was tampered with
    causes: Sequence[str] = ()  # each answer that is true of it; for a NaN, each origin
    is_nan: bool = False
    line: str | None = None  # text in the user's own line, which the report has to give
    environment: Mapping[str, str] = field(default_factory=dict)
    against: str = "reference"  # or an earlier case


@dataclass(frozen=True)
class Model:
    reference: Sequence[str]
    cases: Sequence[Case]
