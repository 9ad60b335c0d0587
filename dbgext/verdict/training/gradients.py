"""Judging an update's gradients and steps, given the rounding and the drift that the runs have had."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dbgext.numerics.measure import measure
from dbgext.numerics.metrics import Metrics
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DType
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.verdict.measuring import FAR_MORE, FEW, MARGIN
from dbgext.verdict.results.rule import ceiling_of
from dbgext.verdict.training.history import Gap, Moment, Step, norm
from dbgext.verdict.training.matching import Match

WIDE_ROUNDING = 1e-5  # of all gradients together, in float32
_ROUNDINGS = 4  # epsilons by which the whole gradient may be off in one direction
_GROWTH = 10  # drift seldom multiplies a large error by more from one update to the next
_SMALL = 0.1  # a smaller one varies far more, with the batch and with how small the gradient has become
_OF_THE_WEIGHTS = 100  # a gradient is seldom more times as far off as its weights
_REMEMBERED = 8  # updates


class Row(NamedTuple):
    """One parameter at one update."""

    match: Match
    weights: Gap
    gradient: Gap | None  # None unless both optimisers got one
    metrics: Metrics | None  # of the gradient
    update: Gap | None
    allowed_update: float
    movement: tuple[float, float]  # squared: how far the reference's gradient and weight moved since the last
    parting: float  # squared: how far apart the two runs' steps are
    is_trained: tuple[bool, bool]  # in each run: it had a gradient other than 0, or it changed
    is_unsure: bool  # its update may be far off for no fault

    @property
    def update_passes(self) -> bool:
        gap = self.update or Gap()
        return gap.difference < math.inf and gap.error <= self.allowed_update


def as_tensors(ours: Array | None, theirs: Array | None) -> tuple[Tensor, Tensor]:
    assert ours is not None and theirs is not None
    return ArrayTensor(ours.reshape(theirs.shape)), ArrayTensor(theirs)


def _is_trained(step: Step) -> bool:
    return any(each is not None and each.any() for each in (step.gradient, step.added))


def rows_of(match: Match, moments: Iterable[Moment]) -> Iterator[Row]:
    """Yield all that is kept of each moment, whose tensors are then dropped."""
    last = None
    for ours, theirs, *_, update, allowed, is_unsure in moments:
        gradient, metrics, movement = None, None, (0.0, 0.0)
        if ours.gradient is not None and theirs.gradient is not None:
            gradient = Gap.of(ours.gradient, theirs.gradient)
            metrics = measure(*as_tensors(ours.gradient, theirs.gradient), see_past_masks=False)
            if last and last.gradient is not None:
                movement = norm(theirs.gradient - last.gradient) ** 2, norm(theirs.weight - last.weight) ** 2
            last = theirs
        weights, is_trained = Gap.of(ours.weight, theirs.weight), (_is_trained(ours), _is_trained(theirs))
        parting = 0.0 if ours.added is None or theirs.added is None else norm(ours.added - theirs.added) ** 2
        yield Row(
            match, weights, gradient, metrics, update, allowed, movement, parting, is_trained, is_unsure
        )


def without_lone_doubts(rows: Sequence[Row]) -> list[Row]:
    """Return the rows with the unsure updates let pass, unless most fail, as with a wrong optimiser."""
    unsure = [each for each in rows if each.is_unsure and each.allowed_update < math.inf]
    if 2 * sum(not each.update_passes for each in unsure) > len(unsure):
        return list(rows)
    return [
        each._replace(allowed_update=math.inf) if each.is_unsure and not each.update_passes else each
        for each in rows
    ]


class Level(NamedTuple):
    """How far apart the runs are at one update, over all parameters."""

    gradient: Gap
    drift: float  # the distance of the weights that matter, at its start
    rounding: float  # the relative error that the types explain in the gradient
    explained: float  # what the drift explains
    floor: float  # a share of the whole gradient that a small one may be off by
    dtype: DType  # the narrowest that either run computed in

    @property
    def allowed(self) -> float:
        return max(self.rounding, self.explained)

    @property
    def has_drifted(self) -> bool:
        return self.gradient.error > self.rounding or self.explained > 1

    def allowed_for(self, gap: Gap) -> float:
        """Return the relative error that one parameter's gradient may have."""
        return 2 * self.allowed + gap.relative(self.floor**2 * self.gradient.theirs)

    def passes(self, row: Row) -> bool:
        gap = row.gradient or Gap()
        return gap.difference < math.inf and gap.error <= self.allowed_for(gap)

    def is_met(self, rows: Sequence[Row]) -> bool:
        """Rounding is noise, so one factor on everything is a fault long before it is as large."""
        total, has_many = self.gradient, sum(row.metrics.size for row in rows if row.metrics) >= FEW
        noise = max(_ROUNDINGS * self.dtype.eps, MARGIN * total.residual, 10 * WIDE_ROUNDING, self.explained)
        is_scaled = has_many and abs(total.factor - 1) > noise
        return total.error <= self.allowed and all(map(self.passes, rows)) and not is_scaled

    def widened(self, error: float) -> Level:
        return self._replace(explained=self.allowed + error, floor=self.floor + error / 2) if error else self


def level_of(rows: Sequence[Row], dtype: DType, earlier: Sequence[Level], is_midway: bool) -> Level:
    """Return the level of one update, given those of the updates before."""
    total = Gap.total([each.gradient for each in rows if each.gradient])
    floor = max(_ROUNDINGS * dtype.eps, WIDE_ROUNDING)
    # Adam takes full steps on a gradient that holds only rounding, and those change nothing.
    telling = [
        each for each in rows if each.gradient and each.gradient.theirs > WIDE_ROUNDING**2 * total.theirs
    ]
    drift, explained = math.sqrt(sum(each.weights.difference for each in telling)), 0.0
    if drift and earlier:
        recent = max(each.gradient.error for each in earlier[-_REMEMBERED:])
        # The reference's own steps show how much its gradient moves with the weights, and with the batch too.
        gradients, weights = (math.sqrt(sum(each.movement[at] for each in telling)) for at in (0, 1))
        explained = total.relative((gradients * drift / weights) ** 2) / MARGIN if weights else 0.0
        if earlier[-1].drift:  # its error had all been drift, at the most
            explained = min(explained, _GROWTH * earlier[-1].gradient.error * drift / earlier[-1].drift)
        explained = max(explained, _GROWTH * recent, min(FAR_MORE * recent, _SMALL))
        floor = max(floor, MARGIN * recent, min(explained, total.error))
    elif is_midway:  # how the drift has grown is not known
        explained = _OF_THE_WEIGHTS * Gap.total([each.weights for each in telling]).error
        floor = max(floor, min(explained, total.error))
    return Level(total, drift, ceiling_of(dtype), explained, floor, dtype)
