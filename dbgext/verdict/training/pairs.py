"""Turning what was measured of an update into a Comparison's results and pairs."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics
from dbgext.numerics.pair import PairResult
from dbgext.runs.graph import GRADIENT, UPDATE
from dbgext.runs.record import Record
from dbgext.tensor.source import Tensor
from dbgext.verdict.result import INHERITED, SAME, Pair
from dbgext.verdict.results.rule import Outcome
from dbgext.verdict.side import dtype_of
from dbgext.verdict.training.gradients import Level, Row, as_tensors
from dbgext.verdict.training.history import Gap
from dbgext.verdict.training.job import Job
from dbgext.verdict.training.matching import Match
from dbgext.verdict.training_summary import UpdateSummary

Indices = tuple[int, int]  # of an update, in the actual run and in the reference


def pair_of(
    ours: Record,
    theirs: Record,
    values: Callable[[], tuple[Tensor, Tensor]],
    are_sketches: bool,
    metrics: Metrics | None = None,
) -> Pair:
    """Return a pair that differs."""
    metrics = metrics or measure(*values(), see_past_masks=False)
    result = PairResult(
        False, ours.shape or (), theirs.shape or (), dtype_of(ours), dtype_of(theirs), metrics
    )
    return Pair(ours, theirs, result, values, "sketch" if are_sketches else "values", INHERITED)


def _gradients(match: Match, indices: Indices) -> tuple[Tensor, Tensor]:
    own = match.fitted(match.ours.load(indices[0], "gradient"))
    return as_tensors(own, match.theirs.load(indices[1], "gradient"))


def gradient_results(
    rows: Sequence[Row], indices: Indices, level: Level, number: int
) -> Iterator[tuple[Outcome, Pair]]:
    is_spread = not level.is_met(rows) and all(map(level.passes, rows))  # only their sum is too far off
    for row in rows:
        (ours, theirs, _), gap = row.match, row.gradient
        own, other = ours.record(indices[0], "gradient"), theirs.record(indices[1], "gradient")
        if gap and own and other:
            own, other = replace(own, name=f"{ours.name}.grad"), replace(other, name=f"{theirs.name}.grad")
            pair = pair_of(
                own, other, functools.partial(_gradients, row.match, indices), ours.is_sketched, row.metrics
            )
            pair.rank = ours.rank
            if level.passes(row) and not (is_spread and gap.error > level.gradient.error / 2):
                pair.result.same, pair.status = True, SAME
            # One that holds only rounding is measured against the least that counts.
            scale = min(math.sqrt(gap.theirs / (level.floor**2 * level.gradient.theirs or 1)), 1) or 1
            error, allowed = gap.error * scale, level.allowed_for(gap) * scale
            measures = pair.same, error, allowed if pair.same or error > allowed else None
            yield Outcome(GRADIENT, theirs.name, own.step, *measures, own.name, ours.rank, number), pair


def update_results(rows: Sequence[Row], step: int, number: int) -> Iterator[Outcome]:
    for row in rows:
        if row.update and any(row.is_trained) and row.allowed_update < math.inf:
            name, rank = row.match.theirs.name, row.match.ours.rank
            yield Outcome(
                UPDATE,
                name,
                step,
                row.update_passes,
                row.update.error,
                row.allowed_update,
                None,
                rank,
                number,
            )


def summary_of(jobs: tuple[Job, Job], indices: Indices, rows: Sequence[Row], level: Level) -> UpdateSummary:
    layers = collections.defaultdict(list)
    for row in rows:
        if row.gradient:
            layers[row.match.ours.name.rpartition(".")[0] or row.match.ours.name].append(row.gradient)
    return UpdateSummary(
        jobs[0].number(indices[0]),
        jobs[1].number(indices[1]),
        jobs[0].loss(indices[0]),
        jobs[1].loss(indices[1]),
        Gap.total([each.weights for each in rows]).error,
        level.gradient.error,
        level.allowed,
        {name: Gap.total(gaps).error for name, gaps in layers.items()},
    )
