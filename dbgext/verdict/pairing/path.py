"""The best order-keeping pairing of two sequences, in time linear in their length."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from dbgext.tensor.decode import Array

Cell = tuple[int, int]  # a place in each sequence

_CELL_BUDGET = 4_000_000  # sequences whose whole table is this small are aligned exactly
_NARROWEST_REACH = 48
_BLOCK_CELLS = 1 << 15


def links_by_key(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> list[Cell]:
    """Return the nth with the nth, for each key that is equally common on both sides."""
    places: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, keys in enumerate((ours, theirs)):
        for place, key in enumerate(keys):
            if key is not None:
                places[key][side].append(place)
    return [
        link for rows, columns in places.values() if len(rows) == len(columns) for link in zip(rows, columns)
    ]


def _longest_chain(links: Iterable[Cell]) -> list[Cell]:
    """Return the most links that do not cross."""
    ordered = sorted(set(links), key=lambda link: (link[0], -link[1]))
    ends: list[int] = []
    last_of_length: list[int] = []
    before: list[int] = []
    for number, (_, column) in enumerate(ordered):
        length = bisect.bisect_left(ends, column)
        ends[length : length + 1], last_of_length[length : length + 1] = [column], [number]
        before.append(last_of_length[length - 1] if length else -1)
    chain, number = [], last_of_length[-1] if ordered else -1
    while number >= 0:
        chain.append(ordered[number])
        number = before[number]
    return chain[::-1]


def reach_of(rows: int, columns: int) -> int:
    """Return how far from its expected column a row may look."""
    is_small = rows * columns <= _CELL_BUDGET
    return max(rows, columns) if is_small else max(_NARROWEST_REACH, _CELL_BUDGET // (2 * (rows + columns)))


def _band(rows: int, columns: int, guides: Iterable[Cell]) -> tuple[list[int], list[int]]:
    """Return for each row the columns worth a look: those near the line through the guides."""
    reach = reach_of(rows, columns)
    known_rows, known_columns = zip((-1, -1), *_longest_chain(guides), (rows, columns))
    every = np.arange(rows)
    low = np.interp(every - reach, known_rows, known_columns) - reach
    high = np.interp(every + reach, known_rows, known_columns) + reach
    return np.maximum(low, 0).astype(int).tolist(), np.minimum(high, columns).astype(int).tolist()


def best_path(
    rows: int, columns: int, score: Callable[[slice, slice], Array], guides: Iterable[Cell]
) -> list[Cell]:
    """Return the links with the greatest total score. Leaving an item out costs nothing."""
    low, high = _band(rows, columns, guides)
    best = np.zeros(columns + 1)  # best[n]: the greatest total that uses only the first n columns
    raised: list[bytes] = []  # for each row, the columns at which linking it beats every alternative
    kept: list[bytes] = []  # and those at which leaving it out does as well as anything
    start = reached = 0
    while start < rows:
        stop = min(rows, start + max(1, min(64, _BLOCK_CELLS // (high[start] - low[start] + 1))))
        block = score(slice(start, stop), slice(low[start], high[stop - 1]))
        for row in range(start, stop):
            left, right = low[row], high[row]
            best[reached + 1 : right + 1], reached = best[reached], right
            above = best[left + 1 : right + 1]
            linked = best[left:right] + block[row - start, left - low[start] : right - low[start]]
            totals = np.maximum(np.maximum.accumulate(linked), above)
            kept.append((totals == above).tobytes())
            wins = linked == totals
            wins[1:] &= totals[1:] > totals[:-1]  # of equal choices, take the earliest
            raised.append(wins.tobytes())
            above[:] = totals
        start = stop
    return _trace_back(low, high, kept, raised)


def _trace_back(low: list[int], high: list[int], kept: list[bytes], raised: list[bytes]) -> list[Cell]:
    links, column = [], high[-1] - 1 if high else -1
    for row in reversed(range(len(low))):
        column = min(column, high[row] - 1)
        if column >= low[row] and not kept[row][column - low[row]]:
            column = low[row] + raised[row].rindex(1, 0, column - low[row] + 1)
            links.append((row, column))
            column -= 1
    return links[::-1]
