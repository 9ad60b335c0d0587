"""One pair of records, measured with whatever the two runs kept of them."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics, coarser, comparable_tiles
from dbgext.numerics.tolerance import Override, rounding_of
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import SKETCH_SIZE
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.side import dtype_of, size_of
from dbgext.verdict.sketches import (
    NeedsValues,
    are_equal,
    are_sketched,
    estimate,
    estimate_in_any_order,
    of_reference,
)
from dbgext.verdict.summaries import has_statistics, measure_statistics, with_statistics

CODES = ("int8", "uint8", "int4", "uint4")
FEW = 16  # elements; the relative error of fewer is a matter of luck
MARGIN = 3  # two healthy errors at one place, or an error and its estimate, differ by less
FAR_MORE = 30  # an ordinary operator changes both the relative and the absolute error by less
UNRELATED = 0.3  # a relative error from which two tensors say little about each other
FLOAT32 = DTYPES["float32"]
_OUTLIER = 16  # times the typical value
_MOST_ROWS = 1 << 20
_FAR_FROM_THE_BOUND = 0.25


@dataclass(frozen=True)
class Opener:
    """Opens the files anew each time, since a long run has more tensors than a process has descriptors."""

    runs: tuple[Run, Run]
    link: Link

    def __call__(self) -> tuple[Tensor, Tensor]:
        link = self.link
        tensors = self.runs[0].tensor(link.ours), self.runs[1].tensor(link.theirs)
        return link.arrangement.applied(*tensors) if link.arrangement else tensors


@dataclass(frozen=True, eq=False)
class Measured:
    link: Link
    open: Opener  # the values, brought to one shape
    basis: str  # "values", "sketch", "statistics" or "hash"
    metrics: Metrics | None  # None when the shapes differ
    level: float  # the relative L2 error, or that with loud rows turned down if it is larger
    override: Override

    @property
    def ours(self) -> Record:
        return self.link.ours

    @property
    def theirs(self) -> Record:
        return self.link.theirs

    @property
    def dtype(self) -> DType:
        return coarser(dtype_of(self.link.ours), dtype_of(self.link.theirs))

    @property
    def is_quantised(self) -> bool:
        return self.link.ours.dtype in CODES

    @property
    def is_whole(self) -> bool:
        """Whether every element has a part in the metrics."""
        return self.basis in ("values", "sketch")

    @property
    def has_values(self) -> bool:
        return self.ours.has_values and self.theirs.has_values

    @property
    def is_exact(self) -> bool:
        return self.is_whole and self.metrics is not None and self.metrics.identical

    @property
    def error(self) -> float:
        """Infinite where shapes or NaNs differ."""
        return math.inf if self.metrics is None or self.metrics.nonfinite_mismatches else self.level


def is_narrow(dtype: DType) -> bool:
    return dtype.eps > FLOAT32.eps


def largest_value(metrics: Metrics) -> float:
    return max(metrics.highest, -metrics.lowest, 0.0)


def row_norms(actual: Tensor, reference: Tensor, metrics: Metrics) -> tuple[Array, Array]:
    """Of the error and of the reference, along the last axis, in units of the reference's scale."""
    errors, sizes = np.zeros((2, *actual.shape[:-1]))
    with np.errstate(all="ignore"):
        for box, ours, theirs in comparable_tiles(actual, reference, metrics):
            errors[box[:-1]] += np.square(np.abs(ours - theirs) / (metrics.scale or 1)).sum(axis=-1)
            sizes[box[:-1]] += np.square(np.abs(theirs) / (metrics.scale or 1)).sum(axis=-1)
    return np.sqrt(errors), np.sqrt(sizes)


def _level(actual: Tensor, reference: Tensor, metrics: Metrics) -> float:
    """A language model's first token can be a thousand times louder than the rest, and hide their error."""
    length = actual.shape[-1] if actual.shape else 0
    has_rows = length >= FEW and 2 < actual.size // length <= _MOST_ROWS
    if not (has_rows and metrics.error_norm and largest_value(metrics) > _OUTLIER * metrics.scale > 0):
        return metrics.relative_l2
    errors, sizes = row_norms(actual, reference, metrics)
    weights = 1 / np.maximum(sizes, np.median(sizes[sizes > 0]))
    return max(metrics.relative_l2, float(np.linalg.norm(errors * weights) / np.linalg.norm(sizes * weights)))


def is_quiet(metrics: Metrics, dtype: DType, share: float) -> bool:
    """Return whether an error is at most some share of what a wide type's own rounding explains."""
    fresh = rounding_of(dtype).fresh
    is_small = metrics.relative_l2 <= share * fresh.level and metrics.abs_error <= fresh.peak * metrics.scale
    return is_small and bool(dtype.eps) and not (is_narrow(dtype) or metrics.nonfinite_mismatches)


def _summarised(runs: tuple[Run, Run], link: Link, override: Override) -> Measured:
    ours, theirs = (
        with_statistics(record, run.tensor(record)) if record.has_values else record
        for record, run in zip((link.ours, link.theirs), runs)
    )
    if has_statistics(ours) and has_statistics(theirs):
        basis = "statistics"
    elif ours.hash and theirs.hash and ours.dtype == theirs.dtype:
        basis = "hash"
    else:
        raise DbgextError(f"'{ours.name}' has a hash on one side, and nothing like it on the other")
    link = link._replace(ours=ours, theirs=theirs)
    metrics = measure_statistics(ours, theirs) if link.arrangement else None
    level = metrics.relative_l2 if metrics else math.inf
    return Measured(link, Opener(runs, link), basis, metrics, level, override)


def _of_values(runs: tuple[Run, Run], link: Link, override: Override) -> Measured:
    opener = Opener(runs, link)
    actual, reference = opener()
    metrics = measure(actual, reference, see_past_masks=not override)
    return Measured(link, opener, "values", metrics, _level(actual, reference, metrics), override)


def _of_sketches(runs: tuple[Run, Run], link: Link, override: Override) -> Measured:
    metrics = estimate(runs, link.ours, link.theirs)
    return Measured(link, Opener(runs, link), "sketch", metrics, metrics.relative_l2, override)


def _in_any_order(runs: tuple[Run, Run], link: Link, override: Override, is_a_result: bool) -> Measured:
    """Figures that ignore order can judge only a pair that is quiet or far off, and never pass a result."""
    if size_of(link.ours) == size_of(link.theirs):
        metrics = estimate_in_any_order(link.ours, link.theirs)
        found = Measured(link, Opener(runs, link), "statistics", metrics, metrics.relative_l2, override)
        is_far_off = found.level > rounding_of(found.dtype).ceiling
        if is_far_off or (not is_a_result and is_quiet(metrics, found.dtype, _FAR_FROM_THE_BOUND)):
            return found
    raise NeedsValues(f"'{link.ours.name}' is laid out otherwise than in the reference")


def measure_link(runs: tuple[Run, Run], link: Link, options: Options, is_a_result: bool = False) -> Measured:
    """Measure a pair by the cheapest means that can judge it. Raises DbgextError if there are none.

    Files are opened for a result that is not exact, and for any pair that is near a bound or beyond it.
    """
    ours, theirs, order = link.ours, link.theirs, link.arrangement
    if error := ours.error or theirs.error:
        raise DbgextError(error)
    override, has_values = options.override_for(ours, theirs), ours.has_values and theirs.has_values
    basis = "values" if has_values else "sketch"
    if order is None and (has_values or (ours.sketch and theirs.sketch)):
        return Measured(link, Opener(runs, link), basis, None, math.inf, override)
    if order and order.is_unknown:
        return _in_any_order(runs, link, override, is_a_result)
    if not (order == AS_IT_IS and are_sketched(ours, theirs)):
        return _of_values(runs, link, override) if has_values else _summarised(runs, link, override)
    if are_equal(ours, theirs):
        return Measured(link, Opener(runs, link), basis, of_reference(theirs), 0.0, override)
    if not has_values:
        return _of_sketches(runs, link, override)
    if not (is_a_result or override or options.measures_all or size_of(ours) <= SKETCH_SIZE):
        with contextlib.suppress(DbgextError):
            found = _of_sketches(runs, link, override)
            if found.metrics and is_quiet(found.metrics, found.dtype, _FAR_FROM_THE_BOUND):
                return found
    return _of_values(runs, link, override)
