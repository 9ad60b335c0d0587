"""Comparing two training runs update by update, until the first that is wrong."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dbgext.check.training.finding import some_of
from dbgext.check.training.recomputed import recomputed_differently
from dbgext.check.training.spans import narrowest
from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.metrics import coarser
from dbgext.numerics.pair import compare_under
from dbgext.numerics.tolerance import Override
from dbgext.runs.graph import UPDATE
from dbgext.runs.precision import TF32, TFLOAT32
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.wording import counted
from dbgext.verdict.blame.devices import error_text, grown_text, library_of
from dbgext.verdict.environment import environment_differences, precision_differences
from dbgext.verdict.measuring import MARGIN, UNRELATED
from dbgext.verdict.options import Options
from dbgext.verdict.result import ORIGIN, Comparison, Pair, Reason
from dbgext.verdict.results.endings import unseen_endings
from dbgext.verdict.results.rule import Outcome, ceiling_of
from dbgext.verdict.side import Side
from dbgext.verdict.training.cause import Cause
from dbgext.verdict.training.evaluation import allowances, joined, other_results, wrong_result
from dbgext.verdict.training.gradients import (
    WIDE_ROUNDING,
    Level,
    Row,
    as_tensors,
    level_of,
    rows_of,
    without_lone_doubts,
)
from dbgext.verdict.training.history import Gap, history
from dbgext.verdict.training.inquiry import Inquiry
from dbgext.verdict.training.job import Job, job_of
from dbgext.verdict.training.matching import match_jobs, sizes_of
from dbgext.verdict.training.optimiser import other_operator, reason_for_step
from dbgext.verdict.training.pairs import Indices, gradient_results, pair_of, summary_of, update_results
from dbgext.verdict.training.passes import expected_of_kinks, tipped_kinks
from dbgext.verdict.training.without_optimiser import with_one_update
from dbgext.verdict.training_summary import EVALUATION, OPTIMIZER, Training

_OF_DRIFT = 10  # an evaluation may be so many times as far off as the weights are


class _Comparer:
    def __init__(self, ours: Job, theirs: Job) -> None:
        self._jobs, self._matching = (ours, theirs), match_jobs(ours, theirs)
        self._updates, self._levels, self._training = self._matching.updates, list[Level](), Training()
        self._result = Comparison(str(ours.run.path), str(theirs.run.path), [], training=self._training)
        self._is_midway = any(self._updates[0]) or ours.begins_midway or theirs.begins_midway
        self._is_over = False  # from here on the updates are only measured, for the report

    def _columns(self, options: Options) -> list[list[Row]]:
        """Return each parameter's rows, or none if the runs' parameters do not correspond."""
        matching, columns = self._matching, []
        if matching.only_ours and matching.only_theirs:
            return []
        for done, match in enumerate(matching.matches):
            options.progress("comparing", done, len(matching.matches))
            sizes = sizes_of(match)
            if len(sizes) > 1 or match.ours.is_resized or match.theirs.is_resized:
                return []
            columns += [list(rows_of(match, history(match, self._jobs, self._updates)))] if sizes else []
        return columns if any(row.gradient for each in columns for row in each) else []

    def compare(self, options: Options) -> Comparison | None:
        if not (columns := self._columns(options)):
            return None
        for indices, rows in zip(self._updates, map(without_lone_doubts, zip(*columns))):
            self._levels.append(level := self._level(indices, rows))
            self._training.updates.append(summary_of(self._jobs, indices, rows, level))
            if len(self._levels) > 1 and not self._is_over:
                self._judge_others(indices, rows)
            if not self._is_over:
                self._judge(indices, rows, level)
        ours, theirs = self._jobs
        is_at_the_end = self._updates[-1] == (ours.count - 1, theirs.count - 1)
        if is_at_the_end and not (self._is_over or ours.has_broken_off or theirs.has_broken_off):
            self._judge_others((ours.count, theirs.count), [each[-1] for each in columns])
        if not self._is_over:
            self._judge_lengths()
        self._describe_runs()
        return self._result if self._result.pairs else None

    def _level(self, indices: Indices, rows: Sequence[Row]) -> Level:
        ours, theirs = (job.spans[at] for job, at in zip(self._jobs, indices))
        dtype = functools.reduce(coarser, (each.dtype for each in (*ours.values(), *theirs.values())))
        level = level_of(rows, dtype, self._levels, self._is_midway)
        if self._is_over or level.is_met(rows):
            return level
        if dtype is TFLOAT32 and not self._levels:  # too many kinks tip to count them; one factor is no noise
            expected = level.widened(min(expected_of_kinks(ours, theirs), MARGIN * level.gradient.residual))
            if expected.is_met(rows):
                return expected
        if level.gradient.error > UNRELATED:
            return level
        noise = dtype.eps + max((each.gradient.error for each in self._levels), default=0.0)
        return level.widened(tipped_kinks(ours, theirs, noise))

    def _skips(self, indices: Indices) -> str | None:
        """Return a sentence if the loss scalers have left out different numbers of steps before an update."""
        own, other = (job.skipped_steps(at) for job, at in zip(self._jobs, indices))
        text = f"the loss scaler skipped {counted(own, 'step')} here, and {other:,} in the reference"
        return f"{text}; a lower first scale avoids that" if own != other else None

    def _weights_apart(self, rows: Sequence[Row], level: Level) -> list[Row]:
        """Return the weights that differ at the start. Runs that begin midway may have drifted before."""
        share = level.rounding**2 * Gap.total([each.weights for each in rows]).theirs * self._is_midway

        def agrees(row: Row) -> bool:
            eps = max(row.match.ours.dtype.eps, row.match.theirs.dtype.eps, level.dtype.eps, WIDE_ROUNDING)
            return row.weights.difference <= eps**2 * row.weights.theirs + share

        return [each for each in rows if not agrees(each)]

    def _obstacle(self, indices: Indices, are_apart: bool, is_met: bool) -> str | None:
        """Return why an update that differs may not be the counterpart of the reference's at all."""
        ours, theirs = self._jobs
        if ours.has_steps_by_hand_too != theirs.has_steps_by_hand_too:
            return "only one run is seen to change its weights by hand between the optimiser's steps"
        if are_apart and (ours.begins_midway or theirs.begins_midway):
            return "the weights already differ where the recordings begin; record from the first step"
        return None if is_met else self._skips(indices)

    def _judge(self, indices: Indices, rows: Sequence[Row], level: Level) -> None:
        result, number, is_first = self._result, self._jobs[0].number(indices[0]), len(self._levels) == 1
        inquiry = Inquiry(self._jobs, indices, rows, level)
        gradients = list(gradient_results(rows, indices, level, number))
        apart, is_met = self._weights_apart(rows, level) if is_first else [], level.is_met(rows)
        obstacle = self._obstacle(indices, bool(apart), is_met)
        doubt = obstacle and f"the updates from {number} on cannot be lined up: {obstacle}"
        if is_first and is_met and not apart and level.dtype is TFLOAT32 and level.gradient.error > UNRELATED:
            doubt = doubt or grown_text(level.gradient.error, "the first gradient")
        if doubt:
            result.incomplete.append(doubt)
            result.pairs += [pair for _, pair in gradients]
            self._is_over = True
            return
        cause = (
            inquiry.other_weights(apart) if apart else inquiry.untrained(self._matching) or inquiry.proven()
        )
        # Operators can be held against each other only until the weights begin to drift.
        has_no_drift = (is_first and not self._is_midway) or not any(one.weights.difference for one in rows)
        if not (cause or is_met):
            cause = inquiry.wrong_gradients()
        elif not cause and has_no_drift and level.gradient.difference:
            cause = inquiry.hidden_by_noise()
            if not cause and inquiry.may_hide_a_fault:
                text = f"the gradients of update {number} differ by more than usual"
                result.incomplete.append(f"{text}, and in batches of other sizes only values can tell why")
                result.needs_values = True
        has_drifted = level.has_drifted and level.drift and not (cause or is_first)
        if has_drifted and self._training.drifted_from is None:
            self._training.drifted_from = number
        if cause or self._training.drifted_from is None:  # else they only pass, and do not agree
            result.results += [outcome for outcome, _ in gradients]
            result.pairs += [pair for _, pair in gradients]
        if not cause or (is_met and not apart):
            result.results += update_results(rows, inquiry.step.step, number)
        if cause:
            result.results += cause.wrong_outputs if is_met else ()
            worst = max(gradients, key=lambda each: (not each[0].agree, each[0].error or 0), default=None)
            self._blame(cause, worst[1] if worst else None, number)
        elif wrong := [each for each in rows if not each.update_passes]:
            self._blame_optimiser(indices, wrong, len(wrong) < len(gradients) / 2, inquiry.step)
        if unseen := [each.match.ours.name for each in rows if each.update is None]:
            result.incomplete.append(f"what update {number} added to {some_of(unseen)} was not seen")

    def _blame_optimiser(self, indices: Indices, wrong: Sequence[Row], are_few: bool, step: Record) -> None:
        match = max(wrong, key=lambda each: each.update.difference if each.update else 0).match
        moments = history(match, self._jobs, self._updates)
        moment = next(itertools.islice(moments, self._updates.index(indices), None))
        reason = reason_for_step(moment, match.ours.name, match.ours.dtype.name, match.ours.dtype.eps)
        if reason and reason.kind == "argument" and are_few:
            reason = reason._replace(
                text=f"for {some_of([one.match.ours.name for one in wrong])}, {reason.text}"
            )
        own, other = (track.record(at, "after") or step for track, at in zip(match[:2], indices))
        is_one_code = moment.ours.settings == moment.theirs.settings and not (
            reason and reason.kind == "state"
        )
        spans = (job.span(at) for job, at in zip(self._jobs, indices))
        parting = other_operator(*spans) if is_one_code and match.ours.rank is None else None
        culprit, lacking = parting or (own, None)
        writer, their_writer = (track.writer_after(at) for track, at in zip(match[:2], indices))
        if writer and not their_writer:
            culprit, reason = writer, Reason("weights", f"it changes {match.ours.name} after the step")
        expected = moment.theirs.added if moment.expected is None or moment.is_mirrored else moment.expected
        values = functools.partial(as_tensors, moment.ours.added, expected)
        shown = pair_of(own, other, values, match.ours.is_sketched)
        cause = Cause(OPTIMIZER, culprit, reason or lacking, match.ours.rank)
        self._blame(cause, shown, self._jobs[0].number(indices[0]))

    def _judge_others(self, indices: Indices, rows: Sequence[Row]) -> None:
        """Judge what the runs compute between the update before and this one."""
        ours, theirs = (job.span(at) for job, at in zip(self._jobs, indices))
        others = list(other_results(ours, theirs, self._result.remarks))
        weights = Gap.total([each.weights for each in rows])
        drift = _OF_DRIFT * weights.error + self._levels[-1].gradient.error
        if ours.update is None:  # the last update has moved the weights further apart
            drift += _OF_DRIFT * weights.relative(sum(each.parting for each in rows))
        allowed = ceiling_of(narrowest(call.record for span in (ours, theirs) for call in span.calls)) + drift
        allowed = max(allowed, self._levels[-1].rounding if drift else 0)
        for other, own in zip(others, allowances(others, allowed)):
            record, error = other.ours[0], other.gap.error
            agree = other.gap.difference < math.inf and error <= own
            self._result.results.append(
                Outcome(other.kind, other.name, record.step, agree, error, own, record.name)
            )
            if not (agree or self._is_over):
                found = wrong_result(ours, theirs, other.kind)
                culprit = ours.records.get(found.actual_record.seq, record) if found else record
                cause = Cause(EVALUATION, culprit, found.reason if found else None, None, found)
                values = functools.partial(as_tensors, *joined((ours, theirs), (other.ours, other.theirs)))
                is_sketched = not all(each.has_values for each in (*other.ours, *other.theirs))
                shown = pair_of(record, other.theirs[0], values, is_sketched)
                self._blame(cause, shown, self._jobs[0].number(indices[0] - 1))

    def _judge_lengths(self) -> None:
        result, (ours, theirs), last = self._result, self._jobs, self._updates[-1]
        lacking, further = theirs.count - 1 - last[1], ours.count - 1 - last[0]
        more = counted(lacking or further, "more update")
        if (lacking or further) and (skips := self._skips((ours.count, theirs.count))):
            result.remarks.append(skips)
        elif further or (lacking and (ours.is_filtered or ours.has_broken_off)):
            result.remarks.append(f"the {'actual run' if further else 'reference'} has {more}")
        elif lacking:
            step = theirs.span(last[1] + 1).calls[-1].record.step
            result.results.append(Outcome(UPDATE, f"update {theirs.number(last[1] + 1)}", step, False))
            span, reason = ours.span(last[0]), Reason("missing", f"the reference makes {more} after this one")
            record = (span.of_optimiser or span.calls)[-1].record
            self._blame(Cause(OPTIMIZER, record, reason), None, ours.number(last[0] + 1))

    def _blame(self, cause: Cause, shown: Pair | None, number: int) -> None:
        """`shown` is the result in which the error was measured."""
        if pair := cause.pair:
            pair.actual_record, pair.number, pair.repeats, pair.share = cause.record, None, [], None
        else:
            nothing = functools.partial(as_tensors, np.zeros(1), np.zeros(1))
            shown = shown or pair_of(cause.record, cause.record, nothing, False)
            look = (
                compare_under(*shown.open(), Override()).diagnosis
                if shown.basis == "values"
                else Diagnosis("unknown")
            )
            result = replace(shown.result, same=False, diagnosis=look)
            pair = Pair(
                cause.record,
                shown.reference_record,
                result,
                shown.open,
                shown.basis,
                seen_in=shown.actual_record,
            )
        parts = self._jobs[0].parts
        pair.status, pair.reason = ORIGIN, cause.reason
        pair.rank = cause.rank if cause.rank in parts else next(iter(parts))
        self._result.pairs.append(pair)
        self._result.first, self._is_over = pair, True
        self._training.stage, self._training.update = cause.stage, number

    def _remark_on_tf32(self) -> Iterator[str]:
        level = self._levels[0]
        if level.dtype is TFLOAT32 and level.gradient.error > WIDE_ROUNDING and not self._result.first:
            calls = (each for job, at in zip(self._jobs, self._updates[0]) for each in job.span(at).calls)
            names = dict.fromkeys(library_of(each.record) for each in calls if each.record.rounds_to == TF32)
            size = error_text(level.gradient.error)
            yield f"{' and '.join(names)} may use TF32, which explains {size} in the first gradients"

    def _describe_runs(self) -> None:
        result, (ours, theirs), first = self._result, self._jobs, self._updates[0]
        for rank, part in ours.parts.items():
            result.sides[rank] = Side(part), Side(theirs.parts.get(rank) or theirs.span(0).run)
            result.incomplete += unseen_endings(*result.sides[rank], [], ((), ()))[0]
        for label, run in (("actual", ours.run), ("reference", theirs.run)):
            result.incomplete += [f"the {label} run is incomplete: {gap}" for gap in run.gaps if run.ranks]
        infos = ours.span(0).run.info, theirs.span(0).run.info
        result.environment = environment_differences(*infos)
        result.remarks[:0] = [*precision_differences(*infos), *self._remark_on_tf32()]
        if any(first) and not (ours.begins_midway or theirs.begins_midway):
            resumed, whole = ("actual run", "reference") if first[1] else ("reference", "actual run")
            number = theirs.number(first[1]) if first[1] else ours.number(first[0])
            result.remarks.insert(0, f"the {resumed} begins with the {whole}'s weights of update {number}")
        if (drifted := self._training.drifted_from) is not None:
            text = f"from update {drifted} on the runs have merely drifted apart, as rounding grew"
            result.remarks.insert(
                0, f"{text}; a wrong gradient shows there only if it is far beyond the drift"
            )
        result.remarks = list(dict.fromkeys(result.remarks))
        result.incomplete = list(dict.fromkeys(result.incomplete))


def _compare_gradients(actual: Run, reference: Run, options: Options) -> Comparison | None:
    """Compare runs with no optimiser, where a comparison of operators would not see their gradients whole."""
    ours, theirs = job_of(with_one_update(actual)), job_of(with_one_update(reference))
    if not (ours and theirs):
        return None
    passes = {sum(len(span.passes) for span in job.spans[0].values()) for job in (ours, theirs)}
    if len(passes) == 1 and not any(map(recomputed_differently, ours.spans[0].values())):
        return None
    result = _Comparer(ours, theirs).compare(options)
    if result is not None and result.training:
        result.results = [each._replace(update=None) for each in result.results if each.kind != UPDATE]
        result.training.has_optimiser = False
    return result


def compare_training(actual: Run, reference: Run, options: Options) -> Comparison | None:
    """Return None unless both runs train the same parameters, and have their updates.

    Raises NeedsValues if they have only sketches, and hold a parameter in different ways.
    """
    with np.errstate(all="ignore"):
        if not any(part.updates for run in (actual, reference) for part in (run, *run.ranks.values())):
            return _compare_gradients(actual, reference, options)
        ours, theirs = job_of(actual), job_of(reference)
        return _Comparer(ours, theirs).compare(options) if ours and theirs else None
