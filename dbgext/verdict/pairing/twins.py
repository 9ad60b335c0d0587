"""Finding each tensor's twin by value alone, wherever it lies in the other run and in whichever layout."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.runs.record import Record
from dbgext.verdict.pairing.probing import TWIN, Likeness, Prober, statistics_gap
from dbgext.verdict.side import size_of

_REACH = 512  # tensors of one size, on each side of where the twin is expected
_MOST_PROBED = 6
_LARGEST_GAP = 0.25  # between statistics; one outlier's rounding moves min or max more than the rest
_LUCK = 1.5  # between the distances of two tensors that hold the same values
_FURTHER = 4  # times the gap of a twin that has been found; beyond that none is better
_EXACT = 1e-5  # below this, distances are rounding, and say nothing about which candidate is better


class Twin(NamedTuple):
    ours: Record
    theirs: Record
    likeness: Likeness


def _key(record: Record) -> str:
    return f"{record.min:.4g} {record.max:.4g}"


class _Shelf:
    """The reference's tensors of one size."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records
        self._seqs = [record.seq for record in records]
        self._statistics = np.array([(each.min, each.max, 4 * (each.mean or 0)) for each in records], float)
        self._extents = self._statistics[:, 1] - self._statistics[:, 0]
        self._by_key = collections.defaultdict(list)
        for place, record in enumerate(records):
            self._by_key[_key(record)].append(place)

    def nearest(self, record: Record, after: int, is_allowed: Callable[[Record], bool]) -> Iterator[Record]:
        """By statistics, and among equals the first from the seq `after` on."""
        middle = bisect.bisect(self._seqs, after)
        places = np.arange(max(middle - _REACH, 0), min(middle + _REACH, len(self._records)))
        if len(places) < len(self._records) and (far := self._by_key.get(_key(record))):
            at = bisect.bisect(far, middle)
            places = np.union1d(places, far[max(at - _MOST_PROBED, 0) : at + _MOST_PROBED])
        with np.errstate(all="ignore"):
            own = record.min, record.max, 4 * (record.mean or 0)
            gaps = np.abs(self._statistics[places] - own).sum(axis=1) / self._extents[places]
        places, gaps = places[gaps < _LARGEST_GAP], gaps[gaps < _LARGEST_GAP]
        away = np.abs(places - middle) + _REACH * (places < middle)
        for place in places[np.lexsort((away, np.maximum(gaps, _EXACT)))].tolist():
            if is_allowed(self._records[place]):
                yield self._records[place]


def _can_tell(record: Record) -> bool:
    return record.min is not None and record.max is not None and record.min < record.max


def _kinship(ours: Record, theirs: Record) -> int:
    return (ours.op == theirs.op) + (ours.name == theirs.name) + (ours.shape == theirs.shape)


def _beats(one: Twin, other: Twin) -> bool:
    first, second = (max(each.likeness.distance, _EXACT) for each in (one, other))
    # A later copy of a tensor, such as its place in a cache, is as near to the twin but for luck.
    if max(first, second) > (1.1 if one.ours is other.ours else _LUCK) * min(first, second):
        return first < second
    return _kinship(one.ours, one.theirs) > _kinship(other.ours, other.theirs)


def find_twins(
    prober: Prober,
    ours: Sequence[Record],
    theirs: Sequence[Record],
    keeps_steps: bool,
    advance: Callable[[], None] = lambda: None,
) -> list[Twin]:
    """One to one. With `keeps_steps`, a twin must lie in the same step."""
    by_size = collections.defaultdict(list)
    for record in filter(_can_tell, theirs):
        by_size[size_of(record), record.step if keeps_steps else 0].append(record)
    shelves = {key: _Shelf(records) for key, records in by_size.items()}
    owners: dict[int, Twin] = {}
    after = -1

    def is_open(other: Record) -> bool:
        owner = owners.get(other.seq)
        return not owner or owner.likeness.distance > _EXACT or owner.ours.name != other.name

    for record in filter(_can_tell, ours):
        advance()
        shelf = shelves.get((size_of(record), record.step if keeps_steps else 0))
        best: Twin | None = None
        for _, other in zip(range(_MOST_PROBED), shelf.nearest(record, after, is_open) if shelf else ()):
            gap = max(statistics_gap(record, best.theirs), best.likeness.distance / 4) if best else np.inf
            if statistics_gap(record, other) > _FURTHER * gap:
                break
            twin = Twin(record, other, prober.whole(record, other))
            if twin.likeness.is_telling and twin.likeness.distance <= TWIN:
                rivals = filter(None, (best, owners.get(other.seq)))
                best = twin if all(_beats(twin, rival) for rival in rivals) else best
            if best and best.likeness.distance <= _EXACT and best.theirs.op == record.op:
                break
        if best:
            owners[best.theirs.seq], after = best, best.theirs.seq
    return sorted(owners.values(), key=lambda twin: twin.ours.seq)
