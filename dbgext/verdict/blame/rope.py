"""Telling RoPE's two conventions apart by what a rotation keeps: the length of each pair that it turns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from dbgext.numerics.derived import LOADABLE_ELEMENTS
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array
from dbgext.verdict.budget.judged import Judged
from dbgext.verdict.result import Reason
from dbgext.verdict.side import Side, size_of

_KEPT = 0.02  # bfloat16's rounding changes the lengths by less
_NEIGHBOURS, _HALVES = "neighbouring features", "the halves of each head"
_PAIRS: dict[str, Callable[[Array], Array]] = {
    _NEIGHBOURS: lambda values: np.hypot(values[..., ::2], values[..., 1::2]),
    _HALVES: lambda values: np.hypot(*np.split(values, 2, -1)),
}


def _convention(given: Array, turned: Array) -> str | None:
    kept = [
        name
        for name, lengths in _PAIRS.items()
        if np.linalg.norm(lengths(turned) - lengths(given)) <= _KEPT * np.linalg.norm(given)
    ]
    return kept[0] if len(kept) == 1 else None


def _tensors(judged: Judged, ours: Side) -> tuple[Array, Array, Array] | None:
    """A RoPE's input, its result and the reference's, all in the result's shape."""
    record, source = judged.ours, next(iter(ours.parents(judged.ours)), None)
    if ours.kind(record) is not Kind.ROPE or judged.measured.basis != "values" or not judged.metrics:
        return None
    if not (source and source.file and size_of(source) == size_of(record) <= LOADABLE_ELEMENTS):
        return None
    actual, reference = (each.read().astype(float) for each in judged.measured.open())
    if actual.size != size_of(record) or actual.shape[-1] % 2:
        return None
    return ours.run.tensor(source).read().astype(float).reshape(actual.shape), actual, reference


def expects_interleaving(judged: Judged, ours: Side, head: int) -> bool:
    """Whether it is a RoPE whose convention suits an input with this `Arrangement.head`."""
    tensors = _tensors(judged, ours) if head else None
    return tensors is not None and _convention(*tensors[:2]) == (_NEIGHBOURS if head > 0 else _HALVES)


def other_convention(judged: Judged, ours: Side) -> Reason | None:
    """For a RoPE whose input agrees with the reference's."""
    if not (tensors := _tensors(judged, ours)):
        return None
    own, wanted = (_convention(tensors[0], each) for each in tensors[1:])
    if not own or not wanted or own == wanted:
        return None
    text = f"it turns {own}, and the reference {wanted}; permute the Q and K weights to match"
    return Reason("argument", text, "convention", own, wanted)
