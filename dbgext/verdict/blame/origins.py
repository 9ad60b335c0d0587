"""Walking back from the results: which errors reach them, and with what share."""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping, Sequence

from dbgext.verdict.blame.budget import Budget
from dbgext.verdict.blame.judged import Judged
from dbgext.verdict.measuring import FAR_MORE, MARGIN
from dbgext.verdict.pairing.probing import RELATED

ANOTHER_WAY = "it differs, but the runs agree again after it"
REACHES_NO_RESULT = "it differs, but no result is computed from it"

_STEADY = 4  # rounding seldom multiplies an error by more between two pairs
_ALL = 0.1  # two errors that are this near in size are one
_LONGEST_DETOUR = 4  # computed pairs, where there are no edges
_MOST_FOLLOWED = 256


def _is_varied(judged: Judged) -> bool:
    """An arg max or a constant also agrees after a fault."""
    metrics = judged.measured.metrics
    return metrics is not None and metrics.lowest < metrics.highest and judged.measured.dtype.eps > 0


def _has_shrunk(later: Judged, wrong: Judged) -> bool:
    """Return whether an error is gone, and not just small beside what it was added to."""
    after, before = later.measured.metrics, wrong.measured.metrics
    # An activation that saturates shrinks any error to about that of unrelated values.
    is_relative = later.measured.error * FAR_MORE < min(wrong.measured.error, 2 * RELATED)
    is_absolute = after is not None and (before is None or after.rms_error * FAR_MORE < before.rms_error)
    return later.undoes or (is_relative and is_absolute)


def _has_vanished(later: Judged, wrong: Judged) -> bool:
    has_a_size = wrong.measured.dtype.eps and 0 < wrong.measured.error < math.inf
    return not has_a_size or _has_shrunk(later, wrong)


class _Detours:
    """Tells an error that a later step takes back, or never sees, from one that noise only hides."""

    def __init__(self, budget: Budget, results: Collection[Judged]) -> None:
        self._budget, self._ours, self._results = budget, budget.ours, {each.ours.seq for each in results}
        self._places = {each: place for place, each in enumerate(budget.judged)}

    def _along_edges(self, origin: Judged) -> list[Judged]:
        has_wrong_inputs = any(each.is_tainted for each, _ in origin.sources)
        level_before = _STEADY * origin.allowed.error_before if has_wrong_inputs else 0
        reached = [origin]
        least = {origin: origin}  # the pair with the least error on the way; more may be another origin's
        for judged in reached:
            readers = self._budget.stretches.after(judged.ours)
            if readers is None or judged.ours.seq in self._results or len(reached) > _MOST_FOLLOWED:
                return []
            wrong = least[judged]
            for later in (each for record in readers for each in self._budget.by_ours[record.seq]):
                error = later.measured.error
                has_ended = later.is_close or error <= level_before or _has_shrunk(later, wrong)
                if has_ended and _is_varied(later):
                    is_hidden = MARGIN * later.measured.error > wrong.measured.error  # by as much noise
                    if not _has_vanished(later, wrong) and (is_hidden or self._passes_it_on(later, judged)):
                        return []
                elif later not in least:
                    least[later] = wrong if later.same or wrong.measured.error <= error else later
                    reached.append(later)
        return [each for each in reached if not each.same]

    def _passes_it_on(self, later: Judged, wrong: Judged) -> bool:
        """Return whether an error is still under the noise: a sum has all of it, or both runs do the same."""
        stretch = self._budget.stretches.of(later.measured.link)
        after, before = later.measured.metrics, wrong.measured.metrics
        is_a_sum = [*map(stretch.ours.function, stretch.ours.computed)] == ["add"]
        if is_a_sum and after and before and math.isclose(after.rms_error, before.rms_error, rel_tol=_ALL):
            return True
        return stretch.is_alike and any(each.seq == wrong.theirs.seq for each in stretch.theirs.anchors)

    def _in_order(self, origin: Judged) -> list[Judged]:
        """Without edges, only a pair that nothing but its position spoke for can be set aside."""
        wrong: list[Judged] = []
        for judged in self._budget.judged[self._places[origin] :]:
            if judged.same and _is_varied(judged) and not self._ours.moves(judged.ours):
                return wrong
            wrong += [judged] * (not judged.same)
            is_long = sum(not self._ours.moves(each.ours) for each in wrong) > _LONGEST_DETOUR
            is_over = is_long or judged.ours.step != origin.ours.step
            if is_over or not (judged.same or self._is_doubtful(judged)):
                break
        return []

    def _is_doubtful(self, judged: Judged) -> bool:
        link, metrics = judged.measured.link, judged.measured.metrics
        if self._ours.moves(link.ours) and self._ours.has_uninitialized_before(link.ours) and metrics:
            return True
        if link.is_firm:  # another kernel may take other indices
            return metrics is None and not judged.measured.dtype.eps
        # Traced operators may apply a factor or a transpose at another moment.
        is_traced = link.ours.call is not None and link.theirs.call is not None
        cause = judged.diagnosis().cause
        is_related = judged.measured.basis == "values" and metrics is not None and metrics.cosine > 0.9
        is_deferred = is_traced and cause in ("scale", "layout", "channel-order")
        return cause == "shape" or (cause == "unknown" and not is_related) or is_deferred

    def of(self, origin: Judged) -> list[Judged]:
        """Return the wrong pairs from an origin on, if the runs join up again after them."""
        link = origin.measured.link
        if link.is_mapped or link.ours.replaced or (origin.measured.override and link.is_firm):
            return []
        return self._along_edges(origin) if self._ours.has_graph else self._in_order(origin)


def set_aside(budget: Budget, results: Collection[Judged]) -> dict[Judged, str]:
    """Return the wrong pairs that say nothing about the results, each with its reason."""
    found: dict[Judged, str] = {}
    wrong = [each for each in budget.judged if not each.same and each not in results]
    if not wrong:
        return found
    leading = budget.ours.leading_to(each.ours for each in results)
    for judged in wrong:
        if judged.ours.seq not in leading and not judged.measured.link.is_mapped:
            found[judged] = REACHES_NO_RESULT
    detours = _Detours(budget, results)
    for origin in (each for each in wrong if each.is_origin and each not in found):
        found.update(dict.fromkeys(detours.of(origin), ANOTHER_WAY))
    return found


def shares(pairs: Sequence[Judged], wrong_results: Collection[Judged]) -> Mapping[Judged, float]:
    """Return an estimate of each origin's share of the results' squared error."""
    flowing: dict[Judged, float] = collections.defaultdict(float)
    for judged in wrong_results:
        flowing[judged] += min(judged.measured.error, 1) ** 2
    total, found = sum(flowing.values()) or 1, {}
    for judged in reversed(pairs):
        share = flowing.pop(judged, 0.0)
        weights = {each: min(level, 1e30) ** 2 or 1e-300 for each, level in judged.sources if each.is_tainted}
        if judged.is_origin:
            inherited = max((level for each, level in judged.sources if each in weights), default=0.0)
            is_known = 0 < judged.own_error < math.inf
            own = (judged.own_error / math.hypot(judged.own_error, inherited)) ** 2 if is_known else 1.0
            found[judged], share = share * own / total, share * (1 - own)
        for source, weight in weights.items():
            flowing[source] += share * weight / sum(weights.values())
    return found


def magnifier(result: Judged) -> Judged:
    """Return the pair at which rounding grows the most on its way to a result that no operator has spoilt."""

    def growth(judged: Judged) -> float:
        return judged.measured.error / max(judged.allowed.error_before, judged.allowed.dtype.eps, 1e-300)

    path = [result]
    while path[-1].sources:
        path.append(path[-1].main_source)
    return max(path, key=growth)
