"""Bringing a pair to one shape when the two sides merely have different conventions."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.layout import axis_orders, probe_distance, squeezed
from dbgext.numerics.derived import permuted, reshaped
from dbgext.runs.record import Record
from dbgext.tensor.source import Tensor

Axes = tuple[int, ...]


class Arranged(NamedTuple):
    reference: Tensor  # in the actual tensor's shape, so that indices are the actual side's
    axes: Axes = ()  # the transposition that it took


def arrange(reference: Tensor, axes: Axes, shape: tuple[int, ...]) -> Tensor:
    moved = permuted(reference, axes) if axes else reference
    return reshaped(moved, shape) or moved


class Conventions:
    """NHWC against NCHW all through a run is a convention. From one operator on, it is a fault."""

    def __init__(self, pairs: Sequence[tuple[Record, Record]]) -> None:
        differs: dict[int, list[bool]] = collections.defaultdict(list)
        for ours, theirs in pairs:
            if ours.shape and theirs.shape and len(set(squeezed(theirs.shape))) > 1:
                differs[len(theirs.shape)].append(squeezed(ours.shape) != squeezed(theirs.shape))
        self._ranks = {
            rank for rank, flags in differs.items() if flags[0] and sum(flags) >= max(2, 0.6 * len(flags))
        }
        self._usual: dict[int, Axes] = {}

    def covers(self, reference_shape: Sequence[int]) -> bool:
        return len(reference_shape) in self._ranks

    def is_in_use(self, reference_shape: Sequence[int]) -> bool:
        """Whether tensors of this rank may be transposed even where their shapes are equal."""
        return self.covers(reference_shape) or len(reference_shape) in self._usual

    def arranged(self, actual: Tensor, reference: Tensor, is_same_operator: bool) -> Arranged:
        rank, wanted = len(reference.shape), squeezed(actual.shape)
        is_free = rank in self._ranks or not is_same_operator
        is_aligned = squeezed(reference.shape) == wanted
        if actual.size != reference.size or not (is_free or is_aligned):
            return Arranged(reference)

        def fits(axes: Axes) -> bool:
            return squeezed([reference.shape[axis] for axis in axes]) == wanted

        # Of equally good candidates, as after a fault, the first wins.
        candidates = [usual] if is_free and (usual := self._usual.get(rank)) and fits(usual) else []
        if not is_aligned or (rank in self._ranks and not candidates):
            candidates += filter(fits, axis_orders(reference.shape))
        candidates.insert(0 if is_aligned and rank not in self._usual else len(candidates), ())
        options = [Arranged(arrange(reference, axes, actual.shape), axes) for axes in candidates]
        options = [option for option in options if option.reference.shape == actual.shape]
        if len(options) <= 1 or not actual.size:
            return options[0] if options else Arranged(reference)
        with np.errstate(all="ignore"):
            distances = [min(probe_distance(actual, option.reference), 0.5) for option in options]
        best = options[distances.index(min(distances))]
        if best.axes and min(distances) < 0.5:
            self._usual[rank] = best.axes
        return best
