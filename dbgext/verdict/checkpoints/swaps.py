"""Which weights could have changed places unseen: they have one shape, and only their values pair them."""

from __future__ import annotations

import itertools
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from dbgext.verdict.checkpoints.forms import Shape, squeezed
from dbgext.verdict.checkpoints.names import ROLES, words_of
from dbgext.verdict.checkpoints.weights import Match, Weight

Swap = tuple[Match, Match]
Words = tuple[frozenset[str], frozenset[str]]  # of our name, and of theirs

# Other words mislead: `attention_norm` is not `post_attention_layernorm`.
_DECISIVE = frozenset({"norm", "embedding", *(role for group in ROLES for role in group)})


def _words(match: Match, weight: Weight) -> frozenset[str]:
    """A part of a fused weight gets the word for its position: Q comes first and V last."""
    words, form = words_of(weight), match.form
    if not (form.part and weight is match.formed):
        return words
    is_first = not any(part.start for part in form.box)
    is_last = all(part.stop == size for part, size in zip(form.box, form.split))
    if {"gate", "up"} <= words:
        return words - {"up" if is_first else "gate"}
    if len(words.intersection(ROLES[0])) != 1 and not words_of(match.plain).isdisjoint(ROLES[0]):
        return words.difference(ROLES[0]) | {"query" if is_first else "value" if is_last else "key"}
    return words


def _numbers(match: Match, weight: Weight, is_stack_outermost: bool) -> list[int]:
    """Layers are stacked outside the numbers in a name, and experts inside them."""
    starts = [part.start for part in match.form.box] if match.form.part and weight is match.formed else []
    numbers = [*map(int, re.findall("[0-9]{1,9}", weight.place))]
    return starts + numbers if is_stack_outermost else numbers + starts


def _are_told_apart(first: Words, second: Words) -> bool:
    """Return whether the words in which two of our names differ are those in which their partners' do."""
    own = [(one[0] - other[0], one[1] - other[1]) for one, other in ((first, second), (second, first))]
    is_decided = any((ours and ours == theirs) or ours & theirs & _DECISIVE for ours, theirs in own)
    return is_decided or all(ours & theirs for ours, theirs in own)


def _misnumbered(alike: Sequence[Match], is_stack_outermost: bool) -> list[Swap]:
    """Where names differ only in their numbers, those must rise together."""
    numbers = {
        each: [_numbers(each, weight, is_stack_outermost) for weight in (each.theirs, each.ours)]
        for each in alike
        if not each.plain.is_constant
    }
    ordered = sorted(numbers, key=numbers.__getitem__)
    neighbours = zip(ordered, ordered[1:])
    return [(one, two) for one, two in neighbours if not all(map(operator.lt, numbers[one], numbers[two]))]


def possible_swaps(matches: Sequence[Match]) -> Iterator[Swap]:
    """Yield the pairs of matches whose names do not show that each weight is in its own place."""
    by_shape: dict[tuple[bool, Shape], dict[Words, list[Match]]] = defaultdict(lambda: defaultdict(list))
    for match in matches:
        words = _words(match, match.ours), _words(match, match.theirs)
        for weight in [match.plain] if match.form.part else [match.theirs, match.ours]:
            by_shape[weight is match.ours, squeezed(weight.shape)][words].append(match)
    for by_words in by_shape.values():
        for alike in by_words.values():
            yield from min(_misnumbered(alike, False), _misnumbered(alike, True), key=len)
        for first, second in itertools.combinations(by_words, 2):
            some = by_words[first], by_words[second]
            if not (_are_told_apart(first, second) or all(e.plain.is_constant for one in some for e in one)):
                yield some[0][0], some[1][0]
