"""Weights that differ, told from the few numbers that a run keeps of each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.tensor.dtypes import GGML_BLOCKS
from dbgext.tensor.view import shape_text
from dbgext.verdict.result import Reason
from dbgext.verdict.side import dtype_of, size_of

_LEAST_DISTANCE = 1e-6  # the projections are kept to eight digits
_SAME_NORM = 1e-5
_SAME_SHORTFALL = 1e-4
_MOST_SUMMED = 16  # with more weights, some two of them would fit a shortfall by chance
_QUANTISED = frozenset(each.name for each in GGML_BLOCKS)


class Difference(NamedTuple):
    record: Record
    distance: float  # about the relative L2 error
    reason: Reason


def _distance(ours: Input, theirs: Input, is_transposed: bool = False, factor: float = 1.0) -> float:
    half = len(theirs.projections) // 2
    wanted = theirs.projections[half:] + theirs.projections[:half] if is_transposed else theirs.projections
    if not (wanted and len(wanted) == len(ours.projections) and theirs.norm):
        return math.inf
    gaps = [one - factor * other for one, other in zip(ours.projections, wanted)]
    return math.hypot(*gaps) / math.sqrt(len(gaps)) / theirs.norm / abs(factor)


def _rounding(ours: Input, theirs: Input, narrowest: float) -> float:
    """Rounding to a type moves a weight by a fifth of its epsilon, and this estimate is good to a half."""
    return max(dtype_of(ours).eps / 2, dtype_of(theirs).eps / 2, narrowest / 2, _LEAST_DISTANCE)


def _how(ours: Input, theirs: Input, bar: float, is_one_runtime: bool) -> tuple[float, str] | None:
    """How a weight differs, or None if it does not, or if a runtime's own layout may be all that differs."""
    if (ours.hash and ours.hash == theirs.hash) or ours.norm is None or theirs.norm is None:
        return None
    shapes = [squeezed(each.shape or ()) for each in (ours, theirs)]
    is_aligned = shapes[0] == shapes[1] and (ours.shape or (1,))[0] == (theirs.shape or (1,))[0]
    may_transpose = len(shapes[0]) == 2 and shapes[0] == shapes[1][::-1]
    direct = _distance(ours, theirs) if is_aligned else math.inf
    transposed = _distance(ours, theirs, is_transposed=True) if may_transpose else math.inf
    nearest = direct if is_one_runtime else min(direct, transposed)
    if nearest <= bar or (not theirs.norm and not ours.norm):
        return None
    if transposed <= bar:
        return 1.0, "is the reference's, transposed"
    ratio = ours.norm / theirs.norm if theirs.norm else math.inf
    if abs(ratio - 1) <= max(bar, _SAME_NORM) and nearest > 30 * bar:
        has_same_ends = all(
            math.isclose(a or 0, b or 0, rel_tol=4 * bar)
            for a, b in ((ours.min, theirs.min), (ours.max, theirs.max))
        )
        if has_same_ends and abs((ours.mean or 0) - (theirs.mean or 0)) <= bar * theirs.norm / math.sqrt(
            size_of(theirs)
        ):
            return (
                (min(nearest, 1.0), "has the reference's values in another order")
                if is_one_runtime and is_aligned
                else None
            )
    if not ratio:
        return 1.0, "is all zeros"
    if ours.dtype in _QUANTISED and ours.dtype != theirs.dtype and abs(ratio - 1) < 0.1:
        return min(nearest, 1.0), f"is quantised to {ours.dtype}; give a healthy run of that type as --noise"
    for factor in (ratio, -ratio) if ratio < math.inf else ():
        if min(_distance(ours, theirs, flag, factor) for flag in (False, True)) <= bar:
            return abs(factor - 1), f"is {factor:.5g} times the reference's"
    if nearest < math.inf:
        return (
            nearest,
            f"differs from the reference's by about {nearest:.1g}"
            if nearest < 0.7
            else "is unrelated to the reference's",
        )
    return abs(ratio - 1), f"has a norm of {ours.norm:.6g}, and {theirs.norm:.6g} in the reference"


def _label(weight: Input) -> str:
    role = "weight" if weight.is_weight else "input"
    return f"its {role} {weight.name or weight.parameter or shape_text(weight.shape or ())}".removesuffix(
        " weight" * (weight.name is None)
    )


def differences(
    ours: Sequence[tuple[Record, Input]],
    theirs: Sequence[tuple[Record, Input]],
    is_one_operator: bool,
    narrowest: float,
) -> Iterator[Difference]:
    """`narrowest` is the epsilon of a type that the weights may have passed through."""
    offers = [weight for _, weight in theirs if size_of(weight) > 1]
    wanted = [(record, weight) for record, weight in ours if size_of(weight) > 1]
    have_as_many = sorted(size_of(each) for _, each in wanted) == sorted(map(size_of, offers))
    if not (is_one_operator or have_as_many):  # constants may have been folded into each other
        return
    for record, weight in wanted:
        partners = [
            each
            for each in offers
            if (each.slot == weight.slot if is_one_operator else size_of(each) == size_of(weight))
        ]
        found = [_how(weight, each, _rounding(weight, each, narrowest), is_one_operator) for each in partners]
        if found and None not in found:
            distance, how = min(filter(None, found))
            kind = "weights" if weight.is_weight or not is_one_operator else "input"
            yield Difference(record, distance, Reason(kind, f"{_label(weight)} {how}", weight.name))


def lacking(
    ours: Sequence[tuple[Record, Input]], theirs: Sequence[tuple[Record, Input]], elsewhere: Collection[float]
) -> Reason | None:
    """One or two weights that only the reference has. No packing changes the sum of their squares.

    `elsewhere` has the norms of all the actual run's weights, since a later operator may add a bias.
    """
    have, wanted = (
        list({each.hash or id(each): each for _, each in side if each.is_weight and each.norm}.values())
        for side in (ours, theirs)
    )

    def squares(some: Sequence[Input]) -> float:
        return sum((each.norm or 0) ** 2 for each in some)

    shortfall = squares(wanted) - squares(have)
    wanted = [
        each
        for each in wanted
        if not any(math.isclose(each.norm or 0, norm, rel_tol=_SAME_NORM) for norm in elsewhere)
    ]
    for count in (1, 2) if have and len(wanted) <= _MOST_SUMMED else ():
        for some in itertools.combinations(wanted, count):
            if math.isclose(squares(some), shortfall, rel_tol=_SAME_SHORTFALL):
                names = " and ".join(each.name or shape_text(each.shape or ()) for each in some)
                return Reason("weights", f"it lacks the reference's {names}", some[0].name)
    return None


def square_twin(
    ours: Sequence[tuple[Record, Input]], theirs: Sequence[tuple[Record, Input]]
) -> Difference | None:
    """A square matrix of both sides. If equal inputs give unrelated results, one reads it transposed."""
    for record, weight in ours:
        shape = squeezed(weight.shape or ())
        for _, other in theirs if len(shape) == 2 and shape[0] == shape[1] else ():
            bar = _rounding(weight, other, 0)
            if min(_distance(weight, other, flag) for flag in (False, True)) <= bar:
                text = f"{_label(weight)} is the reference's, but seems to be read transposed"
                return Difference(record, 1.0, Reason("weights", text, weight.name))
    return None
