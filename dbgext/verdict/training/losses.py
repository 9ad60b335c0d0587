"""How much each label counts in a run's gradients, read from the first operators of its backward passes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dbgext.check.training.spans import Call, Pass, Span, elements
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.verdict.result import Reason
from dbgext.verdict.training.cause import Cause, number_text
from dbgext.verdict.training_summary import FORWARD

_MEAN = 1  # PyTorch's number for that reduction
_EQUAL = 0.01  # a weight may have been rounded to bfloat16
_MOST_SHOWN = 4


class Term(NamedTuple):
    """One micro-batch's loss."""

    weight: float  # the factor on it, without a loss scale
    labels: float  # how many it is the mean of; 1 for a sum
    record: Record  # the forward operator that weights it, or else the one that computes it
    rank: int | None


def _count(span: Span, call: Call) -> float | None:
    operator, record = call
    total = next((each for each in operator.inputs if each.parameter == "total_weight"), None)
    if operator.kind is Kind.LOSS and "reduction" in operator.arguments:
        if operator.arguments["reduction"] != _MEAN:
            return 1
        return span.number(total) if total else elements(record)
    return {"MeanBackward0": elements(record), "SumBackward0": 1}.get(record.scope or "")


def _term(span: Span, one: Pass, rank: int | None) -> Term | None:
    """Return None unless the pass starts from a weighted mean or sum."""
    weighting = None
    for call in one.backward:
        operator, record = call
        if elements(record) == 1:
            weighting = record if call.name in ("mul", "div") else weighting
            continue
        weight, count = span.number(operator.inputs[0]) if operator.inputs else None, _count(span, call)
        is_scalers = weight is not None and weight == span.loss_scale
        culprit = one.forward_of(weighting if weighting and not is_scalers else record)
        return Term(weight / span.loss_scale, count, culprit or record, rank) if weight and count else None
    return None


def terms_of(spans: Mapping[int | None, Span]) -> list[Term]:
    """Return the losses of one update on all ranks, or none if one of them is not understood."""
    found = [_term(span, one, rank) for rank, span in spans.items() for one in span.passes]
    return [each for each in found if each] if all(found) else []


def _per_label(terms: list[Term]) -> Iterator[float]:
    """Ranks average their gradients."""
    ranks = len({each.rank for each in terms})
    return (each.weight / each.labels / ranks for each in terms)


def _are_even(terms: list[Term]) -> bool:
    weights = list(_per_label(terms))
    return max(weights) - min(weights) <= _EQUAL * max(map(abs, weights))


def _listed(values: list[float]) -> str:
    texts = list(map(number_text, values))
    if len(set(texts)) == 1:
        return texts[0]
    shown = texts[: _MOST_SHOWN - 1] + (["more"] if len(texts) > _MOST_SHOWN else texts[_MOST_SHOWN - 1 :])
    return f"{', '.join(shown[:-1])} and {shown[-1]}"


def _weighting(ours: list[Term], theirs: list[Term]) -> Cause:
    ranks, each_label = len({each.rank for each in ours}), next(_per_label(theirs))
    given = _listed([each.weight for each in ours])
    due = _listed([each_label * each.labels * ranks for each in ours])
    if len(ours) == 1:
        text = f"the loss is weighted by {given}, where the reference calls for {due}"
    else:
        whose = "ranks'" if len(ours) == ranks else "micro-batches'"
        by = "their labels call" if len({each.labels for each in ours}) > 1 else "the reference calls"
        text = f"the {whose} losses are weighted by {given}, where {by} for {due}"
    return Cause(FORWARD, ours[0].record, Reason("loss", text), ours[0].rank)


def uneven_weights(ours: list[Term], theirs: list[Term]) -> Cause | None:
    """Return the cause if some labels count more than others, and all count alike in the reference."""
    return _weighting(ours, theirs) if ours and theirs and _are_even(theirs) and not _are_even(ours) else None


def weight_with_factor(ours: list[Term], theirs: list[Term], factor: float) -> Cause | None:
    """Return the cause if the losses' weights alone give this factor on the gradients."""
    if not (ours and theirs and _are_even(ours) and _are_even(theirs)):
        return None
    ratio = next(_per_label(ours)) / next(_per_label(theirs))
    is_it = abs(ratio - factor) < abs(factor - 1) / 4 and abs(ratio / factor - 1) < 4 * _EQUAL
    return _weighting(ours, theirs) if is_it else None
