"""Near ties that rounding tips the other way, and what follows from them."""

from __future__ import annotations

from collections.abc import Callable

from dbgext.numerics.tolerance import rounding_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.view import SKETCH_SIZE
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.blame.replaying import Replay
from dbgext.verdict.blame.stretches import Stretch
from dbgext.verdict.measuring import MARGIN, is_narrow

TIPPED = "rounding tipped a near tie the other way"
_CHOOSING = frozenset({Kind.DECISION, Kind.POOLING, Kind.REDUCTION, Kind.COMPILED})
_TIES_PER_NOISE = 50  # the share of decisions that tip, over the relative noise of what they compare
_MOST_TIPPED, _LEAST_CHANCE = 0.05, 0.01


def are_few_flips(judged: Judged) -> bool:
    """Return whether its inputs' noise would tip as many results of a comparison, arg max or rounding."""
    metrics = judged.measured.metrics
    flips = (judged.result.outside or 1) if judged.measured.basis != "values" else judged.result.outside
    if judged.measured.basis == "sketch" and metrics and flips > SKETCH_SIZE / 2:
        flips = metrics.size  # most sums differ, which any larger number of them would do too
    share = min(_TIES_PER_NOISE * judged.allowed.error_before, _MOST_TIPPED)
    expected = metrics.size * share if metrics else 0
    return expected >= _LEAST_CHANCE and 0 < flips <= 1 + MARGIN * expected


class Ties:
    def __init__(self) -> None:
        self.latest: Judged | None = None

    def _is_in_its_module(self, judged: Judged) -> bool:
        """The program may have branched on the choice, which no edge shows."""
        tie = self.latest
        module = (
            (tie.ours.scope or "").rpartition(".")[0] if tie and tie.ours.step == judged.ours.step else ""
        )
        return bool(module) and f"{judged.ours.scope}.".startswith(f"{module}.")

    def _follows_one(self, judged: Judged) -> bool:
        sources = [each for each, _ in judged.sources if each.tie]
        is_astray = judged.allowed.error_before > rounding_of(judged.narrowest).ceiling
        has_other_indices = any(not each.measured.dtype.eps for each in sources)
        return bool(judged.tie and is_astray) or has_other_indices or self._is_in_its_module(judged)

    def excuse(
        self, judged: Judged, stretch: Stretch, replay: Callable[[], Replay | None], before: Judged
    ) -> None:
        """Let a wrong pair with healthy inputs pass if it is a tipped tie, or follows from one.

        `before` is the pair before it, which for the indices of a sort holds the values that they chose.
        """
        is_noisy_choice = not judged.measured.dtype.eps and judged.allowed.error_before
        if self._follows_one(judged) and not stretch.rewritten:
            judged.tie = judged.tie or self.latest
            judged.excuse_for("it follows a choice that rounding tipped the other way")
        elif is_noisy_choice and judged.measured.metrics:
            chooses = not _CHOOSING.isdisjoint(map(stretch.ours.side.kind, stretch.ours.records))
            is_a_sibling = judged.ours.slot and before.ours.call == judged.ours.call
            are_alike = is_a_sibling and before.is_close and is_narrow(judged.narrowest)
            if (chooses and (are_alike or are_few_flips(judged))) or (
                (found := replay()) and found.is_rounding
            ):
                judged.excuse_for(TIPPED)
                judged.tie = judged.tie or judged
                self.latest = self.latest if judged.ours.dtype == "bool" else judged
