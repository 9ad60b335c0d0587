"""One parameter over all updates: its weights, its gradients, and what the optimiser made of them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dbgext.check.training.spans import narrowest
from dbgext.tensor.decode import Array
from dbgext.verdict.measuring import MARGIN, UNRELATED, is_narrow
from dbgext.verdict.results.rule import ceiling_of
from dbgext.verdict.training.formulas import Settings, State, effective, step
from dbgext.verdict.training.job import Job, Track
from dbgext.verdict.training.matching import Match

_OF_A_STEP = 3e-4  # float32's error in Adam's step, most of it from 1 - beta2 ** t
_ROUNDINGS = 1.5  # epsilons of a weight; a step writes it up to three times
_SENSITIVITY = 10  # of a step to its gradients, in the elements that are stable


def norm(values: Array) -> float:
    return float(np.linalg.norm(values.reshape(-1)))


class Gap(NamedTuple):
    """How far a tensor is from its reference, as squared norms, which add up over tensors."""

    ours: float = 0.0
    theirs: float = 0.0
    product: float = 0.0
    difference: float = 0.0

    @staticmethod
    def of(ours: Array, theirs: Array) -> Gap:
        """NaN or Inf counts as equal only where both have the same."""
        if ours.size != theirs.size:
            return Gap(norm(ours) ** 2, norm(theirs) ** 2, 0.0, math.inf)
        ours, theirs = ours.reshape(-1), theirs.reshape(-1)
        if not (is_finite := np.isfinite(ours) & np.isfinite(theirs)).all():
            found = Gap.of(ours[is_finite], theirs[is_finite])
            is_alike = np.array_equal(ours[~is_finite], theirs[~is_finite], equal_nan=True)
            return found if is_alike else found._replace(difference=math.inf)
        return Gap(float(ours @ ours), float(theirs @ theirs), float(ours @ theirs), norm(ours - theirs) ** 2)

    @staticmethod
    def total(gaps: Sequence[Gap]) -> Gap:
        return Gap(*map(math.fsum, zip(*gaps)))

    def relative(self, squared: float) -> float:
        """Return a norm as a share of the reference's, or of the actual tensor's if that is 0."""
        size = self.theirs or self.ours
        return math.sqrt(squared / size) if size else 0.0 if squared < math.inf else math.inf

    @property
    def error(self) -> float:
        return self.relative(self.difference)

    @property
    def factor(self) -> float:
        """The one factor on the reference that comes nearest."""
        return self.product / self.theirs if self.theirs else 1.0

    @property
    def residual(self) -> float:
        """The relative error that is left once that factor is taken out."""
        if not (self.ours and self.theirs and self.difference < math.inf):
            return math.inf if self.difference else 0.0
        return math.sqrt(max(1 - self.product / self.ours * self.factor, 0.0))

    @property
    def is_one_factor(self) -> bool:
        return self.residual * _SENSITIVITY < min(abs(self.factor - 1), 1)


class Step(NamedTuple):
    """What one optimiser step got and added."""

    settings: Settings
    weight: Array
    gradient: Array | None  # None if no optimiser had one
    added: Array | None  # None if the run does not show it
    is_sketched: bool = False  # those three are sketches

    @property
    def fits_its_formula(self) -> bool:
        """Whether the formula holds for these numbers. Only a linear one does for sketches."""
        return not self.is_sketched or self.settings.get("optimizer") == "SGD"


class Moment(NamedTuple):
    """Both runs at one update."""

    ours: Step
    theirs: Step
    expected: Array | None  # what the reference's optimiser would add here; None if its formula is unknown
    state: State  # that it would have had before
    is_mirrored: (
        bool  # only the actual run's formula is known, so those two are for the reference's gradients
    )
    follows_other_settings: bool  # the actual run's own settings differ, and give all its steps so far
    update: Gap | None  # of what was added, against what should have been
    allowed: float  # the relative error that rounding explains in that
    is_unsure: bool  # sketches cannot tell which of its gradient's elements hold only rounding


class _Replay:
    """One run's formula, followed on that run and on the other's gradients."""

    def __init__(self) -> None:
        self.own: State | None = State()  # None once it has failed to give what the run added
        self.other: State | None = None
        self.expected_own: Array | None = None

    def follow(self, own: Step, eps: float) -> None:
        if self.own is None or own.gradient is None:
            self.expected_own = np.zeros_like(own.weight)
            return
        found = step(own.settings, self.own, own.weight, own.gradient) if own.fits_its_formula else None
        fits = found and (own.added is None or norm(own.added - found[0]) <= rounding(own, found[0], eps))
        self.expected_own, self.own = found if found and fits else (None, None)

    def predict(self, own: Step, other: Step, eps: float) -> tuple[Array | None, State]:
        """Return what it would add in the other run, and its state before that."""
        state = self.other or self.own or State()
        self.follow(own, eps)
        if self.own is None or own.gradient is None:
            return None if self.own is None else np.zeros_like(other.weight), state
        gradient = own.gradient if other.gradient is None else other.gradient
        found = step(own.settings, state, other.weight, gradient)
        self.other = found[1] if found else state
        return found and found[0], state


def rounding(done: Step, added: Array, eps: float) -> float:
    """Return the norm of the error that rounding may leave in what a step adds."""
    return _ROUNDINGS * eps * norm(done.weight) + max(_OF_A_STEP, 8 * eps) * norm(added)


def _step(track: Track, at: int, like: Array, match: Match | None = None) -> Step:
    """`like` stands in for the weights of a parameter that is never trained."""

    def fitted(values: Array | None) -> Array | None:
        values = match.fitted(values) if match else values
        return values if values is None else values.reshape(like.shape)

    weight, line = fitted(track.weights(at)), track.line(at)
    weight = like if weight is None else weight
    if at not in track.trained_at:
        return Step({}, weight, None, np.zeros_like(weight))
    after = fitted(track.weights(at + 1))
    gradient = fitted(track.load(at, "gradient"))
    return Step(
        effective(line.settings if line else None),
        weight,
        gradient,
        None if after is None else after - weight,
        track.is_sketched,
    )


class _Direct:
    """Compares the steps of unknown optimisers where their gradients have agreed, element by element."""

    def __init__(self) -> None:
        self._differences: Array | float = 0.0
        self._sizes: Array | float = 0.0

    def add(self, ours: Step, theirs: Step) -> None:
        if ours.gradient is not None and theirs.gradient is not None:
            self._differences = self._differences + (ours.gradient - theirs.gradient) ** 2
            self._sizes = self._sizes + theirs.gradient**2

    @property
    def level(self) -> float:
        """The relative error of all gradients so far."""
        return math.sqrt(np.sum(self._differences) / (np.sum(self._sizes) or 1))

    def compare(self, ours: Array, theirs: Array, leeway: float, are_sketches: bool) -> tuple[Gap, float]:
        """Return the gap, and the relative error that the gradients' own differences explain."""
        if not (level := self.level) > 0:
            return Gap.of(ours, theirs), 0.0
        if are_sketches:  # about this share of the elements may have gone by another sign
            return Gap.of(ours, theirs), MARGIN * math.sqrt(level) + leeway if level < UNRELATED else math.inf
        is_stable = np.broadcast_to(self._differences <= (MARGIN * level) ** 2 * self._sizes, ours.shape)
        ours, theirs = ours[is_stable], theirs[is_stable]
        flips = math.ceil(min(_SENSITIVITY * level, 0.5) * ours.size)  # a step may go by a sign
        kept = np.argsort(np.abs(ours - theirs))[: ours.size - flips]
        return Gap.of(ours[kept], theirs[kept]), (
            _SENSITIVITY * level + leeway if level < UNRELATED else math.inf
        )


def _leeway(ours: Step, theirs: Step, spans: Sequence[Job], at: Sequence[int]) -> float:
    """Return by how much an optimiser may magnify the least difference, as one that inverts a matrix does."""
    dtype = narrowest(call.record for job, index in zip(spans, at) for call in job.span(index).of_optimiser)
    return UNRELATED if ours.settings and ours.settings == theirs.settings else ceiling_of(dtype)


def _has_drifted(ours: Step, theirs: Step, eps: float) -> bool:
    """Return whether the runs are further apart than an optimiser's state may be for a replay."""
    gradients = (
        Gap() if ours.gradient is None or theirs.gradient is None else Gap.of(ours.gradient, theirs.gradient)
    )
    if gradients.error > _OF_A_STEP / MARGIN:  # so were the earlier ones, presumably
        return True
    step_size = 0.0 if theirs.added is None else norm(theirs.added)
    return norm(ours.weight - theirs.weight) > _OF_A_STEP / MARGIN * step_size + _ROUNDINGS * eps * norm(
        ours.weight
    )


def _against_formula(
    ours: Step, expected: Array, by_own_settings: Array | None, eps: float
) -> tuple[Gap, float]:
    """`by_own_settings` is what other settings give, if those are proven to be the ones that it followed."""
    assert ours.added is not None
    if by_own_settings is not None:  # that is known without the weights' rounding
        exact = Gap.of(by_own_settings, expected)
        if exact.error > (least := _OF_A_STEP + exact.relative((eps / 4 * norm(ours.weight)) ** 2)):
            return exact, least
    gap = Gap.of(ours.added, expected)
    return gap, gap.relative(rounding(ours, expected, eps) ** 2)


def history(match: Match, jobs: tuple[Job, Job], updates: Sequence[tuple[int, int]]) -> Iterator[Moment]:
    """Yield each update that both runs have. The two parameters must be of one size."""
    our_start, their_start = updates[0]
    first = match.theirs.weights(their_start)
    like = match.fitted(match.ours.weights(our_start)) if first is None else first
    assert like is not None
    our_eps, their_eps = match.ours.dtype.eps, match.theirs.dtype.eps
    ours_replay, theirs_replay, direct, is_state_known = _Replay(), _Replay(), _Direct(), True
    for at in range(our_start):
        ours_replay.follow(_step(match.ours, at, like, match), our_eps)
    for at in range(their_start):
        theirs_replay.follow(_step(match.theirs, at, like), their_eps)
    for indices in updates:
        ours, theirs = _step(match.ours, indices[0], like, match), _step(match.theirs, indices[1], like)
        if indices == updates[0] and any(indices):
            is_state_known = not _has_drifted(ours, theirs, max(our_eps, their_eps))
        expected, state = theirs_replay.predict(theirs, ours, their_eps)
        mirrored, our_state = ours_replay.predict(ours, theirs, our_eps)
        expected, mirrored = (expected, mirrored) if is_state_known else (None, None)
        own = ours_replay.expected_own if ours_replay.own and ours.settings != theirs.settings else None
        direct.add(ours, theirs)
        is_mirrored = (
            expected is None and not their_start and mirrored is not None and ours.gradient is not None
        )
        if ours.added is None or theirs.added is None:
            gap, allowed = None, 0.0
        elif expected is not None:
            gap, allowed = _against_formula(ours, expected, own, our_eps)
            is_coarser = is_narrow(match.ours.dtype) and our_eps > their_eps
            allowed = min(allowed, 2 * UNRELATED) if is_coarser else allowed  # more is a lost update
        elif mirrored is not None and is_mirrored:
            gap, expected, state = Gap.of(mirrored, theirs.added), mirrored, our_state
            allowed = gap.relative(rounding(theirs, mirrored, their_eps) ** 2)
        else:
            leeway = _leeway(ours, theirs, jobs, indices)
            gap, allowed = direct.compare(ours.added, theirs.added, leeway, ours.is_sketched)
            allowed += gap.relative(rounding(theirs, theirs.added, max(our_eps, their_eps)) ** 2)
        is_unsure = ours.is_sketched and expected is None and direct.level > 0
        is_unsure &= all(
            theirs.settings.get(name, value) == value
            for name, value in ours.settings.items()
            if name != "optimizer"
        )
        yield Moment(ours, theirs, expected, state, is_mirrored, own is not None, gap, allowed, is_unsure)
