"""Where an engine's fault lies: in a traced call, or between two of them."""

from __future__ import annotations

import collections
import math
import os
from collections.abc import Collection, Mapping, Sequence

from dbgext.runs.graph import WRITE
from dbgext.runs.record import Record
from dbgext.support.wording import first_few
from dbgext.verdict.blame.budget import Budget
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.origins import ANOTHER_WAY
from dbgext.verdict.engines.finals import reached_from
from dbgext.verdict.engines.parts import Span
from dbgext.verdict.pairing.probing import TWIN
from dbgext.verdict.result import Reason
from dbgext.verdict.side import size_of


def _agrees(judged: Judged) -> bool:
    """Values that agree only in an unknown order may be in the wrong one."""
    order, metrics = judged.measured.link.arrangement, judged.measured.metrics
    is_varied = metrics is not None and (metrics.lowest < metrics.highest or metrics.size == 1)
    is_near = judged.is_close or (judged.same and bool(judged.measured.override or judged.excuse))
    return is_near and is_varied and not (order and order.is_sorted)


def _bar_for(wrong: Judged) -> float:
    """Return the error below which a later pair shows that a difference is gone, and not just diluted."""
    error = wrong.measured.error
    is_slight = wrong.measured.link.is_firm and 0 < error < TWIN
    return 10.0 ** (math.floor(math.log10(error)) - 1) if is_slight else math.inf


def _line(source: str | None) -> str:
    return os.path.basename(source or "") or "a line that is unknown"


class Placing:
    """`spans` has the tokens of each pair, by the engine's seq."""

    def __init__(self, spans: Mapping[int, Span]) -> None:
        self._spans = spans

    def _tokens(self, pairs: Sequence[Judged]) -> dict[int, int]:
        """Return the tokens that some pairs have of each of the reference's tensors."""
        found: dict[int, int] = collections.defaultdict(int)
        for each in pairs:
            found[each.theirs.seq] |= self._spans[each.ours.seq].tokens
        return found

    def _leading_to(
        self, budget: Budget, pairs: Sequence[Judged], stops: Mapping[int, int]
    ) -> dict[int, int]:
        """Return the tokens of each tensor from which some pairs are computed, by no way through `stops`."""
        theirs, ends = budget.theirs, self._tokens(pairs)
        found: dict[int, int] = collections.defaultdict(int)
        for record in reversed(theirs.subjects):
            tokens = ends[record.seq] | found[record.seq] & ~stops.get(record.seq, 0)
            for parent in (each for each in theirs.parents(record) if each.step == record.step):
                found[parent.seq] |= tokens
        return found

    def set_aside(self, budget: Budget, results: Collection[Judged]) -> dict[Judged, str]:
        """Return the wrong pairs after which the runs agree again. They are not one quantity, or unused."""
        wrong = [each for each in budget.judged if not each.same]
        agreeing = list(filter(_agrees, budget.judged)) if wrong else []
        mended = self._leading_to(budget, agreeing, {}) if wrong else {}

        def is_in(tokens: Mapping[int, int], judged: Judged) -> bool:
            return bool(tokens[judged.theirs.seq] & self._spans[judged.ours.seq].tokens)

        links = {each: each.measured.link for each in wrong}
        lasting = {
            each
            for each, link in links.items()
            if each in results or link.is_mapped or (link.is_firm and not is_in(mended, each))
        }
        bars = {each: _bar_for(each) for each in wrong if each not in lasting}
        last = [each for each in agreeing if each in results or not is_in(mended, each)]
        found = {}
        for bar in set(bars.values()):
            stops = [each for each in agreeing if each.measured.error < bar]
            ends = [*lasting, *(each for each in last if each.measured.error >= bar)]
            felt = self._leading_to(budget, ends, self._tokens(stops))
            found.update({one: ANOTHER_WAY for one in bars if bars[one] == bar and not is_in(felt, one)})
        return found

    @staticmethod
    def keep_one_origin(budget: Budget) -> None:
        """Untraced code may carry the first error to any later tensor, so no other can be told from it."""
        wrong = [each for each in budget.judged if not each.same]
        for judged in wrong[1:]:
            judged.is_origin, judged.sources = False, [(wrong[0], judged.measured.error)]
        for judged in wrong[:1]:
            judged.is_origin = judged.is_tainted = True

    def _last_right(self, inquiry: Inquiry) -> tuple[Record | None, list[Record]]:
        """Return the call up to which all is right, and the calls after it that could not be checked."""
        judged, budget, span = inquiry.judged, inquiry.budget, self._spans[inquiry.judged.ours.seq]
        earlier = (each for each in budget.judged if each.ours.seq < judged.ours.seq and _agrees(each))
        right = [each for each in earlier if self._spans[each.ours.seq].overlaps(span)]
        mended, felt = (self._leading_to(budget, each, self._tokens(right)) for each in (right, [judged]))
        known, later = (
            self._tokens(right),
            reached_from([each.theirs for each in right], inquiry.theirs.children),
        )
        suspects = (seq for seq in later if felt[seq] & ~mended[seq] & ~known[seq])
        computed = (seq for seq in suspects if inquiry.theirs.computes(inquiry.theirs.record(seq)))
        start = min(computed, default=judged.theirs.seq + 1)
        calls = [each for each in right if each.ours.call != judged.ours.call]
        made = [
            each for each in inquiry.ours.subjects if each.role == "output" and each.seq <= judged.ours.seq
        ]
        settled = max((each.ours.seq for each in calls if each.theirs.seq < start), default=None)
        if settled is None:  # the engine began this token when it last ran its first line
            begun = calls[0].ours.seq if calls else judged.ours.seq
            firsts = (each.seq for each in made if each.source == made[0].source and each.seq <= begun)
            settled = max(firsts, default=0) - 1
        checked = {each.ours.call for each in calls if each.ours.role == "output"} | {judged.ours.call}
        lone = [each for each in made if each.seq > settled and each.call not in checked]
        before = [each.ours for each in calls if not lone or each.ours.seq < lone[0].seq]
        return (before[-1] if before else None), lone

    def _in_the_call(self, inquiry: Inquiry) -> Finding:
        """All that the call should read is right."""
        ours, theirs, _ = inquiry.stretch
        hashes = {each.hash for _, each in ours.weights}
        wanted = [each for _, each in theirs.weights if size_of(each) > 1]
        unseen = [each.name or "a weight" for each in wanted if each.hash not in hashes]
        for each in inquiry.budget.weights.differences(inquiry.stretch):
            instead = f"; the reference reads {unseen[0]} here" if len(unseen) == 1 else ""
            return Finding(Reason("weights", each.text + instead, each.ours.name))
        if len(theirs.computed) == 1 and hashes == {each.hash for each in wanted}:
            given = "inputs and weights" if wanted else "inputs"
            text = f"its {given} are the reference's, so its code differs or it was given other numbers"
            return Finding(Reason("kernel", text))
        ops = first_few(list(dict.fromkeys(each.op for each in theirs.computed)))
        remarks = [f"what it read was right, and from that the reference computes it with {ops}"]
        remarks += [f"no traced input is the reference's {first_few(unseen)}"] * bool(unseen)
        return Finding(None, remarks=tuple(remarks))

    def find_reason(self, inquiry: Inquiry) -> Finding:
        ours, theirs = inquiry.judged.ours, inquiry.stretch.theirs
        is_a_call = ours.role == "output" and ours.op != WRITE
        read = {inquiry.theirs.original(each.theirs).seq for each in inquiry.anchors if _agrees(each)}
        is_direct = is_a_call and read and len(inquiry.stretch.ours.records) == 1
        if is_direct and read >= {inquiry.theirs.original(each).seq for each in theirs.anchors}:
            return self._in_the_call(inquiry)
        made = {each.theirs.seq for each in inquiry.budget.judged if each.ours.role == "output"}
        start, lone = self._last_right(inquiry)
        where = f"between {_line(start.source)} and" if start else "before"
        places = [
            "code that was not traced",
            *dict.fromkeys(each.op for each in lone),
            *["this call"] * is_a_call,
        ]
        text = f"the fault lies {where} {_line(ours.source)}, in {' or in '.join(places)}"
        if start and sum(each.seq in made for each in theirs.anchors) > 1:
            text += ", unless an earlier result was put in the wrong place"
        if not start:
            text += "; another input or token would also do this"
        operator = next((each for each in inquiry.ours.run.graph if each.call == ours.call), None)
        if ours.role == "input" and operator:
            text = f"its input {operator.inputs[ours.slot].parameter or ours.slot} is already wrong: {text}"
        return Finding(Reason("untraced", text, between=(start.source if start else None, ours.source)))
