"""Findings on single parameters: no gradient, no update, a gradient never cleared, or an update lost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dbgext.check.training.finding import Finding, line_of, some_of
from dbgext.check.training.spans import Span
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.runs.updates import Parameter
from dbgext.support.wording import counted
from dbgext.tensor.dtypes import DTYPES

_NEGLIGIBLE = 1e-3  # of the largest gradient; a smaller one may hold only rounding
_TYPICAL = 0.25  # of a tensor's largest value
_STEP_IS_THE_RATE = ("Adam", "AdamW")


def _largest(record: Record | None) -> float:
    return max(abs(record.min or 0), abs(record.max or 0)) if record else 0.0


def not_cleared(span: Span) -> Finding | None:
    """Return the finding for an update whose gradients were added to those that an earlier one used."""
    lines = [each for each in (span.update.parameters.values() if span.update else ()) if each.is_carried]
    if not lines:
        return None
    backward = (each for one in span.passes for each in one.backward)
    adding = next(
        (record for operator, record in backward if operator.op.startswith(("add_", "accum"))), None
    )
    text = f"the gradient of {some_of([each.name for each in lines])} still holds the last update's"
    source = line_of(adding) if adding else lines[0].source
    return Finding(
        "not_cleared", f"{text}: nothing cleared it", lines[0].name, lines[0].step, source, True, adding
    )


def _readers(spans: Sequence[Span]) -> dict[str, Record]:
    """Return for each weight the first operator that reads it on the way to a loss."""
    found: dict[str, Record] = {}
    for span in spans:
        for operator, record in (each for one in span.passes for each in one.forward):
            if operator.kind is not Kind.CONSTANT and not span.trained_on.isdisjoint(operator.outputs):
                for given in (each for each in operator.inputs if each.name and each.role != "shape"):
                    found.setdefault(given.name or "", record)
    return found


def _without_gradient(spans: Sequence[Span], held: list[Parameter]) -> Iterator[Finding]:
    """A weight that no loss is computed from, such as an unused expert's, has no gradient to get."""
    lacking = [each for each in held if not each.gradients]
    readers = _readers(spans) if lacking else {}
    if names := [each.name for each in lacking if each.name in readers]:
        text = f"no gradient ever reached {some_of(names)}, from which the loss is computed"
        record = readers[names[0]]
        yield Finding("no_gradient", text, names[0], record.step, line_of(record), False, record)


def _is_lost(line: Parameter, span: Span, largest_gradient: float) -> bool:
    """Return whether a parameter stayed as it was, or the optimiser's step is too small for its values."""
    dtype, settings = DTYPES.get(line.dtype or ""), line.settings or {}
    gradient, rate = _largest(span.record(line.gradient)), settings.get("lr")
    if not (dtype and dtype.size == 2 and line.writes) or gradient <= _NEGLIGIBLE * largest_gradient:
        return False
    if 2 * line.changes < line.writes:
        return True
    full_rate = settings.get("initial_lr")
    if not (isinstance(rate, float) and rate) or (isinstance(full_rate, float) and rate < full_rate):
        return False  # a schedule may begin or end at any rate
    is_plain_sgd = settings.get("optimizer") == "SGD" and not settings.get("momentum")
    step = (
        rate * gradient if is_plain_sgd else rate if settings.get("optimizer") in _STEP_IS_THE_RATE else None
    )
    return step is not None and step < dtype.eps / 4 * _TYPICAL * _largest(span.record(line.after))


def _lost(span: Span, lines: list[Parameter]) -> Iterator[Finding]:
    largest = max(_largest(span.record(each.gradient)) for each in lines)
    if lost := [each for each in lines if _is_lost(each, span, largest)]:
        first, record = lost[0], span.record(lost[0].after)
        text = f"updates of {some_of([each.name for each in lost])} are lost to {first.dtype}'s rounding"
        if first.changes < first.writes:
            text += (
                f": {first.writes - first.changes:,} of {counted(first.writes, 'update')} left it as it was"
            )
        else:
            text += ": the step is too small to change its larger values"
        text += "; keep the weights in float32"
        yield Finding("lost_update", text, first.name, first.step, first.source, False, record)


def parameter_findings(spans: Sequence[Span]) -> Iterator[Finding]:
    """`spans` are those of one process, each with its update."""
    yield from filter(None, [next(filter(None, map(not_cleared, spans)), None)])
    updates = [each.update for each in spans if each.update]
    latest = {name: line for update in updates for name, line in update.parameters.items()}
    held = {name for one in updates for name, line in one.parameters.items() if line.settings is not None}
    trainable = [each for each in latest.values() if not each.is_frozen]
    by_hand = any(each.settings == {} for each in trainable)
    yield from _without_gradient(spans, [each for each in trainable if by_hand or each.name in held])
    left_out = [each for each in trainable if each.gradients and not (each.writes or each.has_master)]
    if left_out := [each for each in left_out if each.name not in held or each.settings == {}]:
        first = left_out[0]
        text = f"no optimiser updates {some_of([each.name for each in left_out])}, despite a gradient"
        yield Finding("never_updated", text, first.name, first.step, first.source, False)
    yield from _lost(spans[-1], list(updates[-1].parameters.values()))
