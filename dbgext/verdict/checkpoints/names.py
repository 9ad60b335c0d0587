"""What the names of weights say: their layer, their part in it, and which name goes with which."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dbgext.verdict.checkpoints.weights import Match, Weight

_MOST_PREFIX_WORDS = 3
_MOST_LAYERS = 256
# Within each group, no converter renames one role to another.
ROLES = (("query", "key", "value"), ("gate", "up", "down"), ("weight", "bias"), ("mean", "variance"))
_SPELLINGS = {
    "query": "q wq", "key": "k wk", "value": "v wv", "out": "o wo output", "variance": "var",
    "weight": "gamma kernel", "bias": "beta", "norm": "ln layernorm rmsnorm bn batchnorm",
    "attention": "attn att", "mlp": "ffn ff", "embedding": "embed embeddings embd emb wte",
}  # fmt: skip
_USUAL_WORDS = {word: usual for usual, words in _SPELLINGS.items() for word in words.split()}


class Place(NamedTuple):
    family: str  # the name with "#" for its first number
    layer: int | None  # that number


@functools.lru_cache(maxsize=1 << 16)
def _place_in(name: str) -> Place:
    number = re.search(r"[0-9]{1,9}", name)
    return Place(name.replace(number[0], "#", 1), int(number[0])) if number else Place(name, None)


def place_of(weight: Weight) -> Place:
    return _place_in(weight.place)


@functools.lru_cache(maxsize=1 << 16)
def _words(name: str) -> frozenset[str]:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return frozenset(_USUAL_WORDS.get(each, each) for each in words)


def words_of(weight: Weight) -> frozenset[str]:
    """Return the words of a weight's name, each in its usual spelling."""
    return _words(weight.place)


def _roles(weight: Weight, group: Sequence[str]) -> list[str]:
    return [role for role in group if role in words_of(weight)]


def attention_role(match: Match) -> str | None:
    roles = _roles(match.theirs, ROLES[0]) or _roles(match.ours, ROLES[0])
    return roles[0] if len(roles) == 1 else None


def rank_in_fused_name(match: Match) -> int | None:
    """Return a part's place in the order that a name such as `qkv` or `gate_up` spells."""
    for spelling, group in ((r"qkv|query_key_value", ROLES[0]), (r"gate_up", ROLES[1])):
        if re.search(spelling, match.formed.place.lower()) and len(roles := _roles(match.plain, group)) == 1:
            return group.index(roles[0])
    return None


def clashing_roles(ours: Weight, theirs: Weight) -> tuple[str, str] | None:
    for group in ROLES:
        first, second = _roles(ours, group), _roles(theirs, group)
        if len(first) == len(second) == 1 and first != second:
            return first[0], second[0]
    return None


def layer_of(weight: Weight, shift: int = 0) -> int | None:
    layer = place_of(weight).layer
    return None if layer is None else layer + shift


def likeness(ours: Weight, theirs: Weight, shift: int) -> tuple[bool, bool, int]:
    """Return what is larger for names that are more alike. Our layers' numbers are `shift` higher."""
    is_same_layer = place_of(ours).layer == layer_of(theirs, shift)
    return not clashing_roles(ours, theirs), is_same_layer, len(words_of(ours) & words_of(theirs))


def namesakes(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[Weight, Weight]:
    """Return our weight for each of theirs that has its name, but for a prefix such as `module.`."""

    def endings(side: Sequence[Weight]) -> Iterable[tuple[str, str, Weight]]:
        places = Counter(each.place for each in side)
        for weight in (each for each in side if each.place and places[each.place] == 1):
            words = weight.place.split(".")
            for count in range(min(_MOST_PREFIX_WORDS + 1, max(len(words) - 1, 1))):
                if not re.search("[0-9]", prefix := ".".join(words[:count])):
                    yield prefix, ".".join(words[count:]), weight

    by_ending = defaultdict(list)
    for prefix, ending, weight in endings(ours):
        by_ending[ending].append((prefix, weight))
    by_prefixes: dict[tuple[str, str], dict[Weight, Weight]] = defaultdict(dict)
    for prefix, ending, weight in endings(theirs):
        for our_prefix, other in by_ending.get(ending, ()):
            by_prefixes[our_prefix, prefix][weight] = other
    found = by_prefixes.pop(("", ""), {})
    if found or not by_prefixes:
        return found
    *others, most = sorted(by_prefixes.values(), key=len)
    is_clear = all(len(each) < len(most) or each == most for each in others)
    learned = min(sum(not each.is_incidental for each in side) for side in (ours, theirs))
    return most if is_clear and 2 * len(most) > learned else {}


def by_gguf_names(ours: Sequence[Weight], theirs: Sequence[Weight]) -> dict[Weight, Weight]:
    """Return our weight for each of theirs, as the gguf package's table of names has them."""
    architectures = [side[0].run.info.get("architecture") if side else None for side in (ours, theirs)]
    if all(architectures) or not any(architectures):
        return {}
    import gguf

    converted, originals = (ours, theirs) if architectures[0] else (theirs, ours)
    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if (number := known.get(architectures[0] or architectures[1])) not in gguf.MODEL_TENSORS:
        return {}
    table = gguf.get_tensor_name_map(number, min(len(converted), _MOST_LAYERS))
    by_name, sources = {each.name: each for each in converted}, defaultdict(list)
    for weight in originals:
        if target := by_name.get(table.get_name(weight.name, try_suffixes=(".weight", ".bias"))):
            sources[target].append(weight)
    pairs = [(target, some[0]) for target, some in sources.items() if len(some) == 1]
    return {other: one for one, other in pairs} if converted is ours else dict(pairs)


def _families(side: Iterable[Weight]) -> dict[str, dict[int, Weight]]:
    found: dict[str, dict[int, Weight]] = defaultdict(dict)
    for weight in side:
        if (place := place_of(weight)).layer is not None and not weight.is_incidental:
            found[place.family][place.layer] = weight
    return found


def usual_shift(layers: Sequence[tuple[int | None, int | None]]) -> int:
    """Return what is added to most first numbers to give the second, or else 0."""
    shifts = Counter(second - first for first, second in layers if first is not None and second is not None)
    return next((shift for shift, count in shifts.items() if 2 * count > sum(shifts.values())), 0)


def _numbering(
    seen: list[tuple[int, int]], sources: set[int], targets: set[int], shift: int
) -> dict[int, int]:
    """Return each source's layer among the targets, if one rule gives it. `shift` is the whole model's."""
    rules = [{each: each + step for each in sources} for step in (shift, 0, usual_shift(seen))]
    if exact := [rule for rule in rules if set(rule.values()) == targets]:
        return exact[0]
    rules += [dict(zip(sorted(sources), sorted(targets)))] * (len(sources) == len(targets))
    votes = [sum(rule[source] == target for source, target in seen) for rule in rules]
    if votes[0] == len(seen) or 2 * max(votes) > max(len(seen), 2):
        return rules[votes.index(max(votes))]
    return {}


def by_pattern(
    matches: Iterable[tuple[Weight, Weight]], sources: Sequence[Weight], targets: Sequence[Weight]
) -> dict[Weight, Weight | None]:
    """Return the target that each source should have, as the (source, target) pairs of its family show.

    It is None where the pattern gives a name that does not exist.
    """
    seen: dict[str, dict[str, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
    learned = ((one, other) for one, other in matches if not (one.is_incidental or other.is_incidental))
    for source, target in ((place_of(one), place_of(other)) for one, other in learned):
        if source.layer is not None and target.layer is not None:
            seen[source.family][target.family].append((source.layer, target.layer))
    source_families, target_families = _families(sources), _families(targets)
    shift = usual_shift([pair for votes in seen.values() for layers in votes.values() for pair in layers])
    expected = {}
    for family, votes in seen.items():
        winner, layers = max(votes.items(), key=lambda item: len(item[1]))
        if 2 * len(layers) > sum(map(len, votes.values())):
            members, counterparts = source_families[family], target_families[winner]
            for layer, other in _numbering(layers, set(members), set(counterparts), shift).items():
                expected[members[layer]] = counterparts.get(other)
    return expected
