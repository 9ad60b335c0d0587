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


def advice_on_chance(ours: Side, record: Record, other: Record) -> str | None:
    """Return what to do about an operator that draws random numbers. `other` is the reference's."""
    operator = ours.operator(record)
    drops = "dropout" in record.op.lower() or bool(operator and operator.arguments.get("dropout_p"))
    if not (drops or is_random(record)):
        return None
    devices = [(each.device or "cpu").partition(":")[0] for each in (record, other)]
    fact = "dropout is random in training" if drops else "this operator draws random numbers"
    if devices[0] != devices[1]:
        remedy = "turn it off" if drops else "draw them on the CPU"
        return f"{fact}, and no seed gives {devices[0]} the numbers of {devices[1]}; {remedy}"
    return f"{fact}; give both runs the same seed{', or turn it off' * drops}"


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
