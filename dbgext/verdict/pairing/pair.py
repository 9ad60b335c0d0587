"""Pairing two runs: by value first, and then by graph, names and shapes."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.record import Record
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.along_edges import EdgePairer
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.backwards import links_before
from dbgext.verdict.pairing.by_line import link_as_they_are, links_by_line
from dbgext.verdict.pairing.in_order import pair_in_order
from dbgext.verdict.pairing.links import LEFT_OUT, Link, Pairing, Placement
from dbgext.verdict.pairing.mapping import resolve
from dbgext.verdict.pairing.parts import find_placements, keep_in_step, main_inputs, warm_up_steps
from dbgext.verdict.pairing.places import by_name_alone
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.pairing.shards import are_sharded, partial_results, shard_offsets
from dbgext.verdict.pairing.twins import find_twins
from dbgext.verdict.side import Side, dtype_of, share_a_runtime, size_of, walk

_MOST_AHEAD = 256


def _is_loaded(side: Side, record: Record) -> bool:
    return not (record.scope or side.parents(record) or side.computes(record))


def _is_of_weights(side: Side, record: Record) -> bool:
    """Return whether a layer computes it from weights alone. A variance plus epsilon is not the variance."""
    return bool(record.scope) and side.computes(record) and not side.parents(record)


class _GraphPairing:
    def __init__(self, ours: Side, theirs: Side, advance: Callable[[], None]) -> None:
        self._ours, self._theirs = ours, theirs
        self._advance = advance
        self._prober = Prober(ours.run, theirs.run)
        self.placements = find_placements(self._prober, ours, theirs)

    def mapped(self, ours: Record, theirs: Record) -> Link:
        is_whole = size_of(ours) == size_of(theirs)
        arrangement = self._prober.whole(ours, theirs).arrangement if is_whole else None
        return Link(ours, theirs, arrangement, is_mapped=True)

    def _as_they_stand(self, ours: Sequence[Record], theirs: Sequence[Record]) -> list[Link] | None:
        """Runs of the very same operators are paired by place, since values must not unpair a fault."""
        places = by_name_alone(ours, theirs) if share_a_runtime(self._ours, self._theirs) else None
        if places is None or any(ours[row].op != theirs[column].op for row, column in places):
            return None
        return [link_as_they_are(ours[row], theirs[column]) for row, column in places]

    def _whole(self, ours: Sequence[Record], theirs: Sequence[Record], forced: list[Link]) -> list[Link]:
        is_sharded = are_sharded(self._ours, self._theirs)
        if not (forced or is_sharded) and (links := self._as_they_stand(ours, theirs)) is not None:
            return links
        sides = self._ours, self._theirs
        keeps_steps = keep_in_step(*sides)
        is_lined = keeps_steps and share_a_runtime(*sides) and not is_sharded
        lined = list(links_by_line(self._prober, ours, theirs)) if is_lined else []
        taken = {each.ours.seq for each in lined}, {each.theirs.seq for each in lined}
        one_side, other_side = (
            [each for each in records if side.original(each) is each and each.seq not in seqs]
            for side, records, seqs in zip(sides, (ours, theirs), taken)
        )
        twins = find_twins(self._prober, one_side, other_side, keeps_steps, self._advance)
        links = [
            Link(one, other, likeness.arrangement, likeness.is_mostly_equal and self._are_akin(one, other))
            for one, other, likeness in twins
            if not (_is_loaded(self._theirs, other) and _is_of_weights(self._ours, one))
            and not (_is_loaded(self._ours, one) and _is_of_weights(self._theirs, other))
        ]
        offsets, partial = (shard_offsets(*sides), partial_results(self._ours)) if is_sharded else ((), set())
        ours = [each for each in ours if each.seq not in partial]
        pairer = EdgePairer(self._prober, *sides, forced + lined + links, offsets)
        return pairer.pair(ours, theirs, self._advance)

    def _are_akin(self, ours: Record, theirs: Record) -> bool:
        return self._ours.kind(ours) == self._theirs.kind(theirs)

    def _part(self, placement: Placement, ours: Sequence[Record], theirs: Sequence[Record]) -> list[Link]:
        ours = [each for each in ours if each.step == placement.our_step]
        theirs = [each for each in theirs if each.step == placement.their_step]
        pairer = EdgePairer(self._prober, self._ours, self._theirs, [placement.link], placement.offsets)
        return pairer.pair(ours, theirs, self._advance)

    def links(self, ours: Sequence[Record], theirs: Sequence[Record], forced: list[Link]) -> list[Link]:
        our_steps = {each.our_step for each in self.placements}
        their_steps = {each.their_step for each in self.placements}
        own = [each for each in ours if each.step not in our_steps]
        links = self._whole(own, [each for each in theirs if each.step not in their_steps], forced)
        links += [link for each in self.placements for link in self._part(each, ours, theirs)]
        links = links or list(self._input_links())
        free = {each.seq for each in ours}, {each.seq for each in theirs}
        if len(links) < min(map(len, free)) and not are_sharded(self._ours, self._theirs):
            links += list(links_before(self._prober, self._ours, self._theirs, links, free))
        paired = {each.ours.seq for each in links if not self._ours.moves(each.ours)}
        return [self._with_proven_order(link, paired) for link in links]

    def _input_links(self) -> Iterator[Link]:
        """For runs that share nothing, as when they split a text into different numbers of tokens."""
        inputs = main_inputs(self._ours), main_inputs(self._theirs)
        one, other = (max(each.values(), key=size_of, default=None) for each in inputs)
        if one and other and size_of(one) != size_of(other) and dtype_of(one).kind == dtype_of(other).kind:
            yield Link(one, other, None)

    def _with_proven_order(self, link: Link, paired: set[int]) -> Link:
        """Only later tensors can show that another order is harmless, unless the shapes announce it."""
        order, shapes = link.arrangement, (link.ours.shape or (), link.theirs.shape or ())
        if not (order and order.reorders) or order.is_part:
            return link
        is_announced = squeezed(shapes[0]) != squeezed(shapes[1]) and not order.is_within_an_axis
        readers, _ = walk(link.ours, self._ours.children, lambda each: each.seq in paired, _MOST_AHEAD)
        if is_announced or readers:
            return link
        plain = order._replace(head=0) if order.head else AS_IT_IS
        return link._replace(arrangement=plain if squeezed(shapes[0]) != squeezed(shapes[1]) else AS_IT_IS)


def pair_runs(ours: Side, theirs: Side, options: Options) -> Pairing:
    sides = ours.subjects, theirs.subjects
    count, total = itertools.count(), 2 * len(ours.subjects) + len(theirs.subjects)

    def advance() -> None:
        options.progress("pairing", next(count), total)

    forced, *ignored = resolve(options.rules, *sides)
    our_ignored, their_ignored = (
        {side[at].seq: LEFT_OUT for at in each} for side, each in zip(sides, ignored)
    )
    left_out = our_ignored, their_ignored
    if not (ours.has_graph and theirs.has_graph):
        return Pairing(tuple(pair_in_order(ours, theirs, options.rules, advance)), (), left_out)
    pairing = _GraphPairing(ours, theirs, advance)
    warm_ups = set() if pairing.placements or forced else warm_up_steps(ours, theirs)
    in_the_model = (each for each in ours.subjects if each.scope or each.op == "input")
    our_ignored.update({each.seq: "a warm-up" for each in in_the_model if each.step in warm_ups})
    mapped = [pairing.mapped(sides[0][row], sides[1][column]) for row, column in forced]
    our_rest = {*our_ignored, *(link.ours.seq for link in mapped)}
    their_rest = {*their_ignored, *(link.theirs.seq for link in mapped)}
    own = [each for each in sides[0] if each.seq not in our_rest]
    links = pairing.links(own, [each for each in sides[1] if each.seq not in their_rest], mapped)
    return Pairing(tuple(sorted(links, key=lambda link: link.key)), pairing.placements, left_out)
