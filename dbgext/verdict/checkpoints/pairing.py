"""Which weight is which: by name where names decide it, and otherwise by value."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from dbgext.runs.checkpoints import FORMAT
from dbgext.verdict.checkpoints.forms import Form, part_forms, whole_forms
from dbgext.verdict.checkpoints.names import (
    by_gguf_names,
    by_pattern,
    layer_of,
    likeness,
    namesakes,
    usual_shift,
)
from dbgext.verdict.checkpoints.probes import Probes, is_as_near, is_near, is_related
from dbgext.verdict.checkpoints.weights import Match, Weight

_FEWEST_TO_GUESS = 8  # elements; fewer are too easily alike by chance


def _sole(matches: Sequence[Match]) -> Match | None:
    """Return the nearest, if it is near and has no rival."""
    is_alone = bool(matches) and not any(is_as_near(each, matches[0]) for each in matches[1:])
    return matches[0] if is_alone and is_near(matches[0]) else None


class Pairing:
    """`agrees` compares a match in full. `mapped` has the user's own pairs, by the reference's weight."""

    def __init__(
        self,
        sides: tuple[Sequence[Weight], Sequence[Weight]],
        mapped: dict[Weight, Weight],
        agrees: Callable[[Match], bool],
        progress: Callable[[str, int, int], None],
    ) -> None:
        self._ours, self._theirs = sides
        self._agrees, self._progress = agrees, progress
        self._probes = Probes(sides, lambda weight: whole_forms(weight.shape), progress)
        self.matches: list[Match] = []
        self.misshapen: list[tuple[Weight, Weight]] = []  # ours and theirs, which differ in size
        self.misplaced: dict[Match, Weight] = {}  # a part's match, and where the names would have it
        self.shared: list[Match] = []  # one of whose weights has another match too
        self._taken: set[Weight] = set()

        self._alike: dict[Weight, list[Match]] = defaultdict(list)  # by either weight
        for match in self._all_alike():
            self._alike[match.ours].append(match)
            self._alike[match.theirs].append(match)
        by_hand = {*mapped, *mapped.values()}
        free = [[each for each in side if each not in by_hand] for side in sides]
        expected: dict[Weight, Weight | None] = {**mapped, **(by_gguf_names(*free) or namesakes(*free))}
        self._take_expected(expected)
        self.named = set(self.matches)  # those that their names alone pair
        clear = (_sole(self._alike[each]) for each in self._theirs)
        evidence = [(each.theirs, each.ours) for each in clear if each and _sole(self._alike[each.ours])]
        self.shift = usual_shift([(layer_of(theirs), layer_of(ours)) for theirs, ours in evidence])
        patterned = by_pattern(evidence, self._theirs, self._ours)
        self._take_expected(patterned)
        reserved = {*expected, *expected.values()}  # the free ones differ in size, so only parts can agree
        self._take_best(
            lambda one: reserved.isdisjoint((one.ours, one.theirs)) and is_near(one) and agrees(one)
        )
        self._take_parts()
        for theirs, ours in {**patterned, **expected}.items():
            if ours and self._are_free(ours, theirs):
                self.misshapen.append((ours, theirs))
                self._taken.update((ours, theirs))
        self._take_best(lambda each: is_learned(each) and _resembles(each))
        self._take_leftovers()
        self._share({each for each, ours in patterned.items() if ours is None})

    def _all_alike(self) -> list[Match]:
        found: dict[tuple[Weight, Weight], Match] = {}
        for weight in (*self._ours, *self._theirs):  # so the reference is the one in a form, if both do
            for match in self._probes.alike(weight):
                known = found.setdefault((match.ours, match.theirs), match)
                if known is not match and (known.form.head_size or not (is_near(known) and known.shapes_fit)):
                    found[match.ours, match.theirs] = self._probes.between(match.ours, match.theirs) or known
        return sorted(found.values(), key=lambda each: each.distance)

    def _are_free(self, *weights: Weight) -> bool:
        return self._taken.isdisjoint(weights)

    def _take(self, match: Match) -> None:
        self.matches.append(match)
        self._taken.update((match.ours, match.theirs))

    def left(self, side: Iterable[Weight]) -> list[Weight]:
        return [each for each in side if self._are_free(each)]

    def _take_expected(self, expected: dict[Weight, Weight | None]) -> None:
        for theirs, ours in expected.items():
            if ours and self._are_free(ours, theirs):
                if match := self._probes.between(ours, theirs):
                    self._take(match)
                elif not (ours.size or theirs.size):
                    self._taken.update((ours, theirs))

    def _take_best(self, is_good: Callable[[Match], bool]) -> None:
        """Among equal weights, such as norms that are all ones, the names decide."""
        candidates = [one for each in self.left(self._theirs) for one in self._alike[each]]
        candidates.sort(
            key=lambda each: (is_near(each), likeness(each.ours, each.theirs, self.shift)), reverse=True
        )
        for match in candidates:
            if self._are_free(match.ours, match.theirs) and is_good(match):
                self._take(match)

    def _take_parts(self) -> None:
        ours, theirs = (
            [one for one in self.left(each) if not one.is_incidental] for each in (self._ours, self._theirs)
        )
        if not (ours and theirs):
            return
        wanted = {
            each: {one.shape for one in other}
            for side, other in ((ours, theirs), (theirs, ours))
            for each in side
        }

        def forms_of(weight: Weight) -> Iterable[Form]:
            return (next(whole_forms(weight.shape)), *part_forms(weight.shape, wanted[weight]))

        probes = Probes((ours, theirs), forms_of, self._progress)
        for small, large in ((theirs, ours), (ours, theirs)):
            found = {each: [one for one in probes.alike(each) if one.form.part] for each in self.left(small)}
            clear = [(each, sole.formed) for each, some in found.items() if (sole := _sole(some))]
            expected = by_pattern(clear, small, large)
            used: dict[Weight, list[Form]] = defaultdict(list)
            # Constants go last, since they fit wherever a place is left.
            for weight in sorted(found, key=lambda each: each.is_constant):
                parts = probes.parts_like(weight, used) if weight.is_constant else found[weight]
                parts = [each for each in parts if _resembles(each)]
                rivals = [each for each in parts if is_as_near(each, parts[0])]
                if match := max(
                    rivals, key=lambda each: likeness(each.ours, each.theirs, self.shift), default=None
                ):
                    self._take(match)
                    used[match.formed].append(match.form)
                    if (other := expected.get(weight)) and not (other is match.formed or weight.is_constant):
                        self.misplaced[match] = other

    def _take_leftovers(self) -> None:
        """A layer's only weight of some size that is left on each side has lost all likeness."""
        groups: dict[tuple[int | None, int], tuple[list[Weight], list[Weight]]] = defaultdict(
            lambda: ([], [])
        )
        for number, side in enumerate((self._ours, self._theirs)):
            for weight in (each for each in self.left(side) if not each.is_incidental):
                groups[layer_of(weight, self.shift * number), weight.size][number].append(weight)
        for ours, theirs in groups.values():
            if len(ours) == len(theirs) == 1 and (match := self._probes.between(ours[0], theirs[0])):
                self._take(match)

    def _share(self, expected_absent: set[Weight]) -> None:
        """Tied weights may be stored once. So may any equal ones in ONNX, whose nodes can share an input."""
        is_onnx = any(each.run.info.get(FORMAT) == "onnx" for each in (*self._ours[:1], *self._theirs[:1]))
        wrong = {one for each in self.matches if not self._agrees(each) for one in (each.ours, each.theirs)}
        for weight in self.left(itertools.chain(self._theirs, self._ours)):
            may_be_tied = not (weight.is_constant or weight in expected_absent)
            fitting = (each for each in self._alike[weight] if is_near(each) and each.shapes_fit)
            equal = (e for e in fitting if wrong.isdisjoint((e.ours, e.theirs)) and self._agrees(e))
            if (is_onnx or may_be_tied) and not weight.is_incidental and (match := next(equal, None)):
                self._take(match)
                self.shared.append(match)

    def source_of(self, match: Match) -> Match | None:
        """Return the match of our weight with another of the reference's, whose values it holds."""
        others = (each for each in self._alike[match.ours] if each.theirs is not match.theirs)
        if match.ours.is_constant:
            return None
        return next((each for each in others if is_near(each) and self._agrees(each)), None)


def is_learned(match: Match) -> bool:
    return not (match.ours.is_incidental or match.theirs.is_incidental)


def _resembles(match: Match) -> bool:
    return is_related(match) or (
        is_near(match) and (match.form.size >= _FEWEST_TO_GUESS or not match.distance)
    )
