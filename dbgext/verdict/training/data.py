"""Whether two runs were given the same samples, however they were split and ordered."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dbgext.check.training.spans import Span
from dbgext.runs.record import Record
from dbgext.support.wording import counted
from dbgext.tensor.decode import Array
from dbgext.verdict.result import Reason
from dbgext.verdict.training.cause import Cause
from dbgext.verdict.training_summary import FORWARD

_ROUNDING = 1e-5


class Batch(NamedTuple):
    span: Span
    record: Record
    rank: int | None


def _training_steps(span: Span) -> Iterator[int]:
    """Yield the first model call of each pass. A later one may read what another model computed."""
    for one in span.passes:
        steps = (each.record.step for each in one.forward if each.record.scope)
        yield from [step for step in steps if step not in span.evaluating_steps][:1]


def batches_of(spans: Mapping[int | None, Span]) -> list[Batch]:
    """Return what the ranks trained on for one update."""
    inputs = ((rank, span, span.first_inputs(_training_steps(span))) for rank, span in spans.items())
    return [Batch(span, each, rank) for rank, span, records in inputs for each in records]


def _marks(batches: list[Batch]) -> tuple[Array, float]:
    """Return a number for each sample that tells it from the others, and that number's rounding."""
    rows = np.concatenate(
        [
            span.run.load(record).reshape(record.shape[0], -1).real
            for span, record, _ in batches
            if record.shape
        ]
    )
    weights = np.random.default_rng(0).uniform(1, 2, rows.shape[1])
    size = float(np.abs(rows).max()) * rows.shape[1] ** 0.5
    return rows @ weights, size * (_ROUNDING if rows.dtype.kind == "f" else 1e-12)


def _absent(marks: Array, others: Array, rounding: float) -> Array:
    ordered = np.sort(others)
    return np.asarray(
        np.searchsorted(ordered, marks - rounding) == np.searchsorted(ordered, marks + rounding, "right")
    )


def other_samples(ours: list[Batch], theirs: list[Batch]) -> Cause | None:
    """Return how the samples differ. None also if they are padded or typed differently, and so unknown."""
    records = [each.record for each in (*ours, *theirs)]
    kinds = {(each.dtype, (each.shape or ())[1:]) for each in records}
    is_readable = all(
        each.has_values and each.shape and 0 not in each.shape and not (each.nan or each.inf)
        for each in records
    )
    if not (ours and theirs and is_readable) or len(kinds) > 1:
        return None
    (own, rounding), (other, _) = _marks(ours), _marks(theirs)
    extra, lacking = _absent(own, other, rounding), _absent(other, own, rounding)
    if extra.any():
        text = f"{extra.sum():,} of this update's {counted(len(own), 'sample')} are not the reference's"
    elif lacking.any():
        text = f"this update lacks {lacking.sum():,} of the reference's {counted(len(other), 'sample')}"
        text += ", and has others twice" if len(own) >= len(other) else ""
    else:
        return None
    ends = np.cumsum([(each.record.shape or (0,))[0] for each in ours])
    _, record, rank = ours[int(np.searchsorted(ends, extra.argmax(), "right"))]
    return Cause(FORWARD, record, Reason("input", text), rank)
