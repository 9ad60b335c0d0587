"""Explains a tensor's sizes by the integers that a function is given."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

Formula = tuple[str, ...]  # its factors, each a number, a variable, or a variable plus 1

_MOST_FACTORS = 4
_MOST_TRIES = 50_000  # a large struct has so many sizes that only short formulas can be tried
_MULTIPLES = (1, 2, 3, 4)  # as when query, key and value lie side by side


def _factor(text: str, sizes: Mapping[str, int]) -> int:
    return int(text) if text.isdigit() else sizes.get(text.removesuffix("+1"), 0) + text.endswith("+1")


def value_of_formula(formula: Formula, sizes: Mapping[str, int]) -> int:
    return math.prod(_factor(each, sizes) for each in formula)


def formula_text(formula: Formula) -> str:
    return "*".join(f"({each})" if "+" in each and len(formula) > 1 else each for each in formula)


@functools.lru_cache(maxsize=4096)
def _products(number: int, factors: tuple[tuple[str, int], ...], count: int) -> list[Formula]:
    if count == 0:
        return [()] * (number == 1)
    return [
        (name, *rest)
        for place, (name, value) in enumerate(factors)
        if value > 0 and number % value == 0
        for rest in _products(number // value, factors[place:], count - 1)
    ]


def cost_of(formula: Formula) -> float:
    """Return how far-fetched a formula is. Sizes are often multiples of each other, so many formulas fit."""
    oddities = sum(each.isdigit() + 3 * ("+" in each) for each in formula) + len(formula) - len(set(formula))
    return len(formula) + 0.4 * oddities


def formulas_for(number: int, sizes: Mapping[str, int]) -> list[Formula]:
    """Return the products of variables that give a number, the plainest first."""
    every = (*sizes.items(), *((f"{name}+1", value + 1) for name, value in sizes.items()))
    factors = tuple((name, value) for name, value in every if value > 0 and number % value == 0)
    found: list[Formula] = []
    for count, multiple in itertools.product(range(1, _MOST_FACTORS + 1), _MULTIPLES):
        if number % multiple == 0 and math.comb(len(factors) + count - 1, count) <= _MOST_TRIES:
            products = _products(number // multiple, factors, count)
            found += [(str(multiple), *each) if multiple > 1 else each for each in products]
    return sorted(found, key=cost_of)


def _shapes(count: int, cuts: list[int], sizes: Mapping[str, int]) -> Iterator[tuple[int, ...]]:
    """Yield the ways to cut elements into rows, and those into blocks whose sizes are single variables."""
    values = list(sizes.values())
    for rank in range(1, _MOST_FACTORS):
        for chosen in itertools.combinations(reversed(cuts), rank):
            *leading, _ = shape = tuple(
                outer // inner for outer, inner in zip((count, *chosen), (*chosen, 1))
            )
            # An unrolled loop also makes blocks, whose size may happen to be that of the outermost axis.
            is_plain = all(each in values for each in leading) and min(leading, key=values.index) == shape[0]
            if math.prod(shape) == count and (rank == 1 or is_plain):
                yield shape


def shape_of(count: int, strides: Collection[int], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Return a shape for elements that loops have gone through with these strides."""

    def cost(shape: tuple[int, ...]) -> float:
        return sum(min(map(cost_of, formulas_for(each, sizes)), default=math.inf) for each in shape)

    cuts = sorted(each for each in strides if 1 < each < count and count % each == 0)
    best = min(_shapes(count, cuts, sizes), key=lambda shape: (cost(shape), -len(shape)), default=None)
    if best is None or (cost(best) == math.inf and count in sizes.values()):
        return (count,)
    return best if cost(best) < math.inf else (count // cuts[0], cuts[0])
