"""One pair of records, measured with whatever the two runs kept of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import TILE_ELEMENTS, Metrics, coarser, comparable_tiles, norm
from dbgext.numerics.tolerance import Override
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import Tensor
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import MASKED
from dbgext.verdict.side import dtype_of
from dbgext.verdict.summaries import has_statistics, measure_statistics, with_statistics

CODES = ("int8", "uint8", "int4", "uint4")
FEW = 16  # elements; the relative error of fewer is a matter of luck
MARGIN = 3  # two healthy errors at one place, or an error and its estimate, differ by less
FAR_MORE = 30  # an ordinary operator changes both the relative and the absolute error by less
FLOAT32 = DTYPES["float32"]
_OUTLIER = 16  # times the typical value
_MOST_ROWS = 1 << 20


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
    basis: str  # "values", "statistics" or "hash"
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
    def is_exact(self) -> bool:
        return self.basis == "values" and self.metrics is not None and self.metrics.identical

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


def _of_equal_tensors(link: Link, actual: Tensor, reference: Tensor) -> Metrics | None:
    """Most pairs of a long run are small and equal, and for those the full measure is mostly overhead."""
    ours, theirs = link.ours, link.theirs
    if theirs.min is None or theirs.max is None or theirs.nan or theirs.inf or theirs.min < MASKED:
        return None
    is_alike = (ours.min, ours.max, ours.dtype) == (theirs.min, theirs.max, theirs.dtype)
    is_small = reference.size <= TILE_ELEMENTS and reference.dtype.kind == "float"
    if not (is_alike and is_small and link.arrangement == AS_IT_IS):
        return None
    values = reference.read().reshape(-1)
    if values.tobytes() != actual.read().tobytes():
        return None
    with np.errstate(all="ignore"):
        length = norm(values if values.itemsize > 2 else values.astype(np.float32))
    if not math.isfinite(length):  # the file is not what its record says
        return None
    metrics = Metrics(values.size, actual_norm=length, reference_norm=length, counted=values.size)
    metrics.nonzero, metrics.mean = int(np.count_nonzero(values)), theirs.mean or 0.0
    metrics.lowest, metrics.highest = theirs.min, theirs.max
    return metrics


def _summarised(runs: tuple[Run, Run], link: Link, override: Override) -> Measured:
    ours, theirs = (
        with_statistics(record, run.tensor(record)) if record.file else record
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


def measure_link(runs: tuple[Run, Run], link: Link, options: Options) -> Measured:
    """Raises DbgextError if either side cannot be read."""
    for record in (link.ours, link.theirs):
        if record.error:
            raise DbgextError(record.error)
    override = options.override_for(link.ours, link.theirs)
    if not (link.ours.file and link.theirs.file):
        return _summarised(runs, link, override)
    opener = Opener(runs, link)
    if link.arrangement is None:
        return Measured(link, opener, "values", None, math.inf, override)
    actual, reference = opener()
    if metrics := _of_equal_tensors(link, actual, reference):
        return Measured(link, opener, "values", metrics, 0.0, override)
    metrics = measure(actual, reference, see_past_masks=not override)
    return Measured(link, opener, "values", metrics, _level(actual, reference, metrics), override)
