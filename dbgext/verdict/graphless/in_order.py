"""Pairing two runs of which one has no graph: in order, and then by value for what that leaves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.verdict.graphless.alignment import align
from dbgext.verdict.graphless.conventions import Conventions
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.mapping import Rule
from dbgext.verdict.pairing.probing import TWIN, Prober
from dbgext.verdict.pairing.twins import find_twins
from dbgext.verdict.side import Side, size_of
from dbgext.verdict.summaries import with_statistics


def _arrangement(sides: tuple[Side, Side], link: Link, conventions: Conventions) -> Arrangement | None:
    ours, theirs = link.ours, link.theirs
    is_free = link.is_mapped or ours.op != theirs.op  # to differ in layout
    if ours.shape is None or theirs.shape is None:
        return AS_IT_IS
    is_aligned, is_covered = squeezed(ours.shape) == squeezed(theirs.shape), conventions.covers(theirs.shape)
    if is_aligned and not conventions.is_in_use(theirs.shape):
        return AS_IT_IS
    if ours.file and theirs.file:
        with contextlib.suppress(DbgextError):  # it is reported when the pair is measured
            actual, reference = sides[0].run.tensor(ours), sides[1].run.tensor(theirs)
            arranged, axes = conventions.arranged(actual, reference, not is_free)
            return (
                Arrangement(reference.shape if axes else (), axes) if arranged.shape == actual.shape else None
            )
    return AS_IT_IS if is_aligned or ((is_free or is_covered) and size_of(ours) == size_of(theirs)) else None


def _measured(side: Side, records: Sequence[Record], sizes: set[int]) -> list[Record]:
    """Those of some sizes, with the statistics that a plain file lacks."""
    found = []
    for record in (each for each in records if size_of(each) in sizes):
        with contextlib.suppress(DbgextError):  # it is reported when the pair is measured
            found.append(with_statistics(record, side.run.tensor(record)))
    return found


def _with_twins(
    ours: Side, theirs: Side, links: list[Link], ignored: tuple[set[int], set[int]]
) -> list[Link]:
    """Order cannot find a tensor whose heads are split or interleaved, or that ran far from its place."""
    prober = Prober(ours.run, theirs.run)

    def holds(link: Link) -> bool:
        if link.is_mapped or (link.is_firm and link.ours.op == link.theirs.op):
            return True
        is_probed = link.arrangement and link.ours.file and link.theirs.file and size_of(link.ours) > 0
        if not (link.arrangement and is_probed):
            return link.arrangement is not None
        return prober.among(link.ours, link.theirs, (link.arrangement,)).distance <= TWIN

    held = list(filter(holds, links))
    taken = {link.ours.seq for link in held}, {link.theirs.seq for link in held}

    def free(side: Side, seqs: set[int], places: set[int]) -> list[Record]:
        rest = (
            each for place, each in enumerate(side.subjects) if place not in places and each.seq not in seqs
        )
        return [each for each in rest if each.file and not side.moves(each)]

    seekers, offers = free(ours, taken[0], ignored[0]), free(theirs, taken[1], ignored[1])
    sizes = set(map(size_of, seekers)) & set(map(size_of, offers))
    own = {each.seq: each for each in seekers}, {each.seq: each for each in offers}
    twins = find_twins(prober, _measured(ours, seekers, sizes), _measured(theirs, offers, sizes), False)
    # The same shape in another order is a wrong layout, and only later tensors could show otherwise.
    found = [
        Link(own[0][one.seq], own[1][other.seq], likeness.arrangement, is_firm=False)
        for one, other, likeness in twins
        if likeness.arrangement.head
        or not likeness.arrangement.reorders
        or (one.shape != other.shape and not likeness.arrangement.is_sorted)
    ]
    claimed = {link.ours.seq for link in found}, {link.theirs.seq for link in found}
    kept = [link for link in links if link.ours.seq not in claimed[0] and link.theirs.seq not in claimed[1]]
    return sorted(kept + found, key=lambda link: link.key)


def pair_in_order(ours: Side, theirs: Side, rules: Sequence[Rule], advance: Callable[[], None]) -> list[Link]:
    alignment = align((ours.run, theirs.run), ours.subjects, theirs.subjects, rules, advance)
    links = [
        Link(ours.subjects[match.ours], theirs.subjects[match.theirs], None, match.is_firm, match.is_mapped)
        for match in alignment.matches
    ]
    conventions = Conventions([(link.ours, link.theirs) for link in links])
    links = [link._replace(arrangement=_arrangement((ours, theirs), link, conventions)) for link in links]
    return _with_twins(ours, theirs, links, alignment.ignored)
