"""Which of an engine's tensors are its results, and which results it was not seen to make."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable

from dbgext.runs.graph import GRADIENT, Result
from dbgext.runs.record import Record
from dbgext.verdict.engines.pairing import Lineup, results_by_seq
from dbgext.verdict.engines.units import first_in_its_order
from dbgext.verdict.outcomes import name_of
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.results.counterparts import Match
from dbgext.verdict.results.rule import label_of
from dbgext.verdict.side import Side, size_of, walk

_MOST_OPERATORS = 64


def _before(side: Side, ends: Iterable[Record]) -> set[int]:
    """Return the seq of all that some tensors are computed from within their steps."""
    pending, found = list(ends), set()
    for record in pending:
        new = [each for each in side.parents(record) if each.seq not in found and each.step == record.step]
        found.update(each.seq for each in new)
        pending += new
    return found


def _sums_up(side: Side, seq: int, results: Collection[int]) -> bool:
    """Return whether a result is one number that is computed from others with no weight, as a loss is."""
    ends, between = walk(side.record(seq), side.parents, lambda each: each.seq in results, _MOST_OPERATORS)
    given = (one for each in (side.record(seq), *between) for one in side.given(each))
    return size_of(side.record(seq)) == 1 and bool(ends) and not any(each.is_weight for each in given)


class EngineCounterparts:
    """As `Counterparts`. The results that count are the last: those from which no other is computed."""

    def __init__(self, ours: Side, theirs: Side, lineup: Lineup, is_partial: bool) -> None:
        self._theirs, self._lineup = theirs, lineup
        self.doubts: list[str] = []
        self.remarks: list[str] = []
        links: dict[int, list[Link]] = collections.defaultdict(list)
        for link in lineup.links:
            links[first_in_its_order(theirs, link.theirs).seq].append(link)
        results = results_by_seq(theirs)
        self.matches = [Match(each, link) for seq, each in results.items() for link in links[seq]]
        compared = {seq for seq in results if links[seq]}
        sums = {seq for seq in results if seq not in compared and _sums_up(theirs, seq, results)}
        self.remarks += [f"only the reference goes on to its {self._label(results[seq])}" for seq in sums][:1]
        results = {seq: each for seq, each in results.items() if seq not in sums}
        earlier = _before(theirs, map(theirs.record, results))
        is_partial |= ours.is_cut_short
        finals = {seq: each for seq, each in results.items() if seq not in earlier}
        reached = {each.step for each in lineup.spans.values()}
        for seq, result in finals.items():
            if not is_partial or (result.step in reached and not links[seq] and not compared):
                self.doubts += self._unseen(result, theirs.record(seq), links[seq])
        self.doubts = self.doubts[:1] or ["none of the reference's results was compared"] * (not compared)
        self.doubts += [
            f"what {last.op} made at {last.source} is the reference's result, but code that was not traced "
            "then changed it; if that is meant, trace that code too"
            for last in lineup.overwritten[:1]
        ]
        if any(each.kind == GRADIENT for each in theirs.results):
            self.remarks.append("the reference's gradients are no part of the verdict on an engine")

    def _label(self, result: Result) -> str:
        return label_of(result.kind, name_of(result, self._theirs))

    def _unseen(self, result: Result, record: Record, links: Iterable[Link]) -> list[str]:
        spans, parts = self._lineup.spans, self._lineup.parts
        wanted = parts.tokens_in(record).tokens & parts.new_tokens(record.step).tokens
        seen = 0
        for link in links:
            seen |= spans[link.ours.seq].tokens
        if not (lacking := wanted & ~seen):
            return []
        label = self._label(result) + (f" in step {record.step}" if record.step else "")
        if any(each.step == record.step and each.tokens & lacking for each in spans.values()) and not seen:
            made = f"'{record.name}'" + (f" at {record.source}" if record.source else "")
            return [
                f"nothing that was traced is the reference's {label}, {made}; trace the code that makes it"
            ]
        token = f" for token {(lacking & -lacking).bit_length() - 1}" if wanted > 1 else ""
        return [f"the engine did not compute the reference's {label}{token}; if that is meant, add --partial"]
