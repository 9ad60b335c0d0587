"""Which of an engine's tensors are its results, and which results it was not seen to make."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterator, Sequence

from dbgext.runs.graph import GRADIENT, Result
from dbgext.runs.record import Record
from dbgext.verdict.engines.pairing import Lineup
from dbgext.verdict.engines.units import first_in_its_order
from dbgext.verdict.outcomes import name_of
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.results.counterparts import Match
from dbgext.verdict.results.rule import label_of
from dbgext.verdict.side import Side, size_of


def _count(tokens: int) -> int:
    return bin(tokens).count("1")


class EngineCounterparts:
    """`matches` has them all, `doubts` why they are too few, and `remarks` what was left out with reason."""

    def __init__(self, theirs: Side, lineup: Lineup, is_partial: bool) -> None:
        self._theirs, self._lineup, self._is_partial = theirs, lineup, is_partial
        links: dict[int, list[Link]] = collections.defaultdict(list)
        for link in lineup.links:
            links[first_in_its_order(theirs, link.theirs).seq].append(link)
        finals = {seq: each for seq, each in lineup.finals.items() if seq not in lineup.left_out[1]}
        self.matches = [Match(each, link) for seq, each in finals.items() for link in links[seq]]
        unseen = (one for seq, each in finals.items() for one in self._unseen(each, seq, links[seq]))
        self.doubts = [*unseen, *["none of the reference's results was compared"] * (not self.matches)][:1]
        self.doubts += [
            f"what {last.op} made at {last.source} is the reference's result, but code that was not traced "
            "then changed it; if that is meant, trace that code too"
            for last in lineup.overwritten[:1]
        ]
        has_gradients = any(each.kind == GRADIENT for each in theirs.results)
        self.remarks = ["the reference's gradients are no results of an engine"] * has_gradients

    def _is_reached(self, record: Record, tokens: int) -> bool:
        return any(each.step == record.step and each.tokens & tokens for each in self._lineup.spans.values())

    def _unseen(self, result: Result, seq: int, links: Sequence[Link]) -> Iterator[str]:
        record, parts = self._theirs.record(seq), self._lineup.parts
        label = label_of(result.kind, name_of(result, self._theirs))
        label = f"the reference's {label}" + (f" in step {record.step}" if record.step else "")
        held = parts.tokens_in(record).tokens
        wanted = held & parts.new_tokens(record.step).tokens
        seen = functools.reduce(operator.or_, (self._lineup.spans[each.ours.seq].tokens for each in links), 0)
        sizes = {each.arrangement: size_of(each.ours) for each in links}
        if not seen and self._is_reached(record, wanted):
            made = f"'{record.name}'" + (f" at {record.source}" if record.source else "")
            yield f"nothing that was traced is {label}, {made}; trace the code that makes it"
        elif self._is_partial:
            return
        elif lacking := wanted & ~seen:
            token = f" for token {(lacking & -lacking).bit_length() - 1}" if wanted > 1 else ""
            yield f"the engine was not seen to compute {label}{token}; if that is meant, add --partial"
        elif None not in sizes and sum(sizes.values()) * _count(held) < size_of(record) * _count(wanted):
            yield f"the engine was seen to compute only a part of {label}; if that is meant, add --partial"
