"""Finding the weights that look alike, from a few hundred elements of each in each form."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from dbgext.tensor.decode import Array
from dbgext.tensor.view import dense_strides
from dbgext.verdict.checkpoints.forms import Form, is_regrouping
from dbgext.verdict.checkpoints.weights import Match, Weight

_ELEMENTS = 256
_FEWEST_TO_CORRELATE = 32
_NEAR, _NEAR_IF_QUANTISED = 0.08, 0.65  # only to choose what is compared in full
_CORRELATED, _SCALED = 0.8, 0.98
_TIE = 1e-6
_ALWAYS_KEPT = 4


@functools.cache
def _positions(size: int) -> Array:
    return np.arange(size) if size <= _ELEMENTS else np.random.default_rng(0).integers(size, size=_ELEMENTS)


def _elements_at(weight: Weight, positions: Array) -> Array:
    tensor, found = weight.stored(), np.zeros(len(positions))
    order, strides = np.argsort(positions), dense_strides(weight.shape)
    ascending = positions[order]
    for box in tensor.tiles(in_order=True):
        start = sum(part.start * stride for part, stride in zip(box, strides))
        low, high = np.searchsorted(ascending, [start, start + math.prod(e.stop - e.start for e in box)])
        if low < high:
            found[order[low:high]] = tensor.read(box).reshape(-1)[ascending[low:high] - start].real
    return np.clip(np.nan_to_num(found, posinf=0, neginf=0), -1e100, 1e100)


def is_near(match: Match) -> bool:
    is_quantised = match.ours.is_quantised or match.theirs.is_quantised
    return match.distance <= (_NEAR_IF_QUANTISED if is_quantised else _NEAR)


def is_related(match: Match) -> bool:
    return match.form.size >= _FEWEST_TO_CORRELATE and abs(match.correlation) >= _CORRELATED


def is_as_near(match: Match, best: Match) -> bool:
    return match.distance <= 2 * best.distance + _TIE


class _Table:
    """The probes of one size, a row for each form of each weight."""

    def __init__(self, entries: Sequence[tuple[Weight, Form, Array]]) -> None:
        self.entries = entries
        self.rows: dict[Weight, list[int]] = defaultdict(list)
        for row, (weight, _, _) in enumerate(entries):
            self.rows[weight].append(row)
        self._values = np.array([values for _, _, values in entries])
        self._norms, self._spreads = np.linalg.norm(self._values, axis=1), self._values.std(axis=1)
        self._means = self._values.mean(axis=1)

    def against(self, probe: Array, rows: slice | list[int]) -> tuple[Array, Array]:
        """Return the relative distances and the correlations."""
        norm, norms, products = np.linalg.norm(probe), self._norms[rows], self._values[rows] @ probe
        with np.errstate(all="ignore"):
            distances = np.sqrt(np.maximum(norms**2 + norm**2 - 2 * products, 0)) / np.maximum(norms, norm)
            covariances = products / len(probe) - self._means[rows] * probe.mean()
            correlations = covariances / (self._spreads[rows] * probe.std())
        return np.nan_to_num(distances), np.nan_to_num(correlations, posinf=0, neginf=0)


class Probes:
    """Reads each weight once. `forms_of` gives the weight as it is first, and then its other forms."""

    def __init__(
        self,
        sides: tuple[Sequence[Weight], Sequence[Weight]],
        forms_of: Callable[[Weight], Iterable[Form]],
        progress: Callable[[str, int, int], None],
    ) -> None:
        self._ours = set(sides[0])
        self._plain: dict[Weight, Array] = {}
        entries: dict[tuple[bool, int], list[tuple[Weight, Form, Array]]] = defaultdict(list)
        for done, weight in enumerate(weights := [each for side in sides for each in side if each.size]):
            progress("pairing", done, len(weights))
            forms = list(forms_of(weight))
            origins = [form.origins(_positions(form.size)) for form in forms]
            ends = np.cumsum([len(each) for each in origins])[:-1]
            probes = np.split(_elements_at(weight, np.concatenate(origins)), ends)
            self._plain[weight], distinct = probes[0], set(probes[0].tolist())
            weight.is_constant = len(distinct) == 1
            weight.is_mask = (
                len(distinct) == 2 and 0 in distinct and weight.shape[-2:] == weight.shape[-1:] * 2
            )
            for form, probe in zip(forms, probes):
                entries[weight in self._ours, form.size].append((weight, form, probe))
        self._tables = {key: _Table(each) for key, each in entries.items()}

    def _matches(self, plain: Weight, other: Weight | None) -> Iterator[Match]:
        """Yield the other side's forms that are most like a weight as it is, or all of one weight's."""
        table = self._tables.get((plain not in self._ours, plain.size))
        if table is None:
            return
        rows = table.rows.get(other, []) if other else slice(None)
        distances, correlations = table.against(self._plain[plain], rows)
        is_kept = distances <= (math.inf if other else 2 * distances.min() + _TIE)
        is_kept[np.argsort(-np.abs(correlations))[:_ALWAYS_KEPT]] = True
        if plain.is_constant and not other:  # every form of another constant would fit
            is_kept &= np.isin(np.arange(len(is_kept)), [each[0] for each in table.rows.values()])
        for place in np.flatnonzero(is_kept).tolist():
            formed, form, _ = table.entries[rows[place] if isinstance(rows, list) else place]
            ours, theirs = (formed, plain) if formed in self._ours else (plain, formed)
            yield Match(ours, theirs, formed, form, float(distances[place]), float(correlations[place]))

    def _best(self, matches: list[Match]) -> Match:
        """Of one pair's forms."""

        def effort(match: Match) -> tuple[bool, ...]:
            form = match.form
            fits = is_regrouping(form.shape, match.plain.shape)
            return not fits, bool(form.head_size), form.is_permuted, match.formed is match.ours

        nearest = min(matches, key=lambda each: each.distance)
        if not is_near(nearest):
            # Neighbouring rows can be alike, so reordering them may fit a little better by chance.
            matches = [e for e in matches if not e.form.head_size or abs(e.correlation) > _SCALED] or matches
            nearest = max(matches, key=lambda each: abs(each.correlation))
            if not is_related(nearest):
                return min(matches, key=effort)
            return min(
                (each for each in matches if abs(each.correlation - nearest.correlation) < _TIE), key=effort
            )
        tied = [each for each in matches if each.distance <= nearest.distance + _TIE]
        best = min(tied, key=effort)
        best.is_symmetric = best.plain.is_constant or sum(each.formed is best.formed for each in tied) > 1
        return best

    def between(self, first: Weight, second: Weight) -> Match | None:
        """Return the form in which two weights of opposite sides are most alike, if any has the size."""
        if not (first.size and second.size):
            return None
        matches = [*self._matches(first, second), *self._matches(second, first)]
        return self._best(matches) if matches else None

    def alike(self, weight: Weight) -> list[Match]:
        """Return the other side's weights that have a form like this one, the nearest first."""
        by_weight: dict[Weight, list[Match]] = defaultdict(list)
        for match in self._matches(weight, None):
            by_weight[match.formed].append(match)
        return sorted(map(self._best, by_weight.values()), key=lambda each: each.distance)

    def parts_like(self, constant: Weight, used: Mapping[Weight, Sequence[Form]]) -> list[Match]:
        """Return the parts that are like a constant weight and overlap none in use, the nearest first."""
        table = self._tables.get((constant not in self._ours, constant.size))
        found = []
        for other in table.rows if table else ():
            parts = (each for each in self._matches(constant, other) if each.form.part and is_near(each))
            free = (each for each in parts if all(each.form.is_beside(one) for one in used.get(other, ())))
            found += list(free)[:1]
        for match in found:
            match.is_symmetric = True
        return sorted(found, key=lambda each: each.distance)
