"""Sorts and top-k, of which several results may be right."""

from __future__ import annotations

import numpy as np

from dbgext.check.replay.case import Case
from dbgext.tensor.decode import Array


def ordered(case: Case, source: Array, axis: int, is_descending: bool, is_sorted: bool) -> list[Array]:
    """Return the values, if the operator has them, and the indices.

    Equal values may come in any order, and so may all of an unsorted top-k. The run's is tried first.
    """
    made = case.run.load(case.outputs[-1])
    order = np.argsort(source, axis, kind="stable")
    order = (np.flip(order, axis) if is_descending else order).take(range(made.shape[axis]), axis)
    is_a_choice = (
        np.diff(np.sort(made, axis), axis=axis).all() and ((made >= 0) & (made < source.shape[axis])).all()
    )
    if is_a_choice:
        chosen, due = (np.take_along_axis(source, each, axis) for each in (made, order))
        if not is_sorted:
            chosen, due = np.sort(chosen, axis), np.sort(due, axis)
        order = np.where(
            ((chosen == due) | (chosen != chosen) & (due != due)).all(axis, keepdims=True), made, order
        )
    return [np.take_along_axis(source, order, axis), order][-len(case.outputs) :]
