"""What happens to a gradient between the backward pass and the optimiser, such as clipping."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dbgext.check.training.spans import UNSCALES, Call, Span, elements
from dbgext.runs.graph import GRADIENT
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Operator
from dbgext.runs.record import Record
from dbgext.verdict.result import Reason
from dbgext.verdict.sketches import are_sketched, comparable_vectors
from dbgext.verdict.training.cause import Cause, number_text, short_line
from dbgext.verdict.training.history import Gap
from dbgext.verdict.training.job import Piece
from dbgext.verdict.training_summary import BETWEEN

_UNCHANGED = 1e-3
_MOST_OPERATORS = 48  # from a norm to the factor that clips by it


class Change(NamedTuple):
    call: Call
    gap: Gap  # of its output against its input
    clips: bool  # its factor comes from a norm


class Way(NamedTuple):
    """Of one gradient."""

    raw: Record  # as the backward pass left it
    changes: list[Change]
    span: Span


def _are_known(one: Record, other: Record) -> bool:
    return (one.has_values and other.has_values) or are_sketched(one, other)


def _is_a_norm(operator: Operator) -> bool:
    of_fractions = any("float" in (each.dtype or "") for each in operator.inputs)
    return (
        operator.kind is Kind.REDUCTION and of_fractions and ("norm" in operator.op or "sum" in operator.op)
    )


def _comes_from_a_norm(span: Span, operator: Operator) -> bool:
    """Return whether a number that an operator reads is computed from a norm of this update."""
    makers, start = [operator], span.after_backward[0].record.seq if span.after_backward else 0
    for maker in makers:
        numbers = (
            each.producer for each in maker.inputs if elements(each) == 1 and each.producer is not None
        )
        earlier = (span.run.graph.maker(seq) for seq in numbers if seq >= start)
        makers += filter(None, earlier) if len(makers) < _MOST_OPERATORS else ()
    return any(map(_is_a_norm, makers[1:]))


def way_of(pieces: Sequence[Piece]) -> Way:
    """Follow a parameter's gradient back from the optimiser, on the first rank that has some of it."""
    held = ((each.span, each.record("gradient")) for each in pieces)
    span, gradient = max(((span, one) for span, one in held if one), key=lambda each: elements(each[1]) > 0)
    changes: list[Change] = []
    while gradient.phase != "backward" and (maker := span.run.graph.maker(gradient)):
        inputs = [each for each in maker.inputs if each.producer is not None and not each.is_part]
        inputs.sort(key=lambda each: each.written_as != gradient.slot or maker.kind is Kind.COPY)
        given = (span.records[each.producer or 0] for each in inputs if elements(each) == elements(gradient))
        if (earlier := next(given, None)) is None or not _are_known(earlier, gradient):
            break
        call, clips = Call(maker, gradient), _comes_from_a_norm(span, maker)
        if changes and changes[0].call.record.source == gradient.source and gradient.scope:
            later = changes.pop(0)  # a jitted line may clip in several operators
            call, clips = later.call, clips or later.clips
        gap = Gap.of(*comparable_vectors((span.run, call.record), (span.run, earlier)))
        changes.insert(0, Change(call, gap, clips))
        gradient = earlier
    return Way(gradient, [each for each in changes if each.gap.error > _UNCHANGED], span)


def raw_gap(ours: Way, theirs: Way) -> Gap | None:
    """Return how far apart the backward passes left two gradients, without their loss scales."""
    if ours.raw.shape != theirs.raw.shape or not _are_known(ours.raw, theirs.raw):
        return None
    own, other = comparable_vectors((ours.span.run, ours.raw), (theirs.span.run, theirs.raw))
    return Gap.of(own / ours.span.loss_scale, other / theirs.span.loss_scale)


def _does(change: Change) -> str:
    if change.call.operator.kind is Kind.COLLECTIVE:
        return f"takes the {change.call.operator.arguments.get('reduce_op', 'values')} of all ranks"
    if not change.gap.is_one_factor:
        return f"changes the gradients by {change.call.name}"
    factor = number_text(change.gap.factor)
    return (
        f"{'clips the gradients by a factor of' if change.clips else 'multiplies the gradients by'} {factor}"
    )


def _is_like(one: Change, other: Change) -> bool:
    if one.gap.is_one_factor and other.gap.is_one_factor:
        return abs(one.gap.factor / other.gap.factor - 1) < 10 * _UNCHANGED
    return one.call.name == other.call.name and abs(one.gap.error - other.gap.error) < _UNCHANGED


def cleared_too_soon(span: Span, name: str) -> Record | None:
    """Return a later micro-batch's gradient that replaces the earlier ones, and is not added to them."""
    for result in [each for each in span.results(GRADIENT) if each.name == name][1:]:
        maker = span.run.graph.maker(result.record)
        earlier = span.record(maker.inputs[0].producer) if maker and maker.op.startswith("add") else None
        if maker and (not maker.op.startswith("add") or (earlier and "zero" in earlier.op)):
            return span.records[result.record]
    return None


def clipped_while_scaled(ours: Way, rank: int | None) -> Cause | None:
    for change in ours.changes if ours.span.loss_scale != 1 else ():
        if change.call.name in UNSCALES:
            break
        if change.clips or change.call.name.startswith("clamp"):
            scale = number_text(ours.span.loss_scale)
            text = f"the gradients were clipped while still scaled by {scale}; unscale them first"
            return Cause(BETWEEN, change.call.record, Reason("clipping", text), rank)
    return None


def other_changes(ours: Way, theirs: Way, step: Record, rank: int | None) -> Cause | None:
    """Return the first change that only one run makes. `step` is blamed for one that the actual run lacks."""
    own, other = ([each for each in way.changes if each.call.name not in UNSCALES] for way in (ours, theirs))
    extra = [each for each in own if not any(_is_like(each, one) for one in other)]
    lacking = [each for each in other if not any(_is_like(each, one) for one in own)]
    if extra:
        text = f"this {_does(extra[0])}, where the reference {_does(lacking[0]) if lacking else 'does not'}"
        return Cause(BETWEEN, extra[0].call.record, Reason("gradients", text), rank)
    if lacking:
        line = short_line(lacking[0].call.record)
        text = f"the reference {_does(lacking[0])} at {line}, and this run does not"
        return Cause(BETWEEN, step, Reason("missing", text), rank)
    return None
