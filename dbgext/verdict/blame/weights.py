"""How the weights that a stretch reads relate to the reference's."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.operators import Input
from dbgext.runs.record import Record
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array
from dbgext.tensor.view import shape_text
from dbgext.verdict.blame.coarseness import Coarseness, coarseness_of, rounded_from
from dbgext.verdict.blame.stretches import Half, Stretch
from dbgext.verdict.measuring import CODES
from dbgext.verdict.side import Side, dtype_of, share_a_runtime, size_of
from dbgext.verdict.sketches import are_sketched, estimate

_LEAST_DISTANCE = 1e-6  # the projections are kept to eight digits
_ESTIMATE_MARGIN = 2.5  # 16 projections give a distance to within a half
_SAME_SHORTFALL = 1e-4
_MOST_SUMMED = 16  # with more weights, some two of them would fit a shortfall by chance
_SHIFTS = (1, -1, 2, -2)

_Read = tuple[Record, Input]  # a weight with its reader


class Difference(NamedTuple):
    reader: Record
    ours: Input
    distance: float  # about the relative L2 error
    text: str


def label_of(weight: Input) -> str:
    name = weight.name or weight.role or weight.parameter or shape_text(weight.shape or ())
    return f"its {'weight' if weight.is_weight else 'input'} {name}".replace("weight weight", "weight")


def _distance(ours: Input, theirs: Input, is_transposed: bool = False, factor: float = 1.0) -> float:
    """Return an estimate of the relative L2 error, which is infinite where the shapes do not allow one."""
    own, other = squeezed(ours.shape or ()), squeezed(theirs.shape or ())
    is_aligned = own == other and (ours.shape or (1,))[0] == (theirs.shape or (1,))[0]
    if is_transposed:
        is_aligned = len(own) == 2 and own == other[::-1]
    elif len(own) == 1 and own == other and not is_aligned:  # one has it as a row, and the other as a column
        is_aligned = is_transposed = True
    half = len(theirs.projections) // 2
    wanted = theirs.projections[half:] + theirs.projections[:half] if is_transposed else theirs.projections
    if not (is_aligned and wanted and len(wanted) == len(ours.projections) and theirs.norm):
        return math.inf
    gaps = [one - factor * other for one, other in zip(ours.projections, wanted)]
    return math.hypot(*gaps) / math.sqrt(len(gaps)) / theirs.norm / abs(factor)


def _is_near(ours: Array, theirs: Array, bar: float) -> bool:
    with np.errstate(all="ignore"):
        return bool(ours.size and np.linalg.norm(ours - theirs) <= bar * np.linalg.norm(theirs) > 0)


def _shift(ours: Array, theirs: Array, bar: float) -> str | None:
    for (axis, unit), shift in itertools.product(enumerate(("row", "column")[: ours.ndim]), _SHIFTS):
        first, second = (np.moveaxis(each, axis, 0) for each in (ours, theirs))
        overlap = (first[shift:], second[:-shift]) if shift > 0 else (first[:shift], second[-shift:])
        if len(first) > 2 * abs(shift) and _is_near(*overlap, bar):  # most of it must take part
            unit = "element" if ours.ndim == 1 else unit
            return f"one {unit}" if abs(shift) == 1 else f"{abs(shift)} {unit}s"
    return None


def _differs_by(distance: float) -> str:
    return f"differs from the reference's by about {float(f'{100 * distance:.1g}'):g}%"


def _large_weights(half: Half) -> list[tuple[Record, Input]]:
    return [(reader, each) for reader, each in half.weights if size_of(each) > 1 and each.norm is not None]


def _may_be_folded(ours: Half, theirs: Half) -> bool:
    """Return whether our weights may hold arithmetic that the reference does after its own."""
    operator, side = ours.side.operator(ours.records[0]), theirs.side
    fused = operator.arguments.get("post_ops") if operator else None
    if isinstance(fused, list) and len(fused) >= len(theirs.computed) > 0:  # it reaches past their half
        return True
    readers = {reader.seq for reader, _ in _large_weights(theirs)}
    by_a_number = (
        each
        for each in theirs.beyond(ours)
        if side.function(each) in ("add", "sub", "mul", "div") and each.seq not in readers
    )
    sources = (side.parents(each) for each in by_a_number)
    return any(len(one) == 1 == len(side.children(one[0])) and one[0].seq in readers for one in sources)


class Weights:
    def __init__(self, ours: Side, theirs: Side) -> None:
        self._ours, self._theirs = ours, theirs
        self._is_one_runtime = share_a_runtime(ours, theirs)
        self._coarseness: dict[str | None, Coarseness | None] = {}
        self.roundings: set[str] = set()  # our weights proved to be the reference's, rounded to these

    def _values(self, side: Side, weight: Input) -> Array | None:
        with contextlib.suppress(DbgextError):  # the projections remain
            values = side.run.kept(weight)
            return None if values is None or values.dtype.kind == "c" else values.astype(np.float64)
        return None

    def _coarseness_of(self, side: Side, weight: Input) -> Coarseness | None:
        if weight.hash is None or weight.hash not in self._coarseness:
            self._coarseness[weight.hash] = coarseness_of(weight, self._values(side, weight))
        return self._coarseness[weight.hash]

    def rounding(self, stretch: Stretch) -> Coarseness | None:
        """Return the coarsest rounding that only one run's weights have had."""

        def roundings(half: Half, other: Half) -> list[Coarseness]:
            hashes = {each.hash for _, each in other.weights}
            weights = (each for _, each in half.weights if each.is_weight and size_of(each) > 1)
            lone = (each for each in weights if each.hash not in hashes)
            return [found for each in lone if (found := self._coarseness_of(half.side, each))]

        ours, theirs = roundings(stretch.ours, stretch.theirs), roundings(stretch.theirs, stretch.ours)
        shared = {each.name for each in ours} & {each.name for each in theirs}
        return max((each for each in (*ours, *theirs) if each.name not in shared), default=None)

    @functools.cached_property
    def _names(self) -> list[dict[str | None, str | None]]:
        """The hash of each weight by its name, in each run."""
        sides = self._ours, self._theirs
        return [{each.name: each.hash for one in side.run.graph for each in one.inputs} for side in sides]

    def _may_correspond(self, ours: Input, theirs: Input) -> bool:
        """A weight that only the actual run has is no twin of one that both have."""
        is_spoken_for = theirs.name in self._names[0] and ours.name not in self._names[1]
        return size_of(ours) == size_of(theirs) and not (ours.name and theirs.name and is_spoken_for)

    def _in_another_order(
        self, ours: Input, theirs: Input, flips: tuple[bool, ...], bar: float
    ) -> str | None:
        own, other = self._values(self._ours, ours), self._values(self._theirs, theirs)
        if own is None or other is None:
            return None
        own = own.squeeze()
        for wanted in (other.squeeze().T if each else other.squeeze() for each in flips):
            if own.shape == wanted.shape and (shift := _shift(own, wanted, bar)):
                return f"is the reference's, shifted by {shift}"
        is_whole = own.size == size_of(ours) == other.size
        if is_whole and self._is_one_runtime and _is_near(np.sort(own, None), np.sort(other, None), bar):
            return "has the reference's values in another order"
        return None

    def _flips(self, ours: _Read, theirs: _Read) -> tuple[bool, ...]:
        """Return the orientations in which the reference's weight may be a healthy twin of ours."""
        operators = self._ours.operator(ours[0]), self._theirs.operator(theirs[0])
        if (
            all(each and each.function == "matmul" for each in operators)
            and ours[1].role == theirs[1].role == "weight"
        ):
            first, second = (each and "weight" in each.normalized.get("transposed", ()) for each in operators)
            return (first != second,)
        return (False,) if self._is_one_runtime else (False, True)

    def _relation(
        self, ours: Input, theirs: Input, flips: tuple[bool, ...], is_vague: bool
    ) -> tuple[float, str] | None:
        """Return how a weight differs. None if it does not, or if only a runtime's own layout may."""
        if (ours.hash == theirs.hash and False in flips) or (ours.dtype in CODES) != (theirs.dtype in CODES):
            return None
        own, other = self._coarseness_of(self._ours, ours), self._coarseness_of(self._theirs, theirs)
        if not (own or other):
            own, other = rounded_from(ours, theirs), rounded_from(theirs, ours)
        is_alike = (own and own.name) == (other and other.name) and ours.dtype == theirs.dtype
        coarsest = None if is_alike else max(filter(None, (own, other)), default=None)
        bar = max(_LEAST_DISTANCE, _ESTIMATE_MARGIN * coarsest.error if coarsest else 0)
        nearest = min(_distance(ours, theirs, each) for each in flips)
        if nearest <= bar or not (ours.norm or theirs.norm):
            self.roundings.update([own.name] if own and own is coarsest and nearest > _LEAST_DISTANCE else [])
            return None
        ratio = (ours.norm or 0) / theirs.norm if theirs.norm else math.inf
        if not ratio:
            return 1.0, "is all zeros"
        if _distance(ours, theirs, not flips[0]) <= bar:
            return 1.0, "is the reference's, transposed"
        if name := next((name for name, its in self._names[1].items() if name and its == ours.hash), None):
            return None if name == ours.name else (nearest, f"is the reference's {name}")
        for factor, flip in itertools.product((ratio, -ratio) if ratio < math.inf else (), flips):
            if _distance(ours, theirs, flip, factor) <= bar:
                return abs(factor - 1), f"is {factor:.{3 if coarsest else 5}g} times the reference's"
        if order := self._in_another_order(ours, theirs, flips, bar):
            return nearest, order
        if is_vague or (abs(ratio - 1) <= max(bar, 10 * _LEAST_DISTANCE) and not self._is_one_runtime):
            return None
        if nearest == math.inf:
            return abs(ratio - 1), f"has a norm of {ours.norm:.6g}, and {theirs.norm:.6g} in the reference"
        return nearest, _differs_by(nearest)

    def differences(self, stretch: Stretch) -> list[Difference]:
        """Return the weights that differ, the furthest first. Folded constants are left alone."""
        ours, theirs = _large_weights(stretch.ours), _large_weights(stretch.theirs)
        sizes = [sorted(size_of(each) for _, each in side) for side in (ours, theirs)]
        is_matched = sizes[0] == sizes[1] and not _may_be_folded(stretch.ours, stretch.theirs)
        is_vague = not (is_matched or self._is_one_runtime)  # one run may have folded others in
        relations: list[list[tuple[Input, tuple[float, str] | None]]] = []
        for own in ours if not is_vague or len(stretch.theirs.computed) <= 1 else ():
            offers = [each for each in theirs if self._may_correspond(own[1], each[1])]
            for key in ("name", "role", *["slot"] * self._is_one_runtime):
                wanted = getattr(own[1], key)
                offers = [
                    each for each in offers if wanted is not None and getattr(each[1], key) == wanted
                ] or offers
            relations.append(
                [
                    (each[1], self._relation(own[1], each[1], self._flips(own, each), is_vague))
                    for each in offers
                ]
            )
        taken = {id(other) for offers in relations for other, relation in offers if relation is None}
        found = [*self._wrong_scales(ours, theirs), *self._trained_apart(stretch)]
        for (reader, weight), own_relations in zip(ours, relations):
            options = [relation for other, relation in own_relations if relation and id(other) not in taken]
            is_compared = any(each.seq == weight.producer for each in stretch.ours.anchors)
            if options and all(relation for _, relation in own_relations) and not is_compared:
                distance, text = min(options)
                found.append(Difference(reader, weight, distance, f"{label_of(weight)} {text}"))
        return sorted(found, key=lambda each: -each.distance)

    def _trained_apart(self, stretch: Stretch) -> Iterator[Difference]:
        """Yield those that differ among the weights that a run knows only by the record that wrote them."""
        by_name = {each.name: each for _, each in stretch.theirs.weights if each.name}
        for reader, ours in stretch.ours.weights:
            theirs = by_name.get(ours.name or "")
            if theirs is None or None not in (ours.norm, theirs.norm):
                continue
            one, other = self._ours.run.holder(ours), self._theirs.run.holder(theirs)
            if not (one and other and are_sketched(one, other)) or one in stretch.ours.anchors:
                continue
            with contextlib.suppress(DbgextError):
                distance = estimate((self._ours.run, self._theirs.run), one, other).relative_l2
                rounding = 0 if one.dtype == other.dtype else max(dtype_of(one).eps, dtype_of(other).eps)
                if distance > max(_LEAST_DISTANCE, rounding):
                    yield Difference(reader, ours, distance, f"{label_of(ours)} {_differs_by(distance)}")

    def _wrong_scales(self, ours: list[_Read], theirs: list[_Read]) -> Iterator[Difference]:
        """Yield each scale that keeps integer weights from being the reference's."""
        for (_, codes), (_, floats) in itertools.product(ours, theirs):
            if codes.dtype not in CODES or not dtype_of(floats).eps or codes.shape != floats.shape:
                continue
            own, other = self._values(self._ours, codes), self._values(self._theirs, floats)
            rounding = self._coarseness_of(self._ours, codes)
            if own is None or other is None or rounding is None or own.ndim != 2 or not own.any(1).all():
                continue
            fitted = (own * other).sum(1) / np.square(own).sum(1)
            if not _is_near(own * fitted[:, None], other, _ESTIMATE_MARGIN * rounding.error):
                continue
            factors = [
                each
                for each in ours
                if self._ours.function(each[0]) == "mul" and size_of(each[1]) == (codes.shape or ())[0]
            ]
            for reader, scale in factors[:1]:
                values = np.asarray(self._values(self._ours, scale)).ravel()[: len(fitted)]
                if values.size == len(fitted) and _is_near(values, fitted, rounding.error):
                    self.roundings.add(rounding.name)
                elif values.size == len(fitted):
                    at = int(np.abs(values - fitted).argmax())
                    text = (
                        f"is {values[at]:.3g} at [{at}], where the reference's weights need {fitted[at]:.3g}"
                    )
                    yield Difference(reader, scale, 1.0, f"{label_of(scale)} {text}")

    def lacking(self, stretch: Stretch) -> list[Input]:
        """Return one or two weights that only the reference has. No packing changes their norm."""
        have, wanted = (
            list({each.hash: each for _, each in _large_weights(half) if each.is_weight}.values())
            for half in (stretch.ours, stretch.theirs)
        )

        def squares(weights: list[Input]) -> float:
            return sum(each.norm * each.norm for each in weights if each.norm)

        norms = {each.norm or 0 for operator in self._ours.run.graph for each in operator.inputs}
        lone = [
            each
            for each in wanted
            if not any(math.isclose(each.norm or 0, norm, rel_tol=1e-5) for norm in norms)
        ]
        shortfall = squares(wanted) - squares(have)
        are_known = all(each.norm is not None for _, each in stretch.ours.weights if each.is_weight)
        for count in (1, 2) if have and are_known else ():
            for some in map(list, itertools.combinations(lone[:_MOST_SUMMED], count)):
                if math.isclose(squares(some), shortfall, rel_tol=_SAME_SHORTFALL):
                    return some
        return []
