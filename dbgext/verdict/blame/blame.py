"""From judged pairs to the answer: each fault once, with its share and its reason."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from dbgext.verdict.blame.budget import ACCEPTED, Budget
from dbgext.verdict.blame.chance import unseeded_weights
from dbgext.verdict.blame.context import add_context
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.operands import values_text
from dbgext.verdict.blame.origins import magnifier, shares
from dbgext.verdict.blame.reasons import find_reason, magnified_rounding
from dbgext.verdict.blame.tokens import first_wrong_token
from dbgext.verdict.families import family_of
from dbgext.verdict.measuring import FAR_MORE, MARGIN
from dbgext.verdict.pairing.shards import are_sharded
from dbgext.verdict.result import HARMLESS, INHERITED, ORIGIN, SAME, Pair, Reason
from dbgext.verdict.side import size_of

_UNPROVEN = "it differs, but the results agree, and no fault in it could be proven"
_ONLY_ACCEPTED = Reason("accepted", "it was accepted, but the results differ, and no other origin shows")
_MOST_EXPLAINED = 6  # faults whose reason and cause are worked out
_MOST_TRIED = 32  # origins, for a proof
_NEGLIGIBLE = 0.01  # of the largest share, and so a tenth of that origin's error
_MINOR = 0.1  # the same, for an origin with no reason beside one that has a reason


def _has_a_size(judged: Judged) -> bool:
    return bool(judged.measured.dtype.eps and judged.measured.metrics)


def _is_proven(judged: Judged, budget: Budget) -> bool:
    """Return whether two tensors that differ are surely one quantity, or a reason for that was tested."""
    link, inquiry = judged.measured.link, Inquiry(judged, budget)
    if link.is_mapped or not _has_a_size(judged):  # a shape or an index counts once it spoils values
        sure = (one for one in budget.judged if one.measured.link.is_firm and not one.measured.link.is_part)
        return link.is_mapped or (link.is_firm and any(_has_a_size(each) and not each.same for each in sure))
    is_alike = inquiry.reads_the_same and inquiry.stretch.is_alike and inquiry.stretch.ours.computed
    if (judged.objection and is_alike) or (inquiry.is_whole and (link.is_firm or is_alike)):
        return True
    reason = find_reason(inquiry).reason
    kind = reason.kind if reason else None
    is_tested = kind == "argument" or bool(kind and inquiry.replay)
    return kind in ("weights", "kernel") or (inquiry.is_whole and is_tested)


def unproven(budget: Budget) -> dict[Judged, str]:
    """Return the wrong pairs that may be mistakes of pairing, which cannot outweigh results that agree."""
    if not all(each.has_graph and not each.is_filtered for each in (budget.ours, budget.theirs)):
        return {}
    origins = [each for each in budget.judged if each.is_origin]
    is_sure = {each: _is_proven(each, budget) for each in origins[:_MOST_TRIED]}
    if any(is_sure.values()) or any(each.measured.link.is_firm for each in origins[_MOST_TRIED:]):
        return {each: _UNPROVEN for each, is_proven in is_sure.items() if not is_proven}
    return {each: _UNPROVEN for each in budget.judged if not each.same}


def _may_only_magnify(pair: Pair) -> bool:
    """Without values no replay can tell an operator's own error from what it makes of its input's."""
    return pair.basis == "sketch" and not pair.reason and pair.error < FAR_MORE * pair.error_before


def _earliest(shares: Mapping[Judged, float]) -> Judged:
    least = _NEGLIGIBLE * max(shares.values())
    return min((each for each, share in shares.items() if share >= least), key=lambda each: each.ours.seq)


def _pair(judged: Judged) -> Pair:
    measured, link = judged.measured, judged.measured.link
    pair = Pair(link.ours, link.theirs, judged.result, measured.open, measured.basis, excuse=judged.excuse)
    pair.allowed, pair.error_before = judged.allowed, judged.allowed.error_before
    pair.arrangement = order = link.arrangement
    if order and (text := order.describe(link.ours.shape or (), link.theirs.shape or ())):
        pair.remarks.append(text)
    return pair


class Blame:
    """`pairs` has each operator's inputs, where they were recorded, and then its output."""

    def __init__(
        self, budget: Budget, wrong_results: Collection[Judged], find_reason: Callable[[Inquiry], Finding]
    ) -> None:
        self._find_reason = find_reason
        self._budget, self._ours, self._theirs = budget, budget.ours, budget.theirs
        self._pairs = {each: self._with_inputs(each) for each in budget.judged}
        for judged, pair in self._pairs.items():
            judged.is_origin |= not pair.same and pair.inputs_agreed
            pair.status = SAME if pair.same else ORIGIN if judged.is_origin else INHERITED
        self._inserted: list[Pair] = []
        self.first = self._of_origins(wrong_results) or self._of_rounding(wrong_results)
        listed = sorted([*self._inserted, *self._pairs.values()], key=lambda each: each.measured_record.seq)
        self.pairs = [each for pair in listed for each in (*pair.inputs, pair)]
        for pair in self.pairs:
            pair.number = self._ours.numbers.get(pair.actual_record.call)

    def _with_inputs(self, judged: Judged) -> Pair:
        pair = _pair(judged)
        ours, theirs = self._ours.inputs_of(judged.ours), self._theirs.inputs_of(judged.theirs)
        if not ours or family_of(pair.op) != family_of(judged.theirs.op) or judged.ours.slot:
            return pair
        # Another operator may take its arguments in another order, or fold something into its weights.
        by_slot = {record.slot: record for record in (theirs if pair.op == judged.theirs.op else theirs[:1])}
        for record in ours:
            other = by_slot.get(record.slot)
            is_fit = other is not None and size_of(record) == size_of(other)
            if other and is_fit and (given := self._budget.retry(record, other, judged)):
                pair.inputs.append(_pair(given))
                pair.inputs[-1].status = SAME if given.same else HARMLESS if pair.same else INHERITED
        pair.has_all_inputs = len(pair.inputs) == len(ours)
        return pair

    def _fault(self, judged: Judged) -> object:
        """Return what the origins of one fault share: the code that runs in each layer and step."""
        ours, theirs = judged.ours, judged.theirs
        if not self._ours.has_graph:
            return ours.name if ours.call is None else ours.call
        stretch = self._budget.stretches.of(judged.measured.link)
        weights = [each.ours.name for each in self._budget.weights.differences(stretch)]
        work = frozenset(map(stretch.ours.function, stretch.ours.computed))
        step = ours.step if are_sharded(self._ours, self._theirs) else None  # it may come from another rank
        code = ours.op if ours.scope and ours.source else re.sub(r"\d+", "", ours.name)
        return code, re.sub(r"\d+", "", theirs.scope or ""), ours.source, theirs.source, work, step, *weights

    def _of_origins(self, wrong_results: Collection[Judged]) -> Pair | None:
        faults: dict[object, dict[Judged, float]] = collections.defaultdict(dict)
        for judged, share in shares(self._budget.judged, wrong_results).items():
            faults[self._fault(judged)][judged] = share
        if not faults:
            return None
        totals = {}
        for members in faults.values():
            leader = _earliest({each: min(each.own_error, 1) for each in members})
            totals[leader] = self._pairs[leader].share = sum(members.values())
            self._pairs[leader].repeats = [self._pairs[each] for each in members if each is not leader]
        first = _earliest(totals)
        others = sorted((each for each in totals if each is not first), key=lambda each: -totals[each])
        explained = [self._explained(each) for each in (first, *others)[:_MOST_EXPLAINED]]
        earliest, largest = explained[0], max(explained, key=lambda each: each.share or 0)
        is_minor = (earliest.share or 0) < _MINOR * (largest.share or 0)
        if not earliest.reason and earliest.error < MARGIN * earliest.error_before:
            # What it got may be a known fault's error, which passed for noise on the way.
            known = (each for each in explained if each.reason)
            earliest = min([earliest, *known], key=lambda each: each.actual_record.seq)
        is_outranked = is_minor and largest.reason and not earliest.reason
        chosen = largest if is_outranked else earliest
        for pair in (each for each in explained if each is not chosen and _may_only_magnify(each)):
            for each in (pair, *pair.repeats):
                each.status, each.share, each.repeats = INHERITED, None, []
        return self._unseeded(first) or chosen

    def _of_rounding(self, wrong_results: Collection[Judged]) -> Pair | None:
        """Return the place to look at when a result is wrong although no operator is."""
        if not wrong_results:
            return None
        accepted = next((each for each in self._pairs if each.excuse == ACCEPTED), None)
        judged = accepted or magnifier(min(wrong_results, key=lambda each: each.ours.seq))
        pair = self._pairs[judged]
        judged.refuse_for("it makes more error than a result may have")
        pair.result, pair.status, pair.excuse, pair.share = judged.result, ORIGIN, None, 1.0
        pair.reason = _ONLY_ACCEPTED if accepted else magnified_rounding(Inquiry(judged, self._budget))
        self._diagnose(pair, judged)
        return pair

    def _explained(self, judged: Judged) -> Pair:
        """Return the pair to blame for an origin, which may be an earlier one or an input."""
        pair, inquiry = self._pairs[judged], Inquiry(judged, self._budget)
        finding = (
            Finding(None) if pair.inputs_agreed and not self._ours.has_graph else self._find_reason(inquiry)
        )
        if finding.shown_by:
            earlier = _pair(finding.shown_by)
            self._pairs = {
                key: each for key, each in self._pairs.items() if key.ours is not finding.shown_by.ours
            }
            self._take_over(earlier, pair)
            pair, judged = earlier, finding.shown_by
            inquiry = Inquiry(judged, self._budget)
            finding = (
                finding if finding.reason else self._find_reason(inquiry)._replace(remarks=finding.remarks)
            )
        pair.reason, pair.edges_agreed = finding.reason, inquiry.inputs_agreed
        pair.remarks += [*finding.remarks, *filter(None, [judged.objection])]
        if finding.culprit and finding.culprit is not judged.ours:
            pair.seen_in, pair.actual_record = judged.ours, finding.culprit
            pair.remarks.append(f"its error shows in '{judged.ours.name}', and was measured there")
        pair.their_culprit = finding.their_culprit
        self._diagnose(pair, judged)
        return self._wrong_input(pair, judged) or pair

    def _take_over(self, earlier: Pair, pair: Pair, is_listed: bool = False) -> None:
        earlier.status, earlier.share, earlier.repeats = ORIGIN, pair.share, pair.repeats
        pair.status, pair.share, pair.repeats = INHERITED, None, []
        self._inserted += [] if is_listed else [earlier]

    def _wrong_input(self, pair: Pair, judged: Judged) -> Pair | None:
        """Return a recorded input that differs and that no compared operator made, such as a weight."""
        made = {each.slot for each in self._ours.given(judged.ours) if self._ours.source_of(each)}
        wrong = (each for each in pair.inputs if not each.same)
        given = next((each for each in wrong if each.actual_record.slot not in made), None)
        found = given and self._budget.retry(given.actual_record, given.reference_record, judged)
        if not (given and found) or any(each.is_tainted for each, _ in judged.sources):
            return None
        self._take_over(given, pair, is_listed=True)
        given.reason = pair.reason or Reason("input", values_text(given.actual, found))
        given.remarks += ["this is an input, and no compared operator made it", *pair.remarks]
        self._diagnose(given, found)
        return given

    def _unseeded(self, first: Judged) -> Pair | None:
        pair, draws = self._pairs.get(first), unseeded_weights(self._ours, self._theirs)
        is_unrelated = pair and pair.cause == "unknown" and pair.error > 1 and pair.op != "input"
        found = self._budget.retry(*draws, first) if draws and is_unrelated else None
        if not (pair and found) or found.same:
            return None
        self._take_over(drawn := _pair(found), pair)
        self._diagnose(drawn, found)
        return drawn

    def _diagnose(self, pair: Pair, judged: Judged) -> None:
        pair.result = replace(pair.result, diagnosis=judged.diagnosis())
        add_context(pair, self._ours, self._theirs)
        pair.token = first_wrong_token(pair, self._ours, self._theirs)
