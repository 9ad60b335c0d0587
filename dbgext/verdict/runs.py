"""Comparing two runs: pair, measure, judge, and find the first operator that is wrong."""

from __future__ import annotations

import itertools

from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.support.wording import counted
from dbgext.verdict.align.arrangement import Conventions
from dbgext.verdict.align.features import size_of
from dbgext.verdict.align.pairing import align
from dbgext.verdict.between import look_between_pairs
from dbgext.verdict.blame import add_context, label_origins
from dbgext.verdict.chance import unseeded_weights
from dbgext.verdict.coverage import caveats, coverage
from dbgext.verdict.drift import Drift
from dbgext.verdict.environment import environment_differences, implementation_differences
from dbgext.verdict.false_pairs import OTHER_VIEW, false_pairs
from dbgext.verdict.operators import family_of
from dbgext.verdict.options import Options
from dbgext.verdict.precision import settle_precision
from dbgext.verdict.result import HARMLESS, INHERITED, ORIGIN, Comparison, Pair, Unmatched
from dbgext.verdict.side import Side, is_comparable
from dbgext.verdict.trial import Trial, measure_pair

LEFT_OUT = "left out by the mapping"
_MOST_DIAGNOSED = 6


class RunComparer:
    def __init__(self, actual: Run, reference: Run, options: Options) -> None:
        self._runs = actual, reference
        self._ours, self._theirs = Side(actual), Side(reference)
        self._options = options
        self._conventions = Conventions([])
        self._trials: list[Trial] = []
        self._trial_of: dict[Pair, Trial] = {}
        self._reasons: tuple[dict[int, str], dict[int, str]] = {}, {}  # by seq, for what was left unpaired
        self._result = Comparison(str(actual.path), str(reference.path), [])

    def compare(self) -> Comparison:
        result = self._result
        self._measure_all()
        if self._trials:
            result.notes += settle_precision(self._trials, self._ours, self._theirs)
            self._judge_all()
            self._drop_false_pairs()
            look_between_pairs(self._trials, self._ours, self._theirs, self._try)
            self._look_at_the_setup()
            self._find_origins()
        self._account_for_the_rest()
        return result

    def _measure(self, ours: Record, theirs: Record, is_mapped: bool = False) -> Trial:
        override = self._options.override_for(ours, theirs)
        trial = measure_pair(self._runs, ours, theirs, self._conventions, override, is_mapped)
        self._trial_of[trial.pair] = trial
        return trial

    def _leave_out(self, ours: Record, theirs: Record, reason: str) -> None:
        self._reasons[0][ours.seq] = self._reasons[1][theirs.seq] = reason

    def _measure_all(self) -> None:
        sides, progress = (self._ours.subjects, self._theirs.subjects), self._options.progress
        count, total = itertools.count(), sum(map(len, sides))
        alignment = align(
            self._runs, *sides, self._options.rules, lambda: progress("pairing", next(count), total)
        )
        for reasons, side, ignored in zip(self._reasons, sides, alignment.ignored):
            reasons.update((side[place].seq, LEFT_OUT) for place in ignored)
        records = [(sides[0][match.ours], sides[1][match.theirs]) for match in alignment.matches]
        self._conventions = Conventions(records)
        unread = []
        for done, ((ours, theirs), match) in enumerate(zip(records, alignment.matches)):
            progress("comparing", done, len(records))
            try:
                self._trials.append(self._measure(ours, theirs, match.is_mapped))
                self._trials[-1].is_firm = match.is_firm
            except DbgextError as error:
                self._leave_out(ours, theirs, error.cause)
                unread += [] if ours.error or theirs.error else [error.cause]  # the others are gaps already
        if unread:
            self._result.incomplete.append(
                f"{counted(len(unread), 'pair')} could not be compared: {unread[0]}"
            )

    def _try(self, ours: Record, theirs: Record, like: Trial) -> Trial | None:
        """Judge an extra pair by the same standard as a neighbouring one."""
        if not (is_comparable(ours) and is_comparable(theirs)) or ours.seq in self._reasons[0]:
            return None
        try:
            trial = self._measure(ours, theirs)
        except DbgextError:
            return None
        is_alike = bool(trial.dtype.eps and like.dtype.eps)
        trial.dtype = like.dtype if is_alike else trial.dtype
        trial.judge(like.allowance if is_alike else rounding_of(trial.dtype).fresh)
        return trial

    def _judge_all(self) -> None:
        drift = Drift()
        for done, trial in enumerate(self._trials):
            self._options.progress("judging", done, len(self._trials))
            drift.judge(trial)
            self._judge_inputs(trial)

    def _judge_inputs(self, trial: Trial) -> None:
        pair = trial.pair
        ours, theirs = self._ours.inputs_of(pair.actual_record), self._theirs.inputs_of(pair.reference_record)
        if not ours or family_of(pair.op) != family_of(pair.reference_record.op) or pair.actual_record.slot:
            return
        # Another operator may take its arguments in another order, or fold something into its weights.
        is_same_operator = pair.op == pair.reference_record.op
        by_slot = {record.slot: record for record in (theirs if is_same_operator else theirs[:1])}
        for record in ours:
            other = by_slot.get(record.slot)
            if other and size_of(record) == size_of(other) and (given := self._try(record, other, trial)):
                if not given.pair.same:
                    given.pair.status = HARMLESS if pair.same else INHERITED
                pair.inputs.append(given.pair)
        pair.has_all_inputs = len(pair.inputs) == len(ours)

    def _drop_false_pairs(self) -> None:
        dropped = false_pairs(self._trials, self._ours, self._theirs)
        for place, reason in dropped.items():
            pair = self._trials[place].pair
            self._leave_out(pair.actual_record, pair.reference_record, reason)
        if doubtful := [place for place, reason in dropped.items() if reason != OTHER_VIEW]:
            name = self._trials[min(doubtful)].pair.actual
            self._result.notes.append(
                f"{counted(len(doubtful), 'doubtful pair')} differed although later tensors agree, and "
                f"went unmatched; the first is '{name}'"
            )
        self._trials = [trial for place, trial in enumerate(self._trials) if place not in dropped]

    def _look_at_the_setup(self) -> None:
        """Random weights are to blame if the first wrong values have nothing in common."""
        wrong = next((trial for trial in self._trials if not trial.pair.same), None)
        if not (wrong and wrong.metrics and (draws := unseeded_weights(self._ours, self._theirs))):
            return
        is_unrelated = wrong.pair.basis != "values" or wrong.metrics.cosine < 0.9
        if is_unrelated and wrong.pair.op != "input" and wrong.diagnose().cause == "unknown":
            drawn = self._try(*draws, wrong)
            if drawn and not drawn.pair.same:
                self._trials.insert(0, drawn)

    def _find_origins(self) -> None:
        result = self._result
        outputs = [trial.pair for trial in self._trials]
        label_origins(outputs)
        result.pairs = [pair for output in outputs for pair in (*output.inputs, output)]
        result.first = next((pair for pair in outputs if not pair.same), None)
        if result.first and (given := next((pair for pair in result.first.inputs if not pair.same), None)):
            given.status, result.first.status = ORIGIN, INHERITED
            given.remarks += ["this is an input, and no compared operator made it", *result.first.remarks]
            result.first = given
        for pair in filter(
            None,
            {
                *result.origins[:_MOST_DIAGNOSED],
                *result.distinct_origins[:_MOST_DIAGNOSED],
                result.largest_jump,
            },
        ):
            self._trial_of[pair].diagnose()
            add_context(pair, self._ours)

    def _account_for_the_rest(self) -> None:
        result, ours, theirs = self._result, self._ours, self._theirs
        paired = (
            {pair.actual_record.seq for pair in result.pairs},
            {pair.reference_record.seq for pair in result.pairs},
        )
        for label, side, seqs, reasons in zip(("actual", "reference"), (ours, theirs), paired, self._reasons):
            result.unmatched += [
                Unmatched(label, record, reasons.get(record.seq) or record.error or "no counterpart")
                for record in side.subjects
                if record.seq not in seqs
            ]
        answered = paired[0] | self._reasons[0].keys(), paired[1] | self._reasons[1].keys()
        incomplete, notes = coverage(ours, theirs, answered)
        result.incomplete += incomplete
        result.notes += notes + caveats(ours, result.pairs)
        records = ((pair.actual_record, pair.reference_record) for pair in result.pairs)
        result.environment = environment_differences(ours.run.info, theirs.run.info)
        result.environment += implementation_differences(records)
