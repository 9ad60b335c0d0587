"""Arguments that differ between two operators that do the same."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dbgext.operators import LAYOUT_ARGUMENTS
from dbgext.operators.functions import is_placeholder
from dbgext.runs.record import Record
from dbgext.verdict.blame.replaying import Edit
from dbgext.verdict.blame.stretches import Half, Stretch
from dbgext.verdict.pairing.probing import MASKED
from dbgext.verdict.side import Side, dtype_of, share_a_runtime, size_of

# They say where a result is kept or which library makes it, and not what it is.
_PLUMBING = frozenset(
    {"dtype", "device", "layout", "memory_format", "pin_memory", "non_blocking", "copy", "cudnn_enable",
     "cudnn_enabled", "generator", "opset", "domain", "to"}
)  # fmt: skip
_DIGITS = 1e-6  # a float argument may have been kept in float32


class Difference(NamedTuple):
    ours: Record
    theirs: Record
    name: str
    actual: Any
    reference: Any

    @property
    def is_smooth(self) -> bool:
        """Whether its effect can be as small as rounding, unlike that of another axis or stride."""
        values = self.actual, self.reference
        return all(map(is_number, values)) and any(isinstance(each, float) for each in values)

    @property
    def text(self) -> str:
        name = "its constant" if self.name == "constant" else self.name
        place, actual, reference = _innermost(self.actual, self.reference)
        return f"{name}{place} is {value_text(actual)}, and {value_text(reference)} in the reference"


def _innermost(one: Any, other: Any) -> tuple[str, Any, Any]:
    """Return where two lists of fused operations differ, if in one place only, and the values there."""
    parts = {}
    if isinstance(one, dict) and isinstance(other, dict):
        parts = {f".{key}": (one.get(key), other.get(key)) for key in {**one, **other}}
    elif isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        parts = {f"[{n}]": pair for n, pair in enumerate(zip(one, other)) if isinstance(pair[0], dict)}
    places = [place for place, pair in parts.items() if pair[0] != pair[1]]
    if len(places) != 1:
        return "", one, other
    place, one, other = _innermost(*parts[places[0]])
    return places[0] + place, one, other


def is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def value_text(value: Any) -> str:
    if isinstance(value, float):
        digits, _, exponent = f"{value:.6e}".partition("e")
        is_round = digits.rstrip("0").endswith(".") and not -3 < int(exponent) < 5
        return f"{digits.rstrip('0.')}e{int(exponent)}" if is_round else f"{value:.7g}"
    return "not set" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def are_equal(one: Any, other: Any, precision: float = _DIGITS) -> bool:
    one, other = (float(each) if each in ("inf", "-inf") else each for each in (one, other))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(are_equal(*each, precision) for each in zip(one, other))
    if isinstance(one, (int, float)) and isinstance(other, (int, float)):
        is_float = isinstance(one, float) or isinstance(other, float)
        is_close = math.isclose(one, other, rel_tol=max(precision, _DIGITS) * is_float)
        return is_close or max(one, other) < MASKED
    return bool(one == other)


def own_arguments(side: Side, record: Record) -> dict[str, Any]:
    """Return those that the runtime names, with the numbers that were passed as tensors."""
    operator = side.operator(record)
    given = operator.arguments if operator else {}
    arguments = {name: each for name, each in given.items() if name not in _PLUMBING}
    scalars = [each for each in side.outside(record) if size_of(each) == 1 and each.min is not None]
    return {**{each.parameter or f"input {each.slot}": each.min for each in scalars}, **arguments}


def normalized(side: Side, record: Record) -> dict[str, Any]:
    """Return the arguments that say what is computed, in the vocabulary's words if it knows the operator."""
    operator = side.operator(record)
    if operator is None or operator.function is None:
        return own_arguments(side, record)
    return {name: each for name, each in operator.normalized.items() if name not in LAYOUT_ARGUMENTS}


def is_one_operator(ours: Side, theirs: Side, one: Record, other: Record) -> bool:
    return share_a_runtime(ours, theirs) and one.op == other.op


def own_differences(
    ours: Side, theirs: Side, one: Record, other: Record, precision: float = 0.0
) -> Iterator[Difference]:
    first, second = own_arguments(ours, one), own_arguments(theirs, other)
    for name in (each for each in first if each in second):
        values = first[name], second[name]
        if not (any(map(is_placeholder, values)) or are_equal(*values, precision)):
            yield Difference(one, other, name, *values)


def uncompared(ours: Side, theirs: Side, one: Record, other: Record) -> list[str]:
    """Return the arguments that were not read, or that only one of two like operators has."""
    if (ours.function(one) and theirs.function(other)) or not is_one_operator(ours, theirs, one, other):
        return []
    first, second = own_arguments(ours, one), own_arguments(theirs, other)
    unread = {name for each in (first, second) for name, value in each.items() if is_placeholder(value)}
    return sorted(unread | first.keys() ^ second.keys())


def differences(
    ours: Side, theirs: Side, one: Record, other: Record, eps: float = 0.0
) -> Iterator[Difference]:
    """`eps` is that of a type that the model's constants may have been converted to."""
    functions = ours.function(one), theirs.function(other)
    first, second = normalized(ours, one), normalized(theirs, other)
    precision = max(eps / 2, *(dtype_of(each).eps / 2 for each in (one, other)))
    if None not in functions:
        names = [*first, *(name for name in second if name not in first)]
    elif is_one_operator(ours, theirs, one, other):
        yield from own_differences(ours, theirs, one, other, precision)
        return
    else:  # only a float under the same name is likely to mean the same
        names = [name for name in first if type(first[name]) is type(second.get(name)) is float]
    if dtype_of(one).eps and dtype_of(other).eps:  # a conversion to a float only rounds
        names = [name for name in names if name != "to"]
    for name in names:
        if not are_equal(first.get(name), second.get(name), precision):
            yield Difference(one, other, name, first.get(name), second.get(name))


def counterparts(stretch: Stretch) -> list[tuple[Record, Record]]:
    """Return the operators that do the same: those that each half has once, and the two ends."""

    def by_function(half: Half) -> dict[str, list[Record]]:
        found = collections.defaultdict(list)
        for record in half.records:
            if record is half.records[0] or half.side.computes(record):
                found[half.function(record)].append(record)
        return found

    ours, theirs = by_function(stretch.ours), by_function(stretch.theirs)
    names = (name for name in ours if len(ours[name]) == len(theirs.get(name, ())) == 1)
    pairs = [(ours[name][0], theirs[name][0]) for name in names]
    (one, *_), (other, *_) = stretch.ours.records, stretch.theirs.records
    sides = stretch.ours.side, stretch.theirs.side
    functions = sides[0].function(one), sides[1].function(other)
    is_alike = functions[0] == functions[1] or None in functions
    is_alike = is_one_operator(*sides, one, other) or (
        is_alike and sides[0].kind(one) is sides[1].kind(other)
    )
    if is_alike and not any(each is one for each, _ in pairs):
        pairs.append((one, other))
    return pairs


def of_stretch(stretch: Stretch, eps: float) -> list[Difference]:
    sides = stretch.ours.side, stretch.theirs.side
    return [each for pair in counterparts(stretch) for each in differences(*sides, *pair, eps)]


def edit_for(theirs: Side, some: Sequence[Difference]) -> Edit:
    """Return the edit that gives one of the reference's operators the actual run's arguments."""
    operator = theirs.operator(some[0].theirs)
    assert operator
    arguments = {**operator.normalized, **{each.name: each.actual for each in some}}
    changed = replace(operator, normalized={key: each for key, each in arguments.items() if each is not None})
    return Edit({some[0].theirs.seq: changed})
