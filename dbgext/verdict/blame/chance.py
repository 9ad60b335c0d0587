"""Differences that come from random numbers."""

from __future__ import annotations

import collections
import re

from dbgext.runs.record import Record
from dbgext.verdict.side import Side

_RANDOM_OPERATOR = re.compile(
    r"(^|[._])(rand(n|int|perm)?|random|normal|gaussian|uniform|bernoulli|multinomial|poisson|exponential"
    r"|dropout\d?d?|rrelu)($|[._#])"
)


def is_random(record: Record) -> bool:
    return bool(_RANDOM_OPERATOR.search(record.op.lower()))


def _kept_draws(side: Side) -> list[Record]:
    """The random weights that no checkpoint was copied over."""
    copies = collections.Counter(record.shape for record in side.setup if record.op == "copy_")
    return [record for record in side.setup if is_random(record) and not copies[record.shape]]


def unseeded_weights(ours: Side, theirs: Side) -> tuple[Record, Record] | None:
    """The first weights that the two runs drew differently."""
    for one, other in zip(_kept_draws(ours), _kept_draws(theirs)):
        if (one.op, one.shape) == (other.op, other.shape) and (one.min, one.max) != (other.min, other.max):
            return one, other
    return None
