"""Judging a step from its sketches alone, by the pairs and the errors of an earlier step that was like it."""

from __future__ import annotations

import array
import binascii
import collections
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from dbgext.numerics.causes.layout import squeezed
from dbgext.runs.graph import Result
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.sketch import stored_type
from dbgext.verdict.outcomes import name_of
from dbgext.verdict.pairing.arrangement import AS_IT_IS
from dbgext.verdict.result import Comparison, Pair
from dbgext.verdict.results.rule import Outcome, ceiling_of
from dbgext.verdict.side import Side
from dbgext.verdict.sketches import is_blind_between

RawStep = tuple[list[Any], list[Any]]  # the lines of the manifest, and of steps.jsonl

_GROWTH = 2  # a step may have so many times the error that a judged one had at the same place
_ROUNDINGS, _LEAST_BAR = 8, 1e-6  # in epsilons, and at most
_MOST_KINDS = 64
_CODES = {name: "f" if stored_type(dtype) == "<f4" else "d" for name, dtype in DTYPES.items()}


class _Place(NamedTuple):
    bar: float
    is_in_order: bool  # else only the norms can be compared
    result: Outcome | None


class Passed(NamedTuple):
    pairs: int
    results: list[Outcome]
    error: float  # the largest of any pair


def _kind_of(steps: tuple[RawStep, RawStep]) -> Hashable:
    """Return what two steps share if the same operators make the same results. Shapes may grow."""
    return tuple(
        (
            tuple([(each["name"], each["dtype"]) for each in records]),
            tuple([seq - records[0]["seq"] for line in lines for seq in line["outputs"]]),
            tuple(
                (each["kind"], each["name"], each["record"] - records[0]["seq"])
                for line in lines
                for each in line.get("results", ())
            ),
        )
        for records, lines in steps
    )


def _error(ours: Any, theirs: Any, place: _Place) -> float:
    """Return an estimate of the relative L2 error, which is infinite wherever sketches cannot tell."""
    if "sketch" not in ours or "sketch" not in theirs:
        return 0.0 if ours.get("uninitialized") and theirs.get("uninitialized") else math.inf
    shapes, kept = (ours["shape"], theirs["shape"]), squeezed if place.result else math.prod
    is_fit = shapes[0] == shapes[1] or kept(shapes[0]) == kept(shapes[1])
    if not is_fit or ours["nan"] != theirs["nan"] or ours.get("outliers") != theirs.get("outliers"):
        return math.inf
    if ours["checksum"] == theirs["checksum"] and ours["sketch"] == theirs["sketch"]:
        return 0.0
    if is_blind_between(theirs["min"] or 0, theirs["max"] or 0):
        return math.inf if place.result else 0.0
    gap = abs(ours["norm"] - theirs["norm"])
    if place.is_in_order:
        own, other = (
            array.array(_CODES[each["dtype"]], binascii.a2b_base64(each["sketch"])) for each in (ours, theirs)
        )
        gap = max(math.dist(own, other), gap)
    if not place.bar:  # integers
        return math.inf if gap or (place.is_in_order and ours["dtype"] == theirs["dtype"]) else 0.0
    return max(gap / theirs["norm"], math.ulp(1)) if theirs["norm"] else math.inf if gap else 0.0


def _bar(pair: Pair, is_a_result: bool) -> float:
    eps = max(pair.result.actual_dtype.eps, pair.result.reference_dtype.eps)
    bar = max(_GROWTH * pair.error, min(_ROUNDINGS * eps, _LEAST_BAR)) if eps else 0.0
    return min(bar, max(ceiling_of(pair.allowed.dtype), pair.error)) if is_a_result and pair.allowed else bar


def _outcome(result: Result, theirs: Side) -> Outcome:
    return Outcome(result.kind, name_of(result, theirs), result.step, True)


class RepeatedSteps:
    def __init__(self) -> None:
        self._places: dict[Hashable, dict[tuple[int, int], _Place]] = {}  # by kind, and by line in each run

    def learn(self, judged: Comparison, steps: dict[int, tuple[RawStep, RawStep]]) -> None:
        """Take the pairs of some steps that have been judged in full, and found the same."""
        _, theirs = judged.sides[None]
        results = {each.record: _outcome(each, theirs) for each in theirs.results}
        pairs = collections.defaultdict(list)
        for pair in (each for each in judged.pairs if each.same):
            pairs[pair.reference_record.step].append(pair)
        for step, raw in steps.items():
            starts, found = [records[0]["seq"] for records, _ in raw], {}
            for pair in pairs[step]:
                own, other = pair.actual_record, pair.reference_record
                place = _Place(
                    _bar(pair, other.seq in results), pair.arrangement == AS_IT_IS, results.get(other.seq)
                )
                is_part = pair.arrangement is None or pair.arrangement.is_part
                if own.step != step or is_part or (place.result and not place.is_in_order):
                    break
                found[own.seq - starts[0], other.seq - starts[1]] = place
            else:
                self._keep(_kind_of(raw), found)

    def _keep(self, kind: Hashable, found: dict[tuple[int, int], _Place]) -> None:
        if any(each.result for each in found.values()):
            known = self._places.pop(kind, {})
            for lines, place in found.items():
                known[lines] = place._replace(bar=max(place.bar, known.get(lines, place).bar))
            self._places[kind] = known
            if len(self._places) > _MOST_KINDS:
                del self._places[next(iter(self._places))]

    def judge(self, step: int, raw: tuple[RawStep, RawStep]) -> Passed | None:
        """Return None unless the step is like one that was judged, and nowhere much further off."""
        if (places := self._places.get(_kind_of(raw))) is None:
            return None
        (ours, _), (theirs, _) = raw
        results, largest = [], 0.0
        for (own, other), place in places.items():
            if not (error := _error(ours[own], theirs[other], place)) <= place.bar:
                return None
            largest = max(largest, error)
            if place.result:
                results.append(
                    place.result._replace(step=step, error=error, allowed=place.bar, tensor=ours[own]["name"])
                )
        return Passed(len(places), results, largest)
