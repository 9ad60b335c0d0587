"""Proposal: the --in and --out flags that would have given the tensors of all the calls of a function."""

from __future__ import annotations

import itertools
import math
import operator
import shlex
from collections.abc import Iterator, Mapping

from dbgext.debugger.hooks.returned import RETURN
from dbgext.debugger.hooks.sizes import Formula, cost_of, formula_text, formulas_for, value_of_formula
from dbgext.debugger.hooks.used_tensors import UsedTensor

_MOST_SAMPLES = 64
_MOST_CHOICES = 8
_CONSTANT = 3.5  # the cost of a bare number, which is likelier than a long formula

_Sample = tuple[UsedTensor, Mapping[str, int]]


def _offset(tensor: UsedTensor) -> int:
    assert tensor.variable
    return tensor.variable.items_before(tensor.view.address)


def _choices(number: int, sizes: Mapping[str, int], samples: list[_Sample]) -> list[Formula]:
    """A variable plus 1 is a coincidence unless it counts, as a position does."""
    fixed = {f"{name}+1" for name in sizes if all(each.get(name) == sizes[name] for _, each in samples)}
    likely = [each for each in formulas_for(number, sizes) if fixed.isdisjoint(each)]
    return [*likely[:_MOST_CHOICES], (str(number),)]


def _is_merged_from(seen: tuple[int, ...], shape: list[int]) -> bool:
    """Return whether a shape is another, or that one with some neighbouring axes merged."""
    cuts, all_cuts = ({*itertools.accumulate(each, operator.mul, initial=1)} for each in (seen, shape))
    return cuts <= all_cuts and max(cuts) == math.prod(shape)


def _fitting(numbers: list[int], samples: list[_Sample]) -> Iterator[Formula]:
    """Yield the formulas that give each call's number."""
    largest = max(range(len(numbers)), key=numbers.__getitem__)
    for formula in _choices(numbers[largest], samples[largest][1], samples):
        if all(value_of_formula(formula, sizes) == number for number, (_, sizes) in zip(numbers, samples)):
            yield formula


def _shape(samples: list[_Sample]) -> list[Formula] | None:
    """A call whose loops were too short to show an axis has it merged with a neighbour."""
    best, best_sizes = max(samples, key=lambda each: (len(each[0].view.shape), each[0].view.size))

    def fits(formulas: tuple[Formula, ...]) -> bool:
        shapes = ([value_of_formula(each, sizes) for each in formulas] for _, sizes in samples)
        return all(_is_merged_from(tensor.view.shape, shape) for shape, (tensor, _) in zip(shapes, samples))

    def cost(formulas: tuple[Formula, ...]) -> float:
        reused = sum(map(len, formulas)) - len(set(itertools.chain(*formulas)))
        return (
            sum(_CONSTANT if "".join(each).isdigit() else cost_of(each) for each in formulas) + 0.1 * reused
        )

    ordered = sorted(
        itertools.product(*(_choices(size, best_sizes, samples) for size in best.view.shape)), key=cost
    )
    return next((list(each) for each in ordered if fits(each)), None)


def _flags(samples: list[_Sample]) -> list[str] | None:
    tensor = samples[0][0]
    if any(each.name is None or each.is_scattered for each, _ in samples):
        return None
    words = ["--out" if tensor.is_output else "--in", tensor.name or ""]
    if tensor.is_whole:
        return words if all(each.is_whole for each, _ in samples) else None
    if any(offsets := [_offset(each) for each, _ in samples]):
        if (offset := next(_fitting(offsets, samples), None)) is None:
            return None
        words[1] += f"+{formula_text(offset)}"
    if (shape := _shape(samples)) is None:
        return None
    words += ["--shape", ",".join(map(formula_text, shape))]
    if strided := [each for each in samples if not each[0].view.is_dense]:
        if (row := next(_fitting([each.view.strides[-2] for each, _ in strided], strided), None)) is None:
            return None
        strides = [sum(shape[axis + 1 : -1], row) for axis in range(len(shape) - 1)]
        words += ["--strides", ",".join([*map(formula_text, strides), "1"])]
    assert tensor.variable
    return words + ["--dtype", tensor.view.dtype.name] * (tensor.variable.dtype != tensor.view.dtype)


class Proposal:
    def __init__(self, location: str) -> None:
        self._location = location
        self._returned: list[str] = []
        self._calls: dict[
            object, tuple[list[UsedTensor], Mapping[str, int]]
        ] = {}  # one for each set of sizes

    def add(self, tensors: list[UsedTensor], sizes: Mapping[str, int], returns_numbers: bool) -> None:
        self._returned = ["--out", RETURN] * returns_numbers
        key = tuple(sizes.items()), tuple((each.name, each.is_output, each.view.shape) for each in tensors)
        if len(self._calls) < _MOST_SAMPLES:
            self._calls.setdefault(key, (tensors, sizes))

    def line(self) -> str | None:
        """Return a line for --at-file. Where no flags fit every call, it has none, and a comment instead."""
        if not self._calls:
            return None
        samples: dict[tuple[bool, object], list[_Sample]] = {}
        for tensors, sizes in self._calls.values():
            for place, each in enumerate(tensors):
                samples.setdefault((each.is_output, each.name or place), []).append((each, sizes))
        flags = {
            key: _flags(each) if len(each) == len(self._calls) else None for key, each in samples.items()
        }
        inputs, outputs = ([each for key, each in flags.items() if key[0] == role] for role in (False, True))
        if None in outputs or not (outputs or self._returned):
            return f"--at {shlex.quote(self._location)}  # no flags fit every call, so it is left to dbgext"
        words = itertools.chain(["--at", self._location], *filter(None, [*inputs, self._returned, *outputs]))
        left_out = [name for (_, name), each in flags.items() if each is None and isinstance(name, str)]
        return shlex.join(words) + f"  # no flags fit {', '.join(left_out)} in every call" * bool(left_out)
