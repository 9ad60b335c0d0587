"""What the user may override."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dbgext.numerics.tolerance import Override
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.dtypes import DType
from dbgext.verdict.pairing.mapping import Rule


def pattern_matches(pattern: str, record: Record) -> bool:
    texts = record.name, record.op, record.op.partition(".")[0]  # "add" also means "add.Tensor"
    return any(text == pattern or fnmatch.fnmatchcase(text, pattern) for text in texts)


class Settled(NamedTuple):
    """What earlier comparisons have shown of the steps before one."""

    until: int
    level: float  # the most error that a pair had which agreed
    narrowest: DType


@dataclass(frozen=True)
class Options:
    override: Override = field(default_factory=Override)
    by_pattern: Mapping[str, Override] = field(default_factory=dict)  # the first that matches wins
    rules: Sequence[Rule] = ()
    noise: Run | None = None  # a healthy run, whose error against the reference is the noise
    is_partial: bool = False  # the actual run may have been given only a part of the reference's input
    accepted: Sequence[str] = ()  # patterns for origins that the user knows of
    is_by_operator: bool = False  # also training runs are compared operator by operator
    measures_all: bool = False  # each pair's metrics are wanted, so no estimate may stand for values
    settled: Settled | None = None
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None

    @property
    def concerns_operators(self) -> bool:
        """Whether the user has asked for something that only a comparison of operators can give."""
        is_tuned = self.override or self.by_pattern or self.rules or self.accepted
        return self.is_by_operator or bool(is_tuned) or self.noise is not None

    def override_for(self, ours: Record, theirs: Record) -> Override:
        for pattern, override in self.by_pattern.items():
            if pattern_matches(pattern, ours) or pattern_matches(pattern, theirs):
                return override
        return self.override
