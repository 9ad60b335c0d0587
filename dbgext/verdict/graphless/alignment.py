"""Pairing two runs' tensors by name, operator, shape and value."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.families import ACTIVATIONS, EPILOGUES, says_fused
from dbgext.verdict.graphless.features import ALIKE, Features, likeness, scores
from dbgext.verdict.graphless.path import Link, best_path, links_by_key
from dbgext.verdict.pairing.mapping import Rule, resolve

_REORDER_REACH = 64  # how far independent branches may have moved against each other
_CERTAIN = 0.9  # a likeness that chance does not give


class Match(NamedTuple):
    ours: int
    theirs: int
    is_firm: bool = True  # names or structure say that these are one quantity, whatever their values
    is_mapped: bool = False


@dataclass
class Alignment:
    matches: list[Match]  # in the actual run's order
    ignored: tuple[set[int], set[int]] = field(default_factory=lambda: (set(), set()))


def by_name_alone(ours: Sequence[Record], theirs: Sequence[Record]) -> list[Link] | None:
    """Two runs of the same operators need no values to pair them, and values must not unpair a fault."""
    our_keys, their_keys = ([(record.name, record.role) for record in side] for side in (ours, theirs))
    is_threaded = len({record.thread for record in ours}) > 1  # threads interleave differently each time
    if our_keys == their_keys and not is_threaded:
        return [(place, place) for place in range(len(ours))]
    if len(set(our_keys)) == len(ours) == len(theirs) and set(our_keys) == set(their_keys):
        return sorted(links_by_key(our_keys, their_keys))
    # A threaded executor numbers its operators, so names repeat only from step to step.
    our_places, their_places = (
        [(each.step, each.name, each.shape) for each in side] for side in (ours, theirs)
    )
    if len(set(our_places)) == len(ours) == len(theirs) and set(our_places) == set(their_places):
        return sorted(links_by_key(our_places, their_places))
    return None


class _Aligner:
    def __init__(self, ours: Features, theirs: Features) -> None:
        self.ours, self.theirs = ours, theirs
        self.partner: dict[int, int] = {}

    def _guides(self, forced: Sequence[Link]) -> Iterator[Link]:
        """Likely pairs, which show the path roughly where to go."""
        sides = (self.ours, self.theirs)
        yield from forced
        yield from links_by_key(*(side.sample_keys() for side in sides))
        yield from links_by_key(*(side.statistics_keys() for side in sides))
        yield from links_by_key(*([(record.name, record.shape) for record in side.records] for side in sides))
        yield from links_by_key(*(_step_starts(side.records) for side in sides))

    def find_path(self, forced: Sequence[Link]) -> None:
        ours, theirs = self.ours, self.theirs
        score = functools.partial(scores, ours, theirs)
        self.partner = dict(best_path(len(ours.records), len(theirs.records), score, self._guides(forced)))
        self.partner.update(forced)

    def _likenesses(self) -> dict[int, float]:
        rows = list(self.partner)
        return dict(zip(rows, likeness(self.ours, self.theirs, rows, list(self.partner.values())).tolist()))

    def prefer_later_equals(self) -> None:
        """The path likes many pairs, so it may give a fused operator's partner to the reorder after it."""
        alike = self._likenesses()
        ours, theirs = self.ours, self.theirs
        owner = {column: row for row, column in self.partner.items()}
        for row, column in list(self.partner.items()):
            if alike[row] >= _CERTAIN or self.partner.get(row) != column or ours.pin[row]:
                continue
            options = [(row, later) for later in _spare_after(theirs, column, owner, ours)]
            options += [(later, column) for later in _spare_after(ours, row, self.partner, theirs)]
            likenesses = likeness(ours, theirs, *zip(*options)) if options else np.zeros(1)
            if likenesses.max() >= max(_CERTAIN, alike[row] + 0.2):
                new_row, new_column = options[int(likenesses.argmax())]
                for old_row in {row, new_row, owner.get(new_column, row)}:
                    owner.pop(self.partner.pop(old_row, -1), None)
                self.partner[new_row], owner[new_column] = new_column, new_row

    def pair_out_of_order(self) -> None:
        """Independent branches may run in another order, which the path cannot express."""
        alike = self._likenesses()
        ours, theirs = self.ours, self.theirs
        owner = {column: row for row, column in self.partner.items()}
        is_open = theirs.pin == 0
        for row, column in self.partner.items():
            is_open[column] &= alike[row] < _CERTAIN and not _same_unique_name(ours, theirs, row, column)
        near = 0
        for row in range(len(ours.records)):
            near = self.partner.get(row, near)
            if ours.pin[row] or not ours.is_varied[row] or alike.get(row, 0) >= ALIKE:
                continue
            if row in self.partner and _same_unique_name(ours, theirs, row, near):
                continue
            window = slice(max(near - _REORDER_REACH, 0), near + _REORDER_REACH)
            columns = np.flatnonzero(is_open[window] & (theirs.size[window] == ours.size[row])) + window.start
            cosines = theirs.direction[columns] @ ours.direction[row]
            if len(columns) and cosines.max() > 0.999:
                column = int(columns[cosines.argmax()])
                if likeness(ours, theirs, [row], [column])[0] >= _CERTAIN:
                    self.partner.pop(owner.get(column, -1), None)
                    owner.pop(self.partner.get(row, -1), None)
                    self.partner[row], owner[column], is_open[column] = column, row, False

    def pair_leftover_names(self) -> None:
        """Files with no order of their own, or a wrong tensor in a branch that moved."""
        taken = set(self.partner.values())
        keys = [
            [None if place in used or side.pin[place] else name for place, name in enumerate(side.names)]
            for side, used in ((self.ours, self.partner), (self.theirs, taken))
        ]
        counts = [collections.Counter(side.names) for side in (self.ours, self.theirs)]
        for row, column in links_by_key(*keys):
            if counts[0][self.ours.names[row]] == counts[1][self.ours.names[row]]:
                self.partner[row] = column

    def extend_over_epilogues(self) -> None:
        """With no likeness to go by, a fused operator belongs with the last of those that it replaced."""
        alike = self._likenesses()
        taken = set(self.partner.values())
        for row, column in list(self.partner.items()):
            if alike[row] < ALIKE / 2 and not self.ours.pin[row]:
                last_row = _end_of_epilogue(self.ours, row, self.partner.__contains__)
                last_column = _end_of_epilogue(self.theirs, column, taken.__contains__)
                if (last_row == row) != (last_column == column):
                    del self.partner[row]
                    self.partner[last_row] = last_column
                    taken.add(last_column)

    def matches(self) -> list[Match]:
        ours, theirs = self.ours, self.theirs
        taken = set(self.partner.values())
        is_one_to_one = len(ours.records) == len(self.partner) == len(theirs.records)

        def is_firm(row: int, column: int) -> bool:
            if _same_unique_name(ours, theirs, row, column):
                return True
            family, other = ours.families[row], theirs.families[column]
            if ours.is_move[row] or theirs.is_move[column]:
                return is_one_to_one and family == other
            if family == other and (family or ours.op[row] == theirs.op[column]):
                our_next, their_next = _next_computed(ours, row), _next_computed(theirs, column)
                return self.partner.get(our_next, len(theirs.records)) == their_next or is_one_to_one
            if not (family and other):
                return (
                    is_one_to_one or says_fused(ours.records[row].op) or says_fused(theirs.records[column].op)
                )
            return _absorbs(family, theirs, column, taken.__contains__) or _absorbs(
                other, ours, row, self.partner.__contains__
            )

        return [
            Match(row, column, bool(ours.pin[row]) or is_firm(row, column), bool(ours.pin[row]))
            for row, column in sorted(self.partner.items())
        ]


def _same_unique_name(ours: Features, theirs: Features, row: int, column: int) -> bool:
    is_unique = ours.is_unique[row] and theirs.is_unique[column]
    return is_unique and ours.names[row] is not None and ours.names[row] == theirs.names[column]


def _spare_after(side: Features, place: int, partner: dict[int, int], other: Features) -> list[int]:
    """The next few tensors, up to the first that is paired with a computed one."""
    spare = []
    for later in range(place + 1, min(place + 8, len(side.records))):
        if side.pin[later] or (
            later in partner and not (other.is_move[partner[later]] or side.is_move[later])
        ):
            break
        spare.append(later)
    return spare


def _step_starts(records: Sequence[Record]) -> list[Hashable]:
    return [
        True if place and record.step != records[place - 1].step else None
        for place, record in enumerate(records)
    ]


def _next_computed(side: Features, place: int) -> int:
    return next((n for n in range(place + 1, len(side.records)) if not side.is_move[n]), len(side.records))


def _end_of_epilogue(side: Features, place: int, is_taken: Callable[[int], bool]) -> int:
    while (
        (after := place + 1) < len(side.records)
        and not (is_taken(after) or side.pin[after])
        and side.families[after] in EPILOGUES
        and side.size[after] == side.size[place]
    ):
        place = after
    return place


def _absorbs(family: str, side: Features, place: int, is_taken: Callable[[int], bool]) -> bool:
    """Whether `place` ends an unpaired chain that begins with an operator of the family."""
    if family in EPILOGUES and side.families[place] not in ACTIVATIONS:
        return False
    for before in range(place - 1, max(place - 12, -1), -1):
        if is_taken(before) and not side.is_move[before]:
            break
        if side.families[before] == family:
            return True
    return False


def align(
    runs: tuple[Run, Run],
    ours: Sequence[Record],
    theirs: Sequence[Record],
    rules: Sequence[Rule] = (),
    advance: Callable[[], None] = lambda: None,
) -> Alignment:
    forced, our_ignored, their_ignored = resolve(rules, ours, theirs)
    ignored = set(our_ignored), set(their_ignored)
    if not forced and (links := by_name_alone(ours, theirs)) is not None:
        kept = (link for link in links if link[0] not in ignored[0] and link[1] not in ignored[1])
        return Alignment([Match(*link) for link in kept], ignored)
    numbers: dict[Hashable, int] = {}
    aligner = _Aligner(Features(runs[0], ours, numbers, advance), Features(runs[1], theirs, numbers, advance))
    aligner.ours.pin[our_ignored] = aligner.theirs.pin[their_ignored] = -1
    for number, (row, column) in enumerate(forced, 1):
        aligner.ours.pin[row] = aligner.theirs.pin[column] = number
    aligner.find_path(forced)
    aligner.prefer_later_equals()
    aligner.pair_out_of_order()
    aligner.pair_leftover_names()
    aligner.extend_over_epilogues()
    return Alignment(aligner.matches(), ignored)
