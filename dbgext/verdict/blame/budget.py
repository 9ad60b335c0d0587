"""Budget: holding each pair against the error that its inputs and its own rounding explain."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Optional

from dbgext.numerics.causes.layout import squeezed
from dbgext.numerics.metrics import coarser
from dbgext.numerics.tolerance import Allowance, rounding_of
from dbgext.runs.kinds import Kind
from dbgext.runs.precision import TFLOAT32
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DType
from dbgext.verdict.blame import arguments
from dbgext.verdict.blame.bounds import NARROW_GROWTH, Bounds, Rounding
from dbgext.verdict.blame.judged import Judged, held_against
from dbgext.verdict.blame.noise import Noise, noise_of, systematic_error
from dbgext.verdict.blame.precision import Precision
from dbgext.verdict.blame.replaying import Replay
from dbgext.verdict.blame.stretches import Stretch, Stretches, is_saved
from dbgext.verdict.blame.ties import TIPPED, Ties, are_few_flips
from dbgext.verdict.blame.unstable import unstable_elements
from dbgext.verdict.blame.weights import Weights
from dbgext.verdict.measuring import (
    FAR_MORE,
    FEW,
    FLOAT32,
    MARGIN,
    Measured,
    is_narrow,
    is_quiet,
    measure_link,
)
from dbgext.verdict.options import Options, pattern_matches
from dbgext.verdict.pairing.arrangement import AS_IT_IS, Arrangement
from dbgext.verdict.pairing.links import Link
from dbgext.verdict.pairing.probing import RELATED, Prober
from dbgext.verdict.result import Allowed
from dbgext.verdict.side import Side, is_engine_against_graph, size_of

ACCEPTED = "its error was accepted"
APPROXIMATED = "one run approximates its function, about as coarsely as its type rounds"
_ONE_FACTOR = "its error is one factor on every element, which rounding does not make"
_RECENT = 4  # without edges, the likely inputs
_MOST_REPLAYS = 8  # of operators with one name that their cheap bound lets pass
_WIDE_ROUNDING = rounding_of(FLOAT32).fresh.level

_LazyReplay = Callable[[], Optional[Replay]]


@functools.cache
def _own_rounding(dtype: DType) -> Allowed:
    return Allowed(rounding_of(dtype).fresh, dtype, f"of {dtype}'s rounding")


def _noise(judged: Judged) -> Noise:
    """Return what a pair passes on. After --replace-from the program goes on with the reference's values."""
    noise = noise_of(judged.measured, judged.result.outside)
    return noise.at_level(0.0) if judged.ours.replaced else noise


def _healthy_noise(judged: Judged) -> Noise:
    noise = _noise(judged)
    return noise if judged.same else noise.at_level(min(judged.healthy_level, noise.level))


class Budget:
    """Takes the pairs in the actual run's order."""

    def __init__(
        self,
        pairs: Sequence[Measured],
        ours: Side,
        theirs: Side,
        options: Options,
        noise: Mapping[int, Measured],
    ) -> None:
        """`noise` has a healthy run's pairs, by the reference's seq."""
        self.ours, self.theirs, self._options, self.healthy_run = ours, theirs, options, noise
        self._on_values = replace(options, measures_all=True)
        self.stretches = Stretches(ours, theirs, [each.link for each in pairs if not each.link.is_extra])
        self.has_parts = any(each.link.is_part for each in pairs if each.ours.op == "input")
        self.precision, self.weights = Precision(pairs, ours, theirs), Weights(ours, theirs)
        self._bounds, self._ties = Bounds(self.precision, self.weights), Ties()
        self.judged: list[Judged] = []
        self.by_ours: dict[int, list[Judged]] = collections.defaultdict(list)  # several, if compared in parts
        self._by_theirs: dict[int, list[Judged]] = collections.defaultdict(list)
        self._recent: collections.deque[Judged] = collections.deque(maxlen=_RECENT)
        self._loudest_wrong: Judged | None = None
        self._replays: collections.Counter[str] = collections.Counter()
        for done, measured in enumerate(pairs):
            options.progress("judging", done, len(pairs))
            self._add(self._judge(measured))

    def _add(self, judged: Judged) -> None:
        self.judged.append(judged)
        if judged.measured.link.is_extra:
            return
        self.by_ours[judged.ours.seq].append(judged)
        self._by_theirs[judged.theirs.seq].append(judged)
        self._recent.append(judged)
        self._bounds.add(judged)
        if judged.is_tainted and judged.measured.error >= (self._loudest_wrong or judged).measured.error:
            self._loudest_wrong = judged

    def _sources(self, stretch: Stretch, measured: Measured) -> list[Judged]:
        """Return the pairs that a stretch reads. Where edges are missing, those are the likely ones."""
        found = [self.by_ours.get(each.seq, []) for each in stretch.ours.anchors]
        step, size = measured.theirs.step, size_of(measured.ours)
        sources = [each for parts in found for each in parts if len(parts) == 1 or each.theirs.step <= step]
        if is_engine_against_graph(self.ours, self.theirs):  # of each, the latest token and the worst
            rows = filter(None, (self._by_theirs.get(each.seq) for each in stretch.theirs.anchors))
            sources = [
                one for each in rows for one in (each[-1], max(each, key=lambda row: row.measured.error))
            ]
        if stretch.is_open:
            sources += [*(each for each in self._recent if size_of(each.ours) == size), *[*self._recent][-1:]]
            sources += filter(None, [self._loudest_wrong])
        return list(dict.fromkeys(sources))

    def replay(self, judged: Judged, stretch: Stretch) -> Replay | None:
        """Return the reference's operators on the actual run's inputs, if the runs hold enough for that."""
        measured, wanted = judged.measured, {each.seq for each in stretch.theirs.anchors}
        known = (each for seq in wanted for each in self._by_theirs.get(seq, ()))
        anchors = [each.measured.link for each in known if each.ours.seq < judged.ours.seq]
        is_followed = self.theirs.has_graph and {each.theirs.seq for each in anchors} == wanted
        if is_followed and measured.has_values and measured.metrics:
            dtype, _, weight_error, summing = self._bounds.rounding(measured, stretch, 0.0)
            if any(is_saved(*each) for each in stretch.theirs.weights):  # the actual run had its own
                weight_error = max(weight_error, self._bounds.background.level)
            with contextlib.suppress(DbgextError):
                replay = Replay(measured.link, stretch, anchors, dtype, weight_error, summing)
                return replay if replay.is_rounding or replay.is_faithful else None
        return None

    def retry(
        self, one: Record, other: Record, like: Judged, order: Arrangement | None = None
    ) -> Judged | None:
        """Judge two more records by the standard of a neighbouring pair. None if they cannot be compared."""
        runs = self.ours.run, self.theirs.run
        if squeezed(one.shape or ()) == squeezed(other.shape or ()):
            order = AS_IT_IS
        elif not order and size_of(one) == size_of(other) and one.op != other.op:
            order = Prober(*runs).whole(one, other).arrangement
        with contextlib.suppress(DbgextError):
            measured = measure_link(runs, Link(one, other, order), self._on_values)
            is_float = measured.dtype.eps and like.allowed.dtype.eps
            return held_against(measured, like.allowed if is_float else _own_rounding(measured.dtype))
        return None

    def _is_quiet(self, measured: Measured) -> bool:
        """Return whether a wide type's own rounding explains the error, with no edge followed."""
        metrics, dtype = measured.metrics, measured.dtype
        if measured.override or not (measured.is_whole and metrics and is_quiet(metrics, dtype, 1 / 2)):
            return False
        if measured.error > _own_rounding(dtype).allowance.level / 2:  # in all but a few loud rows
            return False
        own = arguments.normalized(self.ours, measured.ours)
        return own == arguments.normalized(self.theirs, measured.theirs)

    def _settled(self, measured: Measured) -> Judged | None:
        """Return a pair of an earlier step as one that passed, if it has no more error than those did."""
        settled = self._options.settled
        if not (settled and measured.ours.step < settled.until and measured.dtype.eps):
            return None
        if not 0 < measured.error <= MARGIN * settled.level:
            return None
        allowed = Allowed(
            Allowance(MARGIN * settled.level, 1.0), settled.narrowest, "its step was judged before"
        )
        judged = held_against(measured, allowed)
        judged.result = replace(judged.result, same=True)
        return judged

    def _judge(self, measured: Measured) -> Judged:
        if settled := self._settled(measured):
            return settled
        if measured.is_exact or self._is_quiet(measured):
            return held_against(measured, _own_rounding(measured.dtype))
        if measured.basis == "sketch" and measured.has_values:  # its arguments differ
            measured = measure_link((self.ours.run, self.theirs.run), measured.link, self._on_values)
        stretch = self.stretches.of(measured.link)
        sources = self._sources(stretch, measured)
        healthy = list(map(_healthy_noise, sources))
        before = max((each.level for each in healthy), default=0.0)
        rounding = self._bounds.rounding(measured, stretch, before)
        allowed, levels = self._bounds.allowed(measured, stretch, healthy, rounding)
        judged, dtype = held_against(measured, allowed), rounding.dtype
        unseen = [self._bounds.narrowest] * (stretch.is_open and measured.ours.phase == "backward")
        judged.narrowest = functools.reduce(coarser, [*(each.narrowest for each in sources), *unseen], dtype)
        unseen_tie = self._ties.latest if stretch.is_open else None
        judged.tie = next((each.tie for each in sources if each.tie), unseen_tie)
        carried = min(before, rounding_of(dtype).ceiling)
        judged.healthy_level = max(dtype.eps / 4, rounding.weight_error, carried)
        judged.own_error, judged.sources = measured.error, list(zip(sources, levels))
        replay = functools.cache(lambda: self.replay(judged, stretch))
        is_spoilt = any(each.is_tainted for each in sources)
        if is_spoilt and not judged.same:
            explained, levels = self._bounds.allowed(measured, stretch, list(map(_noise, sources)), rounding)
            judged.sources = list(zip(sources, levels))
            self._after_a_fault(judged, stretch, explained, replay)
        elif not measured.override:
            has_noise = self._by_healthy_run(judged)
            if not has_noise:
                self._after_rounding(judged, stretch, rounding, replay)
            judged.is_origin = not judged.same
            if judged.same and stretch.ours.computed and not is_spoilt:
                self._look_under_the_noise(judged, stretch, replay, has_noise)
        judged.is_origin |= not judged.same and not is_spoilt
        records = (*stretch.ours.records, *stretch.theirs.records) if judged.is_origin else ()
        if any(pattern_matches(pattern, each) for pattern in self._options.accepted for each in records):
            judged.is_origin = False
            judged.excuse_for(ACCEPTED)
        judged.is_tainted = not (judged.same or judged.ours.replaced)
        return judged

    def _is_rescaled(self, judged: Judged) -> bool:
        """Return whether it is an origin whose error is one factor, or a view or a copy of one."""
        while not judged.is_origin and self.ours.moves(judged.ours) and judged.sources:
            judged = judged.main_source
        metrics = judged.measured.metrics
        return judged.is_origin and metrics is not None and systematic_error(metrics) > 0

    def _after_a_fault(
        self, judged: Judged, stretch: Stretch, explained: Allowed, replay: _LazyReplay
    ) -> None:
        """Decide whether a wrong pair with wrong inputs has an error of its own too, or takes theirs back."""
        measured, inherited = judged.measured, max(level for _, level in judged.sources)
        error, wrong = measured.error, [each for each, _ in judged.sources if not each.same]
        judged.allowed = judged.allowed._replace(error_before=explained.error_before)
        if not all(each.measured.dtype.eps for each in (judged, *wrong)):
            return  # the least error can change an index, and another index any shape or value
        # Wrong tensors are easily paired wrongly, and statistics only hint at an error.
        is_sure = stretch.is_alike and measured.is_whole and measured.metrics
        may_be_one = measured.metrics or self.ours.computes(judged.ours)
        if may_be_one and error > (2 if is_sure else FAR_MORE) * inherited:
            if found := replay():
                judged.own_error = found.own_error
                judged.is_origin = not found.is_rounding and 2 * found.own_error > error
            else:
                is_a_jump = error > MARGIN * explained.allowance.level
                judged.is_origin = is_a_jump and explained.error_before < RELATED / MARGIN
        elif 2 * error < inherited and any(map(self._is_rescaled, wrong)):
            judged.undoes = bool((found := replay()) and found.inherited_error > 2 * error)

    def _by_healthy_run(self, judged: Judged) -> bool:
        """Judge a pair by the error that --noise has there, and return whether it has one to go by."""
        healthy = self.healthy_run.get(judged.theirs.seq)
        metrics = healthy.metrics if healthy else None
        if not (healthy and metrics and metrics.scale and healthy.level > judged.allowed.dtype.eps / FEW):
            return False
        allowance = Allowance(MARGIN * healthy.level, 2 * MARGIN * metrics.abs_error / metrics.loud_scale)
        why = f"the healthy run's error there is {healthy.level:.2g}"
        again = held_against(judged.measured, judged.allowed._replace(allowance=allowance, why=why))
        is_luck = metrics.size < FEW or not healthy.is_whole or not is_narrow(judged.allowed.dtype)
        if is_luck and not again.same:
            return False
        judged.allowed, judged.result = again.allowed, again.result
        return True

    def _is_worth_a_replay(self, judged: Judged, rounding: Rounding) -> bool:
        """Return whether a pair that passed has enough error to hide a fault in."""
        measured, dtype = judged.measured, rounding.dtype
        # TF32's noise would hide much in the float32 operators after it.
        inherited = 0 if judged.narrowest is TFLOAT32 else 2 * judged.allowed.error_before
        bar = dtype.eps / 2 if is_narrow(dtype) else rounding.fresh.level + inherited
        self._replays[measured.ours.name] += measured.level > bar
        return measured.level > bar and self._replays[measured.ours.name] <= _MOST_REPLAYS

    def _after_rounding(
        self, judged: Judged, stretch: Stretch, rounding: Rounding, replay: _LazyReplay
    ) -> None:
        """Settle a pair whose inputs hold only rounding, by replay where the cheap bound cannot."""
        measured, metrics, allowed = judged.measured, judged.measured.metrics, judged.allowed
        if not judged.same:
            self._ties.excuse(judged, stretch, replay, self.judged[-1] if self.judged else judged)
        if judged.excuse or metrics is None or metrics.nonfinite_mismatches or not measured.dtype.eps:
            return
        own = max(rounding.dtype.eps, _WIDE_ROUNDING)
        objection = self._objection(judged, stretch, min(own, rounding.fresh.level)) if judged.same else None
        is_open = objection or not judged.same or self._is_worth_a_replay(judged, rounding)
        if is_open and (found := replay()):
            judged.own_error = found.own_error
            if not found.is_rounding and self._is_approximated(judged, stretch, found):
                judged.excuse_for(APPROXIMATED)
            elif not found.is_rounding:
                judged.refuse_for("the reference's operator, replayed on its inputs, gives other values")
            elif len(stretch.theirs.computed) == 1 and systematic_error(found.own) > own:
                judged.refuse_for(_ONE_FACTOR)
            elif not judged.same:
                why = "the reference's operator, replayed on its inputs, has that error too"
                allowance = allowed.allowance._replace(level=measured.level)
                judged.allowed = allowed._replace(allowance=allowance, why=why)
                judged.excuse_for(why)
        elif not judged.same:
            is_tipped = Kind.DECISION in map(self.ours.kind, stretch.ours.records) and are_few_flips(judged)
            if excuse := TIPPED if is_tipped else unstable_elements(judged):
                judged.excuse_for(excuse)
        elif objection:
            judged.refuse_for(objection)

    def _is_approximated(self, judged: Judged, stretch: Stretch, replay: Replay) -> bool:
        """Return whether a narrow operator only takes its function's other usual form, as of GELU."""
        found = arguments.of_stretch(stretch, judged.allowed.dtype.eps)
        is_a_form = [each.name for each in found] == ["approximate"] and is_narrow(judged.allowed.dtype)
        return is_a_form and replay.is_explained_by(arguments.edit_for(self.theirs, found))

    def _objection(self, judged: Judged, stretch: Stretch, own: float) -> str | None:
        """Return why an error within the bound does not look like rounding. `own` is one operator's."""
        measured, allowed = judged.measured, judged.allowed
        if not measured.is_whole or measured.metrics is None:
            return None
        if measured.level > 2 * allowed.allowance.level:
            return "a few loud rows hide the error of the others"
        slopes = sum(_healthy_noise(each).slope for each, _ in judged.sources)
        slopes += self._bounds.background.slope * stretch.is_open
        is_magnified = allowed.allowance.level > FAR_MORE * (own + allowed.error_before)
        is_one_factor = systematic_error(measured.metrics) > own + NARROW_GROWTH * slopes
        return _ONE_FACTOR if is_one_factor and not is_magnified else None

    def _look_under_the_noise(
        self, judged: Judged, stretch: Stretch, replay: _LazyReplay, has_noise: bool
    ) -> None:
        """Refuse a pair that passed only because noise hides the effect of another argument or weight."""
        level, order = judged.measured.level, judged.measured.link.arrangement or AS_IT_IS
        least, is_noisy = 2 * FLOAT32.eps, level > _WIDE_ROUNDING
        is_new = not judged.measured.has_values and level > least + MARGIN * judged.allowed.error_before
        for each in arguments.of_stretch(stretch, judged.allowed.dtype.eps) if stretch.is_alike else ():
            found = replay() if each.is_smooth else None
            effect = found.effect_of(arguments.edit_for(self.theirs, [each])) if found else None
            # An effect far beyond the pair's error was made up for elsewhere in the stretch.
            is_hidden = (
                least < effect < MARGIN * (level + least) if effect is not None else is_noisy or is_new
            )
            if each.is_smooth and is_hidden:
                judged.own_error = effect or level
                judged.refuse_for("its error is within the noise, but an argument differs")
        is_comparable = is_noisy and not (order.head or order.is_sorted or has_noise)
        others = self.weights.differences(stretch) if is_comparable and stretch.is_alike else ()
        if not all(is_saved(each.reader, each.ours) for each in others):
            judged.refuse_for("its error is within the noise, but a weight differs")
