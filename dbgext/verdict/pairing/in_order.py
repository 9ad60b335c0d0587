"""Pairing two runs of which one has no graph. Order, names and values propose pairs, and the best win."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from dbgext.numerics.causes.layout import axis_orders, squeezed
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.verdict.families import epilogue
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement
from dbgext.verdict.pairing.features import ALIKE, CERTAIN, Features, likenesses, scores
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.mapping import Rule, resolve
from dbgext.verdict.pairing.path import Cell, best_path, links_by_key, reach_of
from dbgext.verdict.pairing.places import by_name_alone
from dbgext.verdict.pairing.probing import RELATED, TWIN, Prober
from dbgext.verdict.pairing.twins import find_twins
from dbgext.verdict.side import Side, size_of
from dbgext.verdict.summaries import described

_CLEARLY = 0.2  # more likeness, which overrules the order or a name
_BLOCK = 64  # rows that are scored at once
_CONVENTION = 0.6  # the share of a rank's tensors that must have another layout


class _Aligner:
    """Pairs rows, which are our tensors, with columns, which are the reference's."""

    def __init__(self, prober: Prober, ours: Features, theirs: Features, forced: Sequence[Cell]) -> None:
        self._prober = prober
        self._ours, self._theirs = sides = ours, theirs
        for number, (row, column) in enumerate(forced, 1):
            ours.pin[row] = theirs.pin[column] = number
        self._namesakes = dict(links_by_key(ours.unique_names(), theirs.unique_names()))
        guides = [
            *forced,
            *links_by_key(*(side.statistics_keys() for side in sides)),
            *links_by_key(*([(each.name, each.shape) for each in side.records] for side in sides)),
        ]
        path = best_path(len(ours.records), len(theirs.records), functools.partial(scores, *sides), guides)
        self._partners = {**dict(path), **dict(forced)}

    def _likeness(self, cells: Sequence[Cell]) -> Array:
        rows, columns = np.array(cells, int).reshape(-1, 2).T
        by_samples, by_statistics = likenesses(self._ours, self._theirs, rows, columns)
        return np.minimum(np.maximum(by_samples, by_statistics), CERTAIN, dtype=float)

    def _is_kin(self, row: int, column: int) -> bool:
        ours, theirs = self._ours, self._theirs
        is_akin = ours.op[row] == theirs.op[column] or ours.family[row] == theirs.family[column]
        return self._namesakes.get(row) == column or bool(is_akin and not ours.is_move[row])

    def _rivals(self) -> Iterator[tuple[float, int, int]]:
        """Yield the merit, row and column of each pair that names or values prefer to the order's."""
        ours, theirs, path = self._ours, self._theirs, list(self._partners.items())
        own, held = np.zeros(len(ours.records)), np.zeros(len(theirs.records))
        movable_by = np.zeros(len(held), int)  # the rows before this one win a tie
        for (row, column), likeness in zip(path, self._likeness(path)):
            own[row] = held[column] = likeness
            # The path likes many pairs, so it may give a fused operator's partner to the copy after it.
            movable_by[column] = 0 if self._is_kin(row, column) else row
        named = list(self._namesakes.items())
        for (row, column), likeness in zip(named, self._likeness(named)):
            if max(own[row], held[column]) < max(ALIKE, likeness):
                yield likeness + _CLEARLY, row, column
        is_open = (theirs.pin == 0) & ~theirs.is_move
        is_open[list(self._namesakes.values())] = False  # or values could undo a swap of two results
        seekers = np.flatnonzero((own < CERTAIN) & (ours.pin == 0) & ~ours.is_move)
        known_rows, known_columns = zip((-1, -1), *sorted(path))
        expected = np.interp(np.arange(len(own)), known_rows, known_columns).astype(int)
        reach = reach_of(len(own), len(held))
        for rows in np.split(seekers, np.flatnonzero(np.diff(seekers // _BLOCK)) + 1):
            start, stop = (expected[rows].min(), expected[rows].max()) if len(rows) else (0, 0)
            columns = np.flatnonzero(is_open[max(start - reach, 0) : stop + reach]) + max(start - reach, 0)
            sampled, summarised = likenesses(ours, theirs, rows[:, None], columns)
            merits = np.where(summarised >= CERTAIN, CERTAIN, np.minimum(sampled, CERTAIN, dtype=float))
            to_beat = held[columns] + _CLEARLY * (rows[:, None] >= movable_by[columns])
            to_beat = np.maximum(np.maximum(to_beat, ALIKE), own[rows, None] + _CLEARLY)
            merits[merits < to_beat] = 0
            for row, row_merits in zip(rows.tolist(), merits):
                if row_merits.any():
                    yield row_merits.max(), row, int(columns[row_merits.argmax()])

    def _resolve(self) -> None:
        """Take the rivals, the best first, and then what they leave of the path."""
        rivals = [(row, column) for _, row, column in sorted(self._rivals(), key=lambda rival: -rival[0])]
        proposals, self._partners, taken = [*rivals, *self._partners.items()], {}, set()
        for row, column in proposals:
            if row not in self._partners and column not in taken:
                self._partners[row] = column
                taken.add(column)

    def _end_of_fusion(self, row: int, column: int, taken: set[int]) -> Cell:
        """Return the pair of a fused operator and the last of those that it replaced, values permitting."""
        ours, theirs = self._ours, self._theirs
        rows = _unpaired_epilogue(ours, row, self._partners.__contains__)
        columns = _unpaired_epilogue(theirs, column, taken.__contains__)
        if bool(rows) == bool(columns) or ours.pin[row]:
            return row, column
        # Where the values tell nothing, the last one wins.
        cells = [(one, other) for one in (row, *rows) for other in (column, *columns)][::-1]
        found = (self._prober.whole(ours.records[one], theirs.records[other]) for one, other in cells)
        return cells[int(np.argmin([min(likeness.distance, RELATED) for likeness in found]))]

    def pairs(self) -> Iterator[tuple[Cell, bool]]:
        """Yield each pair, and whether it is firm."""
        self._resolve()
        taken = set(self._partners.values())
        cells = list(self._partners.items())
        is_one_to_one = len(self._ours.records) == len(cells) == len(self._theirs.records)
        for cell, likeness in zip(cells, self._likeness(cells)):
            is_firm = is_one_to_one or self._is_kin(*cell) or bool(self._ours.pin[cell[0]])
            yield cell if likeness >= CERTAIN else self._end_of_fusion(*cell, taken), is_firm


def _unpaired_epilogue(side: Features, place: int, is_taken: Callable[[int], bool]) -> range:
    free = itertools.takewhile(lambda later: not is_taken(later), range(place + 1, len(side.records)))
    fused = epilogue(side.run, side.records[place], map(side.records.__getitem__, free))
    return range(place + 1, place + 1 + sum(1 for _ in fused))


def _arranged(prober: Prober, links: Sequence[Link]) -> Iterator[Link]:
    """Yield the links arranged. NHWC all through a run is a convention, but from one operator on a fault."""
    differs: dict[int, list[bool]] = collections.defaultdict(list)
    for link in links:
        if link.ours.shape and link.theirs.shape and len(set(squeezed(link.theirs.shape))) > 1:
            differs[len(link.theirs.shape)].append(squeezed(link.ours.shape) != squeezed(link.theirs.shape))
    ranks = {
        rank for rank, flags in differs.items() if flags[0] and sum(flags) >= max(2, _CONVENTION * len(flags))
    }
    for link in links:
        ours, theirs = (squeezed(each.shape or ()) for each in (link.ours, link.theirs))
        is_convention = len(link.theirs.shape or ()) in ranks
        is_free = is_convention or (ours != theirs and (link.is_mapped or link.ours.op != link.theirs.op))
        if not is_free or size_of(link.ours) != size_of(link.theirs):
            is_fit = ours == theirs or None in (link.ours.shape, link.theirs.shape)
            yield link._replace(arrangement=AS_IT_IS if is_fit else None)
        elif link.ours.has_values and link.theirs.has_values and size_of(link.ours):
            shape = link.theirs.shape or ()
            fitting = (axes for axes in axis_orders(shape) if squeezed([shape[n] for n in axes]) == ours)
            options = [Arrangement(shape, axes) for axes in fitting]
            options.insert(0 if ours == theirs else len(options), AS_IT_IS)  # a wrong tensor gets the first
            yield link._replace(arrangement=prober.among(link.ours, link.theirs, tuple(options)).arrangement)
        else:
            yield link._replace(arrangement=prober.whole(link.ours, link.theirs).arrangement)


def _with_twins(
    prober: Prober, sides: tuple[Side, Side], records: Sequence[list[Record]], links: list[Link]
) -> list[Link]:
    """Return the links, mended by the search for twins, which also finds split and interleaved heads."""

    def holds(link: Link) -> bool:
        if link.is_mapped or (link.is_firm and link.ours.op == link.theirs.op):
            return True
        if not (
            link.arrangement and link.ours.has_values and link.theirs.has_values and size_of(link.ours) > 0
        ):
            return link.arrangement is not None
        return prober.among(link.ours, link.theirs, (link.arrangement,)).distance <= TWIN

    held = [link.key for link in links if holds(link)]
    taken = {seq for seq, _ in held}, {seq for _, seq in held}
    free = [
        [each for each in own if each.has_values and each.seq not in seqs and not side.moves(each)]
        for side, own, seqs in zip(sides, records, taken)
    ]
    sizes = set(map(size_of, free[0])) & set(map(size_of, free[1]))
    seekers, offers = (
        [described(side.run, each) for each in own if size_of(each) in sizes]
        for side, own in zip(sides, free)
    )
    # The same shape in another order is a wrong layout, and only later tensors could show otherwise.
    found = [
        Link(sides[0].record(one.seq), sides[1].record(other.seq), order, is_firm=False)
        for one, other, (_, order, *_) in find_twins(prober, seekers, offers, False)
        if order.head or not order.reorders or (one.shape != other.shape and not order.is_sorted)
    ]
    claimed = {link.ours.seq for link in found}, {link.theirs.seq for link in found}
    kept = (link for link in links if link.ours.seq not in claimed[0] and link.theirs.seq not in claimed[1])
    return [*found, *kept]


def pair_in_order(ours: Side, theirs: Side, rules: Sequence[Rule], advance: Callable[[], None]) -> list[Link]:
    """Return the links between two runs, in the actual run's order."""
    mapped, *ignored = resolve(rules, ours.subjects, theirs.subjects)
    kept = [
        np.setdiff1d(np.arange(len(side.subjects)), places) for side, places in zip((ours, theirs), ignored)
    ]
    records = [[side.subjects[place] for place in places] for side, places in zip((ours, theirs), kept)]
    forced = [(int(kept[0].searchsorted(row)), int(kept[1].searchsorted(column))) for row, column in mapped]
    if not all(records):
        return []
    prober = Prober(ours.run, theirs.run)
    if not forced and (cells := by_name_alone(*records)) is not None:
        pairs = [(cell, True) for cell in cells]
    else:
        numbers: dict[Hashable, int] = {}
        features = [Features(side.run, own, numbers, advance) for side, own in zip((ours, theirs), records)]
        pairs = sorted(_Aligner(prober, features[0], features[1], forced).pairs())
    is_mapped = set(forced).__contains__
    links = [
        Link(records[0][row], records[1][column], AS_IT_IS, is_firm, is_mapped((row, column)))
        for (row, column), is_firm in pairs
    ]
    links = _with_twins(prober, (ours, theirs), records, list(_arranged(prober, links)))
    return sorted(links, key=lambda link: link.key)
