"""Pairing by names alone, and by value for one tensor at a time, as a live program shows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence

from dbgext.numerics.measure import measure
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.tensor.source import Tensor
from dbgext.verdict.pairing.path import Cell, links_by_key

CLOSE = 0.1  # relative L2; values that are further apart say nothing of being the same tensor
MARGIN = 10  # how many times further off the next candidate must be

_IDENTITIES: tuple[Callable[[Record], Hashable], ...] = (
    lambda record: (record.name, record.role),
    lambda record: (record.step, record.name, record.shape),  # a threaded executor numbers its operators
)


def by_name_alone(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Cell] | None:
    """Return the pairs of two runs of the same operators, where values must not unpair a fault; else None."""
    is_threaded = len({record.thread for record in ours}) > 1  # threads interleave differently each time
    for identity in _IDENTITIES:
        our_keys, their_keys = list(map(identity, ours)), list(map(identity, theirs))
        if our_keys == their_keys and not is_threaded:
            return [(place, place) for place in range(len(ours))]
        if len(set(our_keys)) == len(ours) == len(theirs) and set(our_keys) == set(their_keys):
            return sorted(links_by_key(our_keys, their_keys))
    return None


def distance(ours: Tensor, theirs: Tensor) -> float:
    """Return the relative L2 error, which is infinite if the two have no element to compare."""
    if ours.shape != theirs.shape:
        return math.inf
    metrics = measure(ours, theirs)
    return math.inf if metrics.nonfinite_mismatches == ours.size else metrics.relative_l2


def nearest_first(run: Run, ours: Tensor, records: Iterable[Record]) -> list[tuple[float, Record]]:
    """Return the records that have values of a tensor's shape, each with its distance from it."""
    alike = (each for each in records if each.has_values and each.shape in (None, ours.shape))
    return sorted(((distance(ours, run.tensor(each)), each) for each in alike), key=lambda pair: pair[0])


def by_value(run: Run, ours: Tensor, records: Iterable[Record]) -> Record | None:
    """Return the record that is close to a tensor where all that differ from it are far, if there is one."""
    ranked = nearest_first(run, ours, records)
    if not ranked or not ranked[0][0] < CLOSE:
        return None
    least, best = ranked[0]
    rivals = (each for error, each in ranked[1:] if error <= MARGIN * least)
    return best if all(distance(run.tensor(each), run.tensor(best)) == 0 for each in rivals) else None
