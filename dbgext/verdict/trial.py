"""One pair of records, measured and judged with whatever the two runs kept of them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.causes.suspect import Diagnosis
from dbgext.numerics.diagnosis import diagnose
from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics, coarser
from dbgext.numerics.pair import PairResult, judge
from dbgext.numerics.tolerance import Allowance, Override, Tolerance
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import Tensor
from dbgext.tensor.view import shape_text
from dbgext.verdict.align.arrangement import Axes, Conventions, arrange
from dbgext.verdict.result import ORIGIN, SAME, Pair
from dbgext.verdict.summaries import (
    diagnose_statistics,
    has_statistics,
    measure_statistics,
    statistics_agree,
    with_statistics,
)


def dtype_of(record: Record) -> DType:
    return DTYPES.get(record.dtype or "", DTYPES["float32"])


@dataclass
class _Opener:
    """Opens the files anew each time, since a long run has more tensors than a process has descriptors."""

    runs: tuple[Run, Run]
    ours: Record
    theirs: Record
    axes: Axes | None = None  # None leaves the reference in its own shape

    def __call__(self) -> tuple[Tensor, Tensor]:
        actual, reference = self.runs[0].tensor(self.ours), self.runs[1].tensor(self.theirs)
        return actual, reference if self.axes is None else arrange(reference, self.axes, actual.shape)


@dataclass
class Trial:
    """A measured pair on its way to a verdict."""

    pair: Pair
    override: Override
    is_firm: bool
    dtype: DType  # whose rounding it is judged by
    allowance: Allowance = Allowance(0.0, 0.0)  # noqa: RUF009 (it is immutable)

    @property
    def metrics(self) -> Metrics | None:
        return self.pair.result.metrics

    def judge(self, allowance: Allowance) -> None:
        pair, result, metrics = self.pair, self.pair.result, self.metrics
        self.allowance = allowance
        if metrics is not None:
            tolerance = result.tolerance = Tolerance.default(allowance, self.dtype, metrics).overridden(
                self.override
            )
            if pair.basis != "values":
                hashes = pair.actual_record.hash, pair.reference_record.hash
                must_be_equal = pair.basis == "hash" or not (tolerance.atol or tolerance.rtol)
                is_comparable = all(hashes) and result.actual_dtype == result.reference_dtype
                result.same = statistics_agree(metrics, tolerance)
                result.same &= not (must_be_equal and is_comparable and hashes[0] != hashes[1])
            elif metrics.abs_error <= tolerance.atol and not tolerance.rule:
                result.same = tolerance.accepts(metrics, 0)
            else:
                pair.result = judge(*pair.open(), metrics, tolerance)
        pair.status = SAME if pair.same else ORIGIN

    def excuse(self, reason: str) -> None:
        """Pass a pair that is out of tolerance."""
        self.pair.result.same, self.pair.status, self.pair.excuse = True, SAME, reason

    def diagnose(self) -> Diagnosis:
        pair, result = self.pair, self.pair.result
        if result.diagnosis is None:
            if pair.basis == "values":
                actual, reference = pair.open()
                result.diagnosis = diagnose(
                    actual, reference, result.metrics, self.allowance, result.tolerance, self.dtype
                )
            elif result.metrics is None:
                shapes = map(shape_text, (result.actual_shape, result.reference_shape))
                result.diagnosis = Diagnosis("shape", ("the shape is {}, and should be {}".format(*shapes),))
            else:
                result.diagnosis = diagnose_statistics(pair.actual_record, pair.reference_record)
        return result.diagnosis


def _measure_values(
    pair: Pair, opener: _Opener, conventions: Conventions, is_free: bool, override: Override
) -> None:
    actual, reference = opener()
    arranged, axes = conventions.arranged(actual, reference, not is_free)
    pair.result = PairResult(False, actual.shape, reference.shape, actual.dtype, reference.dtype)
    if arranged.shape == actual.shape:
        opener.axes = axes
        pair.result.metrics = measure(actual, arranged, see_past_masks=not override)
        if axes:
            pair.remarks.append(f"compared with reference.transpose{axes}")


def _measure_summaries(pair: Pair, runs: tuple[Run, Run], conventions: Conventions, is_free: bool) -> None:
    ours, theirs = (
        with_statistics(record, run.tensor(record)) if record.file else record
        for record, run in zip((pair.actual_record, pair.reference_record), runs)
    )
    if has_statistics(ours) and has_statistics(theirs):
        pair.basis = "statistics"
    elif ours.hash and theirs.hash and ours.dtype == theirs.dtype:
        pair.basis = "hash"
    else:
        raise DbgextError(f"'{ours.name}' has a hash on one side, and nothing like it on the other")
    pair.actual_record, pair.reference_record = ours, theirs
    if ours.shape is not None and theirs.shape is not None and squeezed(ours.shape) != squeezed(theirs.shape):
        is_rearranged = is_free or conventions.covers(theirs.shape)
        if not is_rearranged or math.prod(ours.shape) != math.prod(theirs.shape):
            return
    pair.result.metrics = measure_statistics(ours, theirs)


def measure_pair(
    runs: tuple[Run, Run],
    ours: Record,
    theirs: Record,
    conventions: Conventions,
    override: Override,
    is_mapped: bool,
) -> Trial:
    """Raises DbgextError if either side cannot be read."""
    for record in (ours, theirs):
        if record.error:
            raise DbgextError(record.error)
    opener = _Opener(runs, ours, theirs)
    result = PairResult(False, ours.shape or (), theirs.shape or (), dtype_of(ours), dtype_of(theirs))
    pair = Pair(ours, theirs, result, opener)
    is_free = is_mapped or ours.op != theirs.op  # to differ in layout
    if ours.file and theirs.file:
        _measure_values(pair, opener, conventions, is_free, override)
    else:
        _measure_summaries(pair, runs, conventions, is_free)
    return Trial(pair, override, True, coarser(pair.result.actual_dtype, pair.result.reference_dtype))
