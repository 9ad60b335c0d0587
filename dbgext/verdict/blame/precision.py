"""Telling a model that runs in a narrow type from a stray cast in a wide one."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from dbgext.numerics.causes.values import narrower_type
from dbgext.numerics.derived import box_around
from dbgext.numerics.metrics import coarser
from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.blame.stretches import Stretch
from dbgext.verdict.measuring import Measured
from dbgext.verdict.side import Side, dtype_of

_MOST_SAMPLED, _SAMPLED_ELEMENTS = 24, 4096
_REPEATED = 3  # mixed precision enters its narrow type at least this often, or stays in it


def _widened_type(measured: Measured) -> DType | None:
    """Return the narrow type that one side's values fit exactly, although its file says otherwise."""
    actual, reference = measured.open()
    box = box_around(actual.shape, [0] * len(actual.shape), _SAMPLED_ELEMENTS)
    with np.errstate(all="ignore"):
        parts = (side.read(box).astype(float) for side in (actual, reference))
        ours, theirs = (np.nan_to_num(each, posinf=0, neginf=0) for each in parts)
        return narrower_type(ours, theirs, measured.dtype) or narrower_type(theirs, ours, measured.dtype)


def _widened_throughout(pairs: Sequence[Measured], ours: Side) -> DType | None:
    """NumPy has no bfloat16, so such runs are often saved as float32. A stray cast marks few tensors."""

    def is_beyond_rounding(each: Measured) -> bool:
        is_real = dtype_of(each.ours).kind == dtype_of(each.theirs).kind == "float"
        is_made = ours.computes(each.ours) and ours.kind(each.ours) not in (Kind.ACTIVATION, Kind.POOLING)
        is_off = each.basis == "values" and rounding_of(each.dtype).fresh.level < each.error < 1
        return is_real and is_made and is_off

    sampled = list(itertools.islice(filter(is_beyond_rounding, pairs), _MOST_SAMPLED))
    counts = collections.Counter(filter(None, map(_widened_type, sampled)))
    return next((dtype for dtype, count in counts.items() if count >= max(_REPEATED, len(sampled) / 3)), None)


def _chosen_types(side: Side) -> set[DType]:
    """Return the types that a run uses on purpose: for its weights or its inputs, often, or for long."""
    floats = [each for each in side.subjects if dtype_of(each).eps and side.kind(each) is not Kind.VIEW]
    types = list(map(dtype_of, floats))
    entries = collections.Counter(dtype for dtype, _ in itertools.groupby(types))
    many = min(
        max(len(types) / 3, min(2, len(types) - 1)), _REPEATED + 1 if side.has_graph else len(types) + 1
    )
    counts = collections.Counter(types)
    chosen = {dtype for dtype in counts if entries[dtype] >= _REPEATED or counts[dtype] >= many}
    weights = (each for operator in side.run.graph for each in operator.inputs if each.is_weight)
    return chosen | {*map(dtype_of, weights)} | {dtype_of(each) for each in floats if each.op == "input"}


class Precision:
    """The types whose rounding is to be expected."""

    def __init__(self, pairs: Sequence[Measured], ours: Side, theirs: Side) -> None:
        self._sides = ours, theirs
        self.widened = None if ours.has_graph and theirs.has_graph else _widened_throughout(pairs, ours)

    @functools.cached_property
    def chosen(self) -> set[DType]:
        return _chosen_types(self._sides[0]) | _chosen_types(self._sides[1])

    @functools.cached_property
    def _of_weights(self) -> list[DType]:
        """A model that takes and gives a narrow type has such weights, even if its kernels widen them."""
        return [
            dtype
            for side in self._sides
            for dtype in {dtype_of(each) for each in side.subjects if each.op == "input"}
            if any(dtype_of(side.record(each.record)) == dtype for each in side.results)
        ]

    def narrowest(self, measured: Measured, stretch: Stretch) -> DType:
        """Return the narrowest type that a stretch is meant to round its tensors to."""
        own = sorted(map(dtype_of, (measured.ours, measured.theirs)), key=lambda each: each.eps)
        records = [*stretch.ours.records, *stretch.theirs.records]
        weights = [each for _, each in (*stretch.ours.weights, *stretch.theirs.weights) if each.shape]
        types = list(self.chosen.intersection([*map(dtype_of, records), *map(dtype_of, weights)]))
        types += [*filter(None, [self.widened]), *(self._of_weights if weights else ())]
        return functools.reduce(coarser, types, next((each for each in own if each.eps), DTYPES["float32"]))
