"""Telling a model that runs in a narrow type from a stray cast in a wide one."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from dbgext.numerics.causes.values import narrower_type
from dbgext.numerics.derived import box_around
from dbgext.numerics.metrics import coarser
from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.verdict.families import MOVES, family_of
from dbgext.verdict.measuring import Measured
from dbgext.verdict.side import MOVING, Side, dtype_of

AS_COARSE_AS = {"float16": DTYPES["float16"], "bfloat16": DTYPES["bfloat16"], "int8": DTYPES["bfloat16"]}

_PASSES_VALUES_ON = MOVES | {"relu", "pool", "input"}
_MOST_SAMPLED = 24
_REPEATED = 3  # mixed precision enters its narrow type at least this often, or stays in it


def _finer(measured: Measured) -> DType:
    first, second = dtype_of(measured.ours), dtype_of(measured.theirs)
    return first if 0 < first.eps <= second.eps or not second.eps else second


def _is_deliberate(narrow: Sequence[bool]) -> bool:
    entries = sum(now and not before for before, now in zip([False, *narrow], narrow))
    return entries >= _REPEATED or sum(narrow) >= max(len(narrow) / 3, 2 if len(narrow) > 2 else 1)


def _is_beyond_rounding(measured: Measured) -> bool:
    metrics = measured.metrics
    is_real = dtype_of(measured.ours).kind == dtype_of(measured.theirs).kind == "float"
    if measured.basis != "values" or not metrics or not metrics.actual_norm or not is_real:
        return False
    return metrics.relative_l2 > rounding_of(measured.dtype).fresh.level


def _widened_type(measured: Measured) -> DType | None:
    """The narrow type that one side's values fit exactly, although its file says otherwise."""
    actual, reference = measured.open()
    box = box_around(actual.shape, [0] * len(actual.shape), 4096)
    with np.errstate(all="ignore"):
        ours, theirs = (
            np.nan_to_num(side.read(box).astype(float), posinf=0, neginf=0) for side in (actual, reference)
        )
        return narrower_type(ours, theirs, measured.dtype) or narrower_type(theirs, ours, measured.dtype)


def _widened_throughout(computed: Sequence[Measured]) -> DType | None:
    """NumPy has no bfloat16, so such runs are often saved as float32. A stray cast marks few tensors."""
    sampled = list(itertools.islice(filter(_is_beyond_rounding, computed), _MOST_SAMPLED))
    counts = collections.Counter(filter(None, map(_widened_type, sampled)))
    for dtype, count in counts.most_common(1):
        if count >= max(_REPEATED, len(sampled) / 3):
            return dtype
    return None


def _types_at_the_ends(side: Side) -> set[DType]:
    """A model that takes and gives a narrow type has its weights in it, even if its kernels widen them."""
    taken = {dtype_of(each) for each in side.subjects if each.op == "input"}
    return taken & {dtype_of(each) for each in side.outputs}


def _chosen_types(side: Side) -> set[DType]:
    """The float types that a run with a graph uses on purpose."""
    floats = [each for each in side.subjects if dtype_of(each).eps]
    computed = [dtype_of(each) for each in floats if side.kind(each) not in (*MOVING, Kind.CONSTANT)]
    writes = collections.Counter(dtype_of(each) for each in floats if side.kind(each) is not Kind.VIEW)
    chosen = {dtype for dtype in writes if _is_deliberate([each == dtype for each in computed])}
    chosen |= {dtype for dtype, count in writes.items() if count > _REPEATED}
    return chosen | {
        dtype_of(each)
        for operator in side.run.graph
        for each in operator.inputs
        if each.is_weight and not each.producers
    }


class Precision:
    """The type that each pair is judged by."""

    def __init__(self, pairs: Sequence[Measured], ours: Side, theirs: Side) -> None:
        floats = [each for each in pairs if each.dtype.eps]
        computed = [each for each in floats if family_of(each.ours.op) not in _PASSES_VALUES_ON] or floats
        self._widened = None if ours.has_graph and theirs.has_graph else _widened_throughout(computed)
        self._stray: set[DType] = set()
        self._starts: dict[DType, tuple[float, float]] = {}
        self._sides = [side for side in (ours, theirs) if side.has_graph]
        self.notes: list[str] = []
        if self._widened:
            self.notes = [
                f"one side's values are exact in {self._widened}, so the runs were judged at that precision"
            ]
            return
        mixed = {each.dtype for each in floats if each.dtype.eps > _finer(each).eps}
        for dtype in sorted(mixed, key=lambda each: each.eps):
            if dtype in self._chosen or _is_deliberate([each.dtype.eps >= dtype.eps for each in computed]):
                self._starts[dtype] = _first_use(ours, dtype), _first_use(theirs, dtype)
                self.notes = [f"one side computes in {dtype}, so the runs were judged at that precision"]
            else:
                self._stray.add(dtype)

    @functools.cached_property
    def of_weights(self) -> DType | None:
        ends = [dtype for side in self._sides for dtype in _types_at_the_ends(side)]
        return functools.reduce(coarser, ends) if ends else None

    @functools.cached_property
    def _chosen(self) -> set[DType]:
        return {dtype for side in self._sides for dtype in (*_chosen_types(side), *_types_at_the_ends(side))}

    def deliberate(self, name: str | None) -> DType | None:
        """The type, if rounding to it is to be expected."""
        dtype = DTYPES.get(name or "")
        return dtype if dtype in self._chosen and dtype not in self._stray else None

    def judged_type(self, measured: Measured, has_edges: bool = True) -> DType:
        dtype = measured.dtype
        if not dtype.eps:
            return dtype
        if self._widened:
            return coarser(dtype, self._widened)
        dtype = _finer(measured) if dtype in self._stray else dtype
        if not has_edges:  # a wide tensor after narrow ones may have been computed from them
            for narrow, (our_start, their_start) in self._starts.items():
                if measured.ours.seq >= our_start or measured.theirs.seq >= their_start:
                    dtype = coarser(dtype, narrow)
        return dtype


def _first_use(side: Side, dtype: DType) -> float:
    return next((record.seq for record in side.subjects if dtype_of(record) == dtype), math.inf)
