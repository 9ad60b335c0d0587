"""Inquiry: at which stage one update goes wrong, at which operator, and why."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from dbgext.check.replay.nonfinite import nonfinite_results
from dbgext.check.training.finding import Finding, some_of
from dbgext.check.training.parameters import not_cleared
from dbgext.check.training.ranks import ranks_apart
from dbgext.check.training.recomputed import recomputed_differently
from dbgext.check.training.spans import elements
from dbgext.check.training.stale import stale_weight
from dbgext.runs.nonfinite import LABELS
from dbgext.runs.record import Record
from dbgext.verdict.measuring import is_narrow
from dbgext.verdict.result import Reason
from dbgext.verdict.training import between, data, losses, passes
from dbgext.verdict.training.cause import Cause, number_text
from dbgext.verdict.training.gradients import WIDE_ROUNDING, Level, Row
from dbgext.verdict.training.job import Job
from dbgext.verdict.training.matching import Matching
from dbgext.verdict.training_summary import BACKWARD, BETWEEN, FORWARD, OPTIMIZER

_STAGES = {"stale_weight": FORWARD, "recomputed": BACKWARD, "not_cleared": BETWEEN, "ranks_differ": BETWEEN}
_TESTED = ("argument", "function", "weights", "kernel", "missing", "extra")


def _findings(job: Job, at: int) -> Iterator[Finding]:
    """Yield what one run shows by itself of an update's gradients."""
    for rank, span in job.spans[at].items():
        found = (
            at and stale_weight(span, job.spans[at - 1][rank]),
            recomputed_differently(span),
            not_cleared(span),
        )
        yield from (each._replace(rank=rank) for each in found if each)
    yield from filter(None, [ranks_apart({rank or 0: span for rank, span in job.spans[at].items()})])


class Inquiry:
    def __init__(
        self, jobs: tuple[Job, Job], indices: tuple[int, int], rows: Sequence[Row], level: Level
    ) -> None:
        self._jobs, self._indices, self._rows, self._level = jobs, indices, rows, level
        self._ours, self._theirs = (job.spans[at] for job, at in zip(jobs, indices))

    @functools.cached_property
    def step(self) -> Record:
        """The first operator of the actual run's optimiser."""
        span = next(iter(self._ours.values()))
        own = (each.record for each in span.of_optimiser if each.computes)
        return next(own, None) or (span.of_optimiser or span.calls)[-1].record

    @functools.cached_property
    def _terms(self) -> tuple[list[losses.Term], list[losses.Term]]:
        return losses.terms_of(self._ours), losses.terms_of(self._theirs)

    def untrained(self, matching: Matching) -> Cause | None:
        """Return the cause if one run leaves a parameter alone that the other trains."""
        (at, their_at), rows = self._indices, self._rows
        lacking = [
            row.match.ours for row in rows if row.is_trained[1] and at not in row.match.ours.trained_at
        ]
        unknown = [each.name for each in matching.only_theirs if their_at in each.trained_at]
        extra = [
            row.match.ours
            for row in rows
            if row.is_trained[0] and their_at not in row.match.theirs.trained_at
        ]
        extra += [each for each in matching.only_ours if at in each.trained_at]
        if names := [each.name for each in lacking] or unknown:
            line, name = lacking[0].line(at) if lacking else None, names[0]
            if line and not (line.has_gradient or line.is_frozen):
                reason = Reason("no_gradient", f"no gradient reaches {some_of(names)}", name)
                return self._in_the_forward_pass() or Cause(BACKWARD, self._reader_of(name), reason)
            why = (
                "" if not line else ": it is frozen" if line.is_frozen else ": no optimiser that ran holds it"
            )
            others = (
                f", and nor are {len(names) - 1:,} more"
                if len(names) > 2
                else f", and nor is {names[-1]}" * (len(names) - 1)
            )
            return Cause(
                OPTIMIZER, self.step, Reason("not_updated", f"{name} is not updated{others}{why}", name)
            )
        if extra:
            text = f"it trains {some_of([each.name for each in extra])}, which the reference does not"
            record = extra[0].record(at, "after") or self.step
            return Cause(OPTIMIZER, record, Reason("extra", text, extra[0].name), extra[0].rank)
        return None

    def _reader_of(self, name: str) -> Record:
        """Return the `detach` that cuts a weight off from the loss, or else the operator that reads it."""
        span = next(iter(self._ours.values()))
        reached: dict[int, Record] = {}
        for operator, record in (each for one in span.passes for each in one.forward):
            if any(given.name == name or given.producer in reached for given in operator.inputs):
                if operator.op.startswith("detach") and record.seq in span.trained_on:
                    return record
                reached.update(dict.fromkeys(operator.outputs, record))
        return next(iter(reached.values()), self.step)

    def proven(self) -> Cause | None:
        """Return a fault that the actual run's structure shows, which no noise in the gradients can hide."""
        if self._level.gradient.error <= WIDE_ROUNDING:
            return None
        own = list(_findings(self._jobs[0], self._indices[0]))
        shared = {each.kind for each in _findings(self._jobs[1], self._indices[1])} if own else set()
        for found in (each for each in own if each.kind not in shared):
            reason = Reason(found.kind, found.text, found.name)
            return Cause(_STAGES[found.kind], found.record or self.step, reason, found.rank)
        uneven = losses.uneven_weights(*self._terms)
        is_beyond_rounding = self._level.gradient.error > self._level.rounding
        return (self._other_samples() if uneven or is_beyond_rounding else None) or uneven

    def _in_the_forward_pass(self) -> Cause | None:
        """A loss may be summed up in another way, so its operators count only if the sums differ."""
        cause = passes.wrong_operator(self._ours, self._theirs, False)
        if cause is None or elements(cause.record) > 1:
            return cause
        reason, (own, other) = cause.reason, (job.loss(at) for job, at in zip(self._jobs, self._indices))
        if reason and reason.kind == "argument" and "loss" in cause.record.op:
            return None if reason.name == "reduction" else cause
        are_apart = (
            own is not None and other is not None and abs(own - other) > self._level.rounding * abs(other)
        )
        return cause if are_apart else None

    def hidden_by_noise(self) -> Cause | None:
        """Return an operator that is proven wrong, although the gradients pass."""
        cause = self._in_the_forward_pass()
        is_tested = cause and cause.reason and cause.reason.kind in _TESTED
        is_in_the_model = cause and (cause.record.scope or "loss" in cause.record.op)
        if cause and (cause.wrong_outputs or (is_tested and is_in_the_model)):
            return cause
        return self._in_the_backward_pass() if self._is_unusual else None

    @property
    def _is_unusual(self) -> bool:
        """Whether the gradients are further apart than a wide type's rounding commonly leaves them."""
        level = self._level
        return not (is_narrow(level.dtype) or level.explained) and level.gradient.error > WIDE_ROUNDING

    @property
    def may_hide_a_fault(self) -> bool:
        """Whether only the operators could explain the gradients, and their sketches cannot be lined up."""
        splits = {sum(len(each.passes) for each in side.values()) for side in (self._ours, self._theirs)}
        lacks_values = any(each.match.ours.is_sketched for each in self._rows)
        return self._is_unusual and len(splits) > 1 and lacks_values

    def _in_the_backward_pass(self) -> Cause | None:
        """Operators can be paired only if both runs split the batch and scale the loss alike."""
        ours, theirs = (
            [(len(one.passes), one.loss_scale) for one in side.values()]
            for side in (self._ours, self._theirs)
        )
        cause = passes.wrong_operator(self._ours, self._theirs, True) if ours == theirs else None
        if cause and cause.record.scope == "AccumulateGrad" and cause.reason and cause.reason.kind == "extra":
            text = "a gradient is added to an earlier one here, where the reference's begins anew"
            return Cause(BETWEEN, cause.record, Reason("not_cleared", text), cause.rank)
        return cause if cause and cause.stage == BACKWARD and elements(cause.record) > 1 else None

    def _other_samples(self) -> Cause | None:
        return data.other_samples(data.batches_of(self._ours), data.batches_of(self._theirs))

    @functools.cached_property
    def _worst(self) -> Row:
        return max(self._rows, key=lambda each: each.gradient.difference if each.gradient else -1)

    def _new_nans(self) -> Cause | None:
        """Return where the NaN or Inf began that only the actual run's gradients hold."""
        track, at = self._worst.match.ours, self._indices[0]
        other = self._worst.match.theirs.record(self._indices[1], "gradient")
        for piece in track.pieces[at] if other and not (other.nan or other.inf) else ():
            span, gradients = piece.span, filter(None, [piece.record("gradient")])
            for found in nonfinite_results(span.run.graph, span.records, gradients, track.rank):
                record = found.onset.record
                stage = (
                    BACKWARD
                    if record.phase == "backward"
                    else BETWEEN
                    if record.seq not in span.trained_on
                    else FORWARD
                )
                text = f"the gradient of {track.name} holds {LABELS[found.onset.kind]}, which begins here"
                cause = Cause(stage, record, Reason("nonfinite", text), track.rank)
                return self._in_the_forward_pass() or cause
        return None

    def _dropped_micro_batches(self) -> Cause | None:
        pieces = (track.pieces[at] for track, at in zip(self._worst.match[:2], self._indices))
        own, other = (between.cleared_too_soon(each[0].span, each[0].line.name) for each in pieces)
        way = between.way_of(self._worst.match.ours.pieces[self._indices[0]])
        is_summed_by_hand = any(each.call.name == "add" for each in way.changes)
        if own is None or other or is_summed_by_hand or way.raw.phase != "backward":
            return None
        text = "the gradients were cleared between micro-batches, so the earlier ones do not count"
        return Cause(BETWEEN, own, Reason("cleared", text), self._worst.match.ours.rank)

    def _after_backward(self) -> Cause | None:
        """Return the cause if the gradients agreed, but for one factor, when the backward pass ended."""
        total, allowed, row = self._level.gradient, self._level.allowed, self._worst
        ours, theirs = (between.way_of(track.pieces[at]) for track, at in zip(row.match[:2], self._indices))
        raw, rank = between.raw_gap(ours, theirs), row.match.ours.rank
        is_one_factor = total.is_one_factor or total.residual < min(allowed, abs(total.factor - 1)) / 4
        was_one_factor = raw and raw.residual < min(allowed, (row.gradient or total).error / 10)
        if not (is_one_factor or was_one_factor):
            return None
        cause = between.clipped_while_scaled(ours, rank)
        for gap in filter(None, (raw, total)):
            cause = cause or losses.weight_with_factor(*self._terms, gap.factor)
        if raw is None or raw.error < allowed or len(self._ours) > 1:
            cause = cause or between.other_changes(ours, theirs, self.step, rank)
        if not is_one_factor:
            return cause
        cause = cause or self._in_a_pass() or Cause(BETWEEN, self.step, None)
        text = f"every gradient is {number_text(total.factor)} times the reference's"
        if cause.reason is None:
            return cause._replace(reason=Reason("factor", text))
        return cause._replace(reason=cause.reason._replace(text=f"{text}: {cause.reason.text}"))

    def _in_a_pass(self) -> Cause | None:
        cause = self._in_the_forward_pass() or self._in_the_backward_pass()
        return cause or passes.wrong_gradient(self._ours, self._theirs, self._level.allowed / 4)

    def _last_layer(self) -> Cause:
        """Return the wrong gradient that the backward pass computes first."""
        rank, span = next(iter(self._ours.items()))
        wrong = [each.match.ours for each in self._rows if not self._level.passes(each)]
        wrong = wrong or [each.match.ours for each in self._rows if each.gradient]
        order = {name: place for place, name in enumerate(span.raw_gradients)}
        track = min(reversed(wrong), key=lambda each: order.get(each.name, len(order)))
        record = span.raw_gradients.get(track.name) or track.record(self._indices[0], "gradient") or self.step
        count = sum(bool(each.gradient) for each in self._rows)
        text = (
            f"{len(wrong):,} of {count:,} gradients differ; the nearest to the loss is that of {track.name}"
        )
        return Cause(BACKWARD, record, Reason("gradients", text, track.name), rank)

    def wrong_gradients(self) -> Cause:
        searches = (
            self._other_samples,
            self._new_nans,
            self._dropped_micro_batches,
            self._after_backward,
            self._in_a_pass,
        )
        return next(filter(None, (search() for search in searches)), None) or self._last_layer()

    def other_weights(self, rows: Sequence[Row]) -> Cause:
        """Return the cause for runs that begin with different weights."""
        track = rows[0].match.ours
        cause = passes.wrong_operator(self._ours, self._theirs, False)
        if cause and (cause.reason is None or cause.reason.kind == "weights"):
            return cause
        names = some_of([each.match.ours.name for each in rows])
        text = f"the runs begin with different values in {names}"
        return Cause(FORWARD, self._reader_of(track.name), Reason("weights", text, track.name), track.rank)
