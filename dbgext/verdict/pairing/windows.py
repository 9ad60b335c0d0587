"""The places where a smaller tensor may lie within a larger one: a token, a sample, or a third of QKV."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from dbgext.verdict.pairing.arrangement import Arrangement, Shape

# For an axis whose two lengths are these, the smaller tensor starts here: ((length, whole length), start).
Offsets = tuple[tuple[tuple[int, int], int], ...]

_MOST_STARTS = 512
_MOST_AXES = 5


def _starts(length: int, whole: int, known: Offsets) -> Sequence[int]:
    if fixed := sorted({start for lengths, start in known if lengths == (length, whole)}):
        return fixed
    aligned = range(0, whole, length) if whole % length == 0 and whole // length <= _MOST_STARTS else (0,)
    every = range(whole - length + 1) if whole - length < _MOST_STARTS // 4 and known else ()
    return sorted({*aligned, *every, whole - length})


def _embeddings(small: Shape, large: Shape, keeps_order: bool) -> Iterator[tuple[int, ...]]:
    """For each axis of `small` that is longer than 1, the axis of `large` that holds it."""
    moving = [axis for axis, size in enumerate(small) if size > 1]
    if keeps_order and len(small) == len(large):
        choices: Iterator[tuple[int, ...]] = iter([tuple(moving)])
    else:
        targets = [axis for axis, size in enumerate(large) if size > 1]
        choices = itertools.permutations(targets[-_MOST_AXES:], len(moving))
    return (each for each in choices if all(small[axis] <= large[at] for axis, at in zip(moving, each)))


@functools.lru_cache(maxsize=1024)
def windows(ours: Shape, theirs: Shape, known: Offsets, keeps_order: bool) -> tuple[Arrangement, ...]:
    """Without `known` offsets only one axis is cut, into equal parts or at one of its ends."""
    is_ours_smaller = math.prod(ours) < math.prod(theirs)
    small, large = (ours, theirs) if is_ours_smaller else (theirs, ours)
    lengths = [size for size in small if size > 1]
    found = []
    for targets in _embeddings(small, large, keeps_order):
        extents = [dict(zip(targets, lengths)).get(axis, 1) for axis in range(len(large))]
        if sum(extent < size for extent, size in zip(extents, large)) > (3 if known else 1):
            continue
        ranks = [sorted(targets).index(target) for target in targets]
        if ranks == sorted(ranks):
            moved = Arrangement()
        elif is_ours_smaller:
            moved = Arrangement(tuple(extents[axis] for axis in sorted(targets)), tuple(ranks))
        else:
            moved = Arrangement(tuple(lengths), tuple(ranks.index(rank) for rank in range(len(ranks))))
        corners = itertools.product(*(_starts(extent, size, known) for extent, size in zip(extents, large)))
        for corner in itertools.islice(corners, _MOST_STARTS):
            cut = tuple((start, start + extent) for start, extent in zip(corner, extents))
            found.append(moved._replace(their_cut=cut) if is_ours_smaller else moved._replace(our_cut=cut))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def merged_windows(small: Shape, large: Shape, known: Offsets) -> tuple[Arrangement, ...]:
    """Return the known parts of an axis that was merged with others, as tokens are with the batch."""
    found = []
    for (axis, size), ((length, whole), start) in itertools.product(enumerate(small), known):
        before, after, rest = small[:axis], small[axis + 1 :], size // length
        if size % length == 0 and large == (*before, rest * whole, *after):
            for outer in (each for each in range(2, min(rest, _MOST_STARTS) + 1) if rest % each == 0):
                shape = (*before, outer, whole, rest // outer, *after)
                cut = [(0, each) for each in shape]
                cut[axis + 1] = (start, start + length)
                found.append(Arrangement(their_cut=tuple(cut), unmerged=shape))
    return tuple(found)
