"""Pairing a model's inputs and outputs by their role, where values and edges found nothing."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from dbgext.runs.record import Record
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.parts import main_inputs
from dbgext.verdict.pairing.probing import Prober
from dbgext.verdict.side import Side, dtype_of, size_of


def _unpaired_outputs(side: Side, paired: Collection[Record], free: Collection[int]) -> list[Record]:
    done = {side.original(each).seq for each in paired}
    found = {side.original(each).seq: each for each in side.outputs if each.seq in free}
    return [each for seq, each in found.items() if seq not in done and dtype_of(each).eps]


def output_links(
    prober: Prober, ours: Side, theirs: Side, links: Sequence[Link], free: tuple[set[int], set[int]]
) -> Iterator[Link]:
    """Outputs of one size, in steps that correspond. `free` has the seqs that each side may pair."""
    steps = {(each.ours.step, each.theirs.step) for each in links}
    offers = _unpaired_outputs(theirs, [each.theirs for each in links], free[1])
    for record in _unpaired_outputs(ours, [each.ours for each in links], free[0]):
        options = [
            (prober.whole(record, each), each)
            for each in offers
            if size_of(each) == size_of(record) and (record.step, each.step) in steps
        ]
        if options:
            likeness, partner = min(options, key=lambda each: each[0].distance)
            offers.remove(partner)
            yield Link(record, partner, likeness.arrangement)


def input_links(ours: Side, theirs: Side) -> Iterator[Link]:
    """For runs that share nothing, as when they split a text into different numbers of tokens."""
    one, other = (max(main_inputs(side).values(), key=size_of, default=None) for side in (ours, theirs))
    if one and other and size_of(one) != size_of(other) and dtype_of(one).kind == dtype_of(other).kind:
        yield Link(one, other, None)
