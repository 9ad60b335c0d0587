"""Which updates of two jobs correspond, and which of their parameters."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.layout import squeezed
from dbgext.tensor.decode import Array
from dbgext.verdict.side import size_of
from dbgext.verdict.sketches import NeedsValues, are_equal
from dbgext.verdict.training.job import Job, Track

_MOST_SAMPLED = 8  # parameters, to line the updates up
_MOST_AXES = 5
_CLEARLY_NEARER = 0.1
_EQUAL = 0.02  # between summaries; the weights may have been rounded to 16 bits


class Layout(NamedTuple):
    """The actual run's tensor gets this shape, and then these axes."""

    shape: tuple[int, ...]
    axes: tuple[int, ...]

    def applied(self, values: Array) -> Array:
        return values.reshape(self.shape).transpose(self.axes)


class Match(NamedTuple):
    ours: Track
    theirs: Track
    layout: Layout | None = None

    def fitted(self, values: Array | None) -> Array | None:
        """Return a tensor of the actual run as the reference lays it out."""
        return self.layout.applied(values) if self.layout and values is not None else values


class Matching(NamedTuple):
    updates: list[tuple[int, int]]  # the actual run's index and the reference's
    matches: list[Match]
    only_ours: list[Track]  # these two have the trained ones that the other run does not know
    only_theirs: list[Track]


class _Summary(NamedTuple):
    """What no order of the elements changes."""

    size: int
    numbers: Array

    def distance(self, other: _Summary) -> float:
        scale = float(np.abs(other.numbers).max()) or 1.0
        found = float(np.abs(self.numbers - other.numbers).max()) / scale
        return found if self.size == other.size and not math.isnan(found) else math.inf


_ABSENT = _Summary(-1, np.zeros(4))


def _summary(track: Track, at: int, which: str) -> _Summary:
    """Return the summary of one of an update's tensors, from its record if that has the figures."""
    if (record := track.whole_record(at, which)) and record.norm is not None and (size := size_of(record)):
        line, mean = track.line(at), record.mean or 0.0
        numbers = np.array([record.min, record.max, mean, record.norm / math.sqrt(size)], float)
        return _Summary(size, numbers / (line.loss_scale if line and which == "gradient" else 1))
    values = track.load(at, which)
    if values is None or not values.size:
        return _ABSENT
    numbers = np.array([values.min(), values.max(), values.mean(), np.sqrt(np.square(values).mean())])
    return _Summary(values.size, numbers)


def sizes_of(match: Match) -> set[int]:
    """Return the numbers of elements of those two that are trained."""
    return {_of_weights(each, 0).size for each in match[:2] if each.trained_at}


def _of_weights(track: Track, at: int) -> _Summary:
    found = track.found_by(at)
    return _summary(track, *found) if found else _ABSENT


def _start_in(whole: Job, resumed: Job) -> int:
    """Return the update of one job that finds the weights with which the other begins."""
    firsts = [_of_weights(each, 0) for each in resumed.tracks if each.trained_at]
    sampled = [each for each in whole.tracks if each.trained_at]
    sampled = sampled[:: -(-len(sampled) // _MOST_SAMPLED) or 1]

    def distance(at: int) -> float:
        summaries = [_of_weights(each, at) for each in sampled]
        nearest = (min((own.distance(each) for own in firsts), default=math.inf) for each in summaries)
        return sum(min(each, 1) for each in nearest)

    distances = [distance(0)]
    while distances[-1] and len(distances) < whole.count:
        distances.append(distance(len(distances)))
    best = min(range(len(distances)), key=distances.__getitem__)
    return best if distances[best] < _CLEARLY_NEARER * distances[0] else 0


def _shared_ending(one: str, other: str) -> int:
    """Return how many parts at the end of two names are equal."""
    parts = zip(reversed(one.split(".")), reversed(other.split(".")))
    return sum(1 for _ in itertools.takewhile(lambda each: each[0] == each[1], parts))


def _layouts(ours: tuple[int, ...], theirs: tuple[int, ...]) -> Iterator[Layout]:
    """Yield each way to reorder a weight's axes. A matrix may have an axis for its heads, as in Flax."""
    if len(theirs) == 2 and len(ours) > 2 and math.prod(ours) == math.prod(theirs):
        yield Layout(theirs[::-1], (1, 0))
    for axes in itertools.permutations(range(len(ours))) if 2 <= len(ours) <= _MOST_AXES else ():
        if tuple(ours[each] for each in axes) == theirs:
            yield Layout(ours, axes)


def _layout(own: Track, other: Track, starts: tuple[int, int]) -> Layout | None:
    """Return the order in which a weight is clearly nearest. Raises NeedsValues if sketches hide that."""
    ends = own.found_by(starts[0]), other.found_by(starts[1])
    first, second = (end and track.whole_record(*end) for track, end in zip((own, other), ends))
    if first and second and first.shape == second.shape and first.checksum and are_equal(first, second):
        return None
    ours, theirs = own.weights(starts[0]), other.weights(starts[1])
    if ours is None or theirs is None:
        return None
    if own.is_sketched and first and second and size_of(first) == size_of(second):
        is_alike = _of_weights(own, starts[0]).distance(_of_weights(other, starts[1])) < _EQUAL**3
        is_apart = np.linalg.norm(ours - theirs) > np.linalg.norm(theirs) / 2
        if squeezed(first.shape or ()) != squeezed(second.shape or ()) or (is_alike and is_apart):
            raise NeedsValues(f"{own.name} is laid out otherwise than in the reference")
    errors = {each: np.abs(each.applied(ours) - theirs).sum() for each in _layouts(ours.shape, theirs.shape)}
    best = min(errors, key=errors.__getitem__, default=None)
    if best is None or (ours.ndim == theirs.ndim and ours.shape != theirs.shape):
        return best
    return best if errors[best] < np.abs(ours.reshape(theirs.shape) - theirs).sum() / 2 else None


def _match_tracks(ours: Job, theirs: Job, our_start: int, their_start: int) -> list[Match]:
    """Equal values go before equal names, since a program may call its parts by any name."""
    starts = {**dict.fromkeys(ours.tracks, our_start), **dict.fromkeys(theirs.tracks, their_start)}
    weights = functools.cache(lambda track: _of_weights(track, starts[track]))
    gradients = functools.cache(lambda track: _summary(track, starts[track], "gradient"))
    by_size, by_last_part = collections.defaultdict(list), collections.defaultdict(list)
    for track in theirs.tracks:
        by_size[weights(track).size].append(track)
        by_last_part[track.name.rpartition(".")[2]].append(track)
    offers = []
    for own in ours.tracks:
        like = by_size[weights(own).size] if own.trained_at else []
        for other in dict.fromkeys([*like, *by_last_part[own.name.rpartition(".")[2]]]):
            shared = _shared_ending(own.name, other.name)
            is_named = shared == min(own.name.count("."), other.name.count(".")) + 1
            is_equal = bool(own.trained_at) and weights(own).distance(weights(other)) < _EQUAL
            is_exact = is_equal and weights(own).distance(weights(other)) < _EQUAL**4
            if is_equal or is_named:
                gap = gradients(own).distance(gradients(other)) if not is_named else 0
                keys = (
                    is_equal and is_named,
                    is_exact,
                    is_named,
                    own.name == other.name,
                    shared,
                    own.rank == other.rank,
                )
                offers.append(((*keys, -gap), own, other))
    found: dict[Track, Track] = {}
    taken = set()  # the ranks' copies of a parameter may share a counterpart
    for _, own, other in sorted(offers, key=lambda each: each[0], reverse=True):
        if own not in found and (other, own.rank) not in taken:
            found[own] = other
            taken.add((other, own.rank))
    pairs = [(own, found[own]) for own in ours.tracks if own in found]
    for own, other in pairs:
        other.is_sketched = other.is_sketched or not (own.has_values() and other.has_values())
    for own, other in pairs:
        own.is_sketched = other.is_sketched
    return [Match(own, other, _layout(own, other, (our_start, their_start))) for own, other in pairs]


def match_jobs(ours: Job, theirs: Job) -> Matching:
    lead = ours.number(0) - theirs.number(0)  # --keep-last has dropped updates, but has counted them
    if -ours.count < lead < theirs.count and (ours.number(0) or theirs.number(0)):
        our_start, their_start = max(-lead, 0), max(lead, 0)
    else:
        their_start = _start_in(theirs, ours)
        our_start = 0 if their_start else _start_in(ours, theirs)
    updates = list(zip(range(our_start, ours.count), range(their_start, theirs.count)))
    matches = _match_tracks(ours, theirs, our_start, their_start)
    known = {each.ours for each in matches}, {each.theirs.name for each in matches}
    only_ours = [each for each in ours.tracks if each.trained_at and each not in known[0]]
    only_theirs = [each for each in theirs.tracks if each.trained_at and each.name not in known[1]]
    return Matching(updates, matches, only_ours, only_theirs)
