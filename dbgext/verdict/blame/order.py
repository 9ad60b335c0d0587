"""Faults that an agreeing pair before the wrong one hides: values in another order, or a lost activation."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.derived import LOADABLE_ELEMENTS
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array
from dbgext.verdict.blame.inquiry import Finding, Inquiry
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.families import says_fused
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.probing import RELATED
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, size_of

_KEPT = 0.02  # bfloat16's rounding changes the lengths by less
_NEIGHBOURS, _HALVES = "neighbouring features", "the halves of each head"
_PAIRS: dict[str, Callable[[Array], Array]] = {
    _NEIGHBOURS: lambda values: np.hypot(values[..., ::2], values[..., 1::2]),
    _HALVES: lambda values: np.hypot(*np.split(values, 2, -1)),
}


def _convention(given: Array, turned: Array) -> str | None:
    """Tell RoPE's two conventions apart by what a rotation keeps: the length of each pair that it turns."""
    changes = {name: np.linalg.norm(lengths(turned) - lengths(given)) for name, lengths in _PAIRS.items()}
    kept = [name for name, change in changes.items() if change <= _KEPT * np.linalg.norm(given)]
    return kept[0] if len(kept) == 1 else None


def _tensors(judged: Judged, ours: Side) -> tuple[Array, Array, Array] | None:
    """A RoPE's input, its result and the reference's, all in the result's shape."""
    record, source = judged.ours, next(iter(ours.parents(judged.ours)), None)
    if ours.kind(record) is not Kind.ROPE or judged.measured.basis != "values" or not judged.measured.metrics:
        return None
    if not (source and source.has_values and size_of(source) == size_of(record) <= LOADABLE_ELEMENTS):
        return None
    actual, reference = (each.read().astype(float) for each in judged.measured.open())
    if actual.size != size_of(record) or actual.shape[-1] % 2:
        return None
    return ours.run.tensor(source).read().astype(float).reshape(actual.shape), actual, reference


def _is_reordered(judged: Judged, within_an_axis: bool = False) -> bool:
    order = judged.measured.link.arrangement or AS_IT_IS
    return not order.is_part and (order.is_within_an_axis if within_an_axis else order.reorders)


def _has_other_axes(judged: Judged) -> bool:
    return squeezed(judged.ours.shape or ()) != squeezed(judged.theirs.shape or ())


def rope_convention(inquiry: Inquiry) -> Iterator[Finding]:
    is_as_it_is = not any(map(_is_reordered, inquiry.anchors))
    if tensors := _tensors(inquiry.judged, inquiry.ours) if is_as_it_is else None:
        own, wanted = (_convention(tensors[0], each) for each in tensors[1:])
        if own and wanted and own != wanted:
            text = f"it turns {own}, and the reference {wanted}; permute the Q and K weights to match"
            yield Finding(Reason("argument", text, "convention", own, wanted))


def _source_of_order(judged: Judged, inquiry: Inquiry) -> Judged:
    """A result keeps the channel order of its last input that has one, as attention keeps V's."""
    ours, budget = inquiry.ours, inquiry.budget
    while True:
        anchors = budget.stretches.of(judged.measured.link).ours.anchors
        earlier = (budget.by_ours[each.seq][-1] for each in reversed(anchors))
        is_in_place = ours.moves(judged.ours) or ours.kind(judged.ours) in (Kind.ELEMENTWISE, Kind.ACTIVATION)
        source = next((each for each in earlier if _is_reordered(each, not is_in_place)), None)
        if source is None:
            return judged
        judged = source


def misplaced_input(inquiry: Inquiry) -> Iterator[Finding]:
    """A twin in another order is harmless only as long as what reads it makes sense of that order."""
    judged, ours = inquiry.judged, inquiry.ours
    tensors = _tensors(judged, ours)
    is_misread = inquiry.is_one_operator and any(each.is_shuffled for each in inquiry.anchors)
    is_scrambled = (is_misread or judged.measured.error > RELATED / 2) and not _is_reordered(judged)
    for anchor in filter(_is_reordered, inquiry.anchors if is_scrambled else ()):
        head = (anchor.measured.link.arrangement or AS_IT_IS).head
        needed = _NEIGHBOURS if head > 0 else _HALVES
        if head and tensors and not inquiry.is_one_operator and _convention(*tensors[:2]) == needed:
            continue
        source = _source_of_order(anchor, inquiry)
        is_announced = _has_other_axes(source) and not _is_reordered(source, within_an_axis=True)
        shown = anchor if is_announced else source
        is_unshown = is_announced and _has_other_axes(anchor)
        found = None if is_unshown else inquiry.budget.retry(shown.ours, shown.theirs, shown, AS_IT_IS)
        if found and not found.same:
            remark = f"it has the reference's values in another order, which '{judged.ours.name}' misreads"
            text = f"its result has another layout, and '{anchor.ours.name}' reads it as it lies"
            reason, culprit = (Reason("strides", text), source.ours) if is_announced else (None, None)
            yield Finding(reason, culprit, (remark,), found)


def lost_activation(inquiry: Inquiry) -> Iterator[Finding]:
    """A fused operator that skips its activation equals the tensor before the one that it should."""
    ours, theirs, pairs, stretch = inquiry.ours, inquiry.theirs, inquiry.budget.judged, inquiry.stretch
    lost = [each for each in stretch.theirs.computed[:-1] if theirs.kind(each) is Kind.ACTIVATION]
    before = inquiry.anchors if inquiry.ours.has_graph else pairs[: pairs.index(inquiry.judged)][-1:]
    if not lost or Kind.ACTIVATION in map(ours.kind, stretch.ours.records):
        return
    fusing = {ours.kind(each.ours) for each in pairs if theirs.kind(each.theirs) is Kind.ACTIVATION}
    for anchor in (each for each in before if each.same and size_of(each.ours) == size_of(lost[0])):
        fuses = says_fused(anchor.ours.op) or ours.kind(anchor.ours) in fusing - {Kind.ACTIVATION}
        is_lost = fuses and theirs.kind(anchor.theirs) is not Kind.ACTIVATION
        shown = inquiry.budget.retry(anchor.ours, lost[0], anchor) if is_lost else None
        if shown and not shown.same:
            text = f"it equals '{anchor.theirs.name}', as if '{lost[0].name}' were skipped"
            yield Finding(Reason("missing", text, lost[0].name), shown_by=shown)
