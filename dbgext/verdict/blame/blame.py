"""Separating the operators that made an error from those that inherited it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from dbgext.verdict.blame.along_edges import Inquiry
from dbgext.verdict.blame.chance import unseeded_weights
from dbgext.verdict.blame.context import add_context
from dbgext.verdict.blame.suspects import Retry, Suspect
from dbgext.verdict.blame.tokens import first_wrong_token
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.families import family_of
from dbgext.verdict.graphless.between import look_between_pairs
from dbgext.verdict.graphless.origins import label_origins
from dbgext.verdict.result import HARMLESS, INHERITED, ORIGIN, SAME, Comparison, Pair
from dbgext.verdict.side import Side, size_of

_MOST_EXPLAINED = 6  # origins whose cause is worked out
_MOST_INQUIRIES = 200
_UNRELATED = 0.2  # a cosine


@dataclass(frozen=True)
class Blame:
    pairs: tuple[Pair, ...]  # each operator's inputs, where they were recorded, and then its output
    first: Pair | None


class _Blaming:
    def __init__(self, judged: Sequence[Judged], ours: Side, theirs: Side, retry: Retry) -> None:
        self._ours, self._theirs = ours, theirs
        self._retry = retry
        self._inquiry = Inquiry(ours, theirs, judged, retry) if ours.has_graph and theirs.has_graph else None
        self._judged = (
            [self._inquiry.reasons.under_the_noise(each) for each in judged]
            if self._inquiry
            else list(judged)
        )
        self._of_pair: dict[Pair, Judged] = {}

    def _pair(self, judged: Judged) -> Pair:
        measured, link = judged.measured, judged.measured.link
        pair = Pair(
            link.ours, link.theirs, judged.result, measured.open, measured.basis, excuse=judged.excuse
        )
        pair.status, pair.allowed, pair.arrangement = (
            SAME if judged.same else ORIGIN,
            judged.allowed,
            link.arrangement,
        )
        if link.arrangement and (
            text := link.arrangement.describe(link.ours.shape or (), link.theirs.shape or ())
        ):
            pair.remarks.append(text)
        if not judged.same:
            pair.remarks += filter(None, [judged.objection])
            self._of_pair[pair] = judged
        return pair

    def _with_inputs(self, judged: Judged) -> Pair:
        pair = self._pair(judged)
        ours, theirs = self._ours.inputs_of(judged.ours), self._theirs.inputs_of(judged.theirs)
        if not ours or family_of(pair.op) != family_of(judged.theirs.op) or judged.ours.slot:
            return pair
        # Another operator may take its arguments in another order, or fold something into its weights.
        by_slot = {record.slot: record for record in (theirs if pair.op == judged.theirs.op else theirs[:1])}
        for record in ours:
            other = by_slot.get(record.slot)
            if other and size_of(record) == size_of(other) and (given := self._retry(record, other, judged)):
                pair.inputs.append(self._pair(given))
                if not given.same:
                    pair.inputs[-1].status = HARMLESS if pair.same else INHERITED
        pair.has_all_inputs = len(pair.inputs) == len(ours)
        return pair

    def _lay(self, pairs: list[Pair], pair: Pair, suspect: Suspect) -> None:
        """Lay a pair's error to its suspect, which may be an earlier operator."""
        blamed = pair
        if suspect.judged is not self._of_pair[pair]:
            blamed, pair.status = self._pair(suspect.judged), INHERITED
            pairs[:] = [each for each in pairs if each.actual_record.seq != blamed.actual_record.seq]
            pairs.insert(
                next(n for n, each in enumerate(pairs) if each.actual_record.seq > blamed.actual_record.seq),
                blamed,
            )
        if suspect.culprit:
            blamed.seen_in, blamed.actual_record = blamed.actual_record, suspect.culprit
            blamed.remarks.append(f"its error shows in '{blamed.seen_in.name}', and was measured there")
        blamed.remarks += suspect.remarks
        blamed.reason, blamed.edges_agreed = suspect.reason, suspect.inputs_agreed

    def _label(self, pairs: list[Pair]) -> None:
        label_origins(pairs)
        for pair, judged in zip(pairs, self._judged):
            if judged.is_new is not None or judged.objection:
                pair.status = INHERITED if judged.is_new is False else ORIGIN
                pair.error_before = judged.allowed.error_before

    def _unseeded(self, wrong: Pair) -> Pair | None:
        judged, draws = self._of_pair[wrong], unseeded_weights(self._ours, self._theirs)
        is_unrelated = judged.metrics and abs(judged.metrics.cosine) < _UNRELATED and wrong.op != "input"
        if draws and is_unrelated and judged.diagnosis().cause == "unknown":
            drawn = self._retry(*draws, judged)
            return self._pair(drawn) if drawn and not drawn.same else None
        return None

    def _wrong_input(self, first: Pair) -> Pair | None:
        """An input that no compared operator made, such as a weight."""
        made = {each.slot for each in self._ours.given(first.actual_record) if self._ours.source_of(each)}
        return next(
            (each for each in first.inputs if not (each.same or each.actual_record.slot in made)), None
        )

    def blame(self) -> Blame:
        pairs = [self._with_inputs(each) for each in self._judged]
        self._label(pairs)
        wrong = [pair for pair in pairs if not pair.same]
        if wrong:
            wrong[0].status = ORIGIN
        if self._inquiry:
            for pair in [each for each in wrong if each.status == ORIGIN][:_MOST_INQUIRIES]:
                if pair in pairs:
                    self._lay(pairs, pair, self._inquiry.suspect(self._of_pair[pair]))
        elif wrong and not wrong[0].inputs_agreed:
            place = pairs.index(wrong[0])
            self._lay(
                pairs,
                wrong[0],
                look_between_pairs(self._judged, place, self._ours, self._theirs, self._retry),
            )
        first = next((pair for pair in pairs if not pair.same), None)
        if first and (drawn := self._unseeded(first)):
            first.status, first = INHERITED, drawn
            pairs.insert(0, drawn)
        elif first and (given := self._wrong_input(first)):
            given.status, first.status, given.reason = ORIGIN, INHERITED, first.reason
            given.remarks += ["this is an input, and no compared operator made it", *first.remarks]
            first = given
        blame = Blame(tuple(each for pair in pairs for each in (*pair.inputs, pair)), first)
        self._diagnose(Comparison("", "", list(blame.pairs), first=first))
        for pair in blame.pairs:
            pair.number = self._ours.numbers.get(pair.actual_record.call)
        return blame

    def _diagnose(self, result: Comparison) -> None:
        chosen = {
            *result.origins[:_MOST_EXPLAINED],
            *result.distinct_origins[:_MOST_EXPLAINED],
            result.largest_jump,
        }
        for pair in filter(None, chosen):
            pair.result = replace(pair.result, diagnosis=self._of_pair[pair].diagnosis())
            add_context(pair, self._ours, self._theirs)
            pair.token = first_wrong_token(pair, self._ours, self._theirs)


def find_blame(judged: Sequence[Judged], ours: Side, theirs: Side, retry: Retry) -> Blame:
    return _Blaming(judged, ours, theirs, retry).blame()
