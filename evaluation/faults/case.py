"""One pair of runs, what is true of it, and how dbgext and two fixed rules fare on it."""

from dataclasses import dataclass
from typing import Callable, Optional

import numpy as np

import dbgext


@dataclass
class Case:
    label: str
    group: str  # a row of the score table
    actual: object  # a path or a Run
    reference: object
    is_culprit: Optional[Callable] = None  # tells the faulty operator's record; None for a healthy pair
    causes: tuple = ()  # the right answers; "unknown" is never wrong


@dataclass
class Outcome:
    case: Case
    right: dict  # for each judge: did it name the culprit first, or stay quiet on a healthy pair?
    cause: Optional[str]
    summary: str


def _allclose(actual, reference):
    return np.allclose(actual, reference, rtol=1e-3, atol=1e-5)


def _cosine(actual, reference):
    finite = ~(np.isinf(actual) & (actual == reference))
    actual, reference = actual[finite], reference[finite]
    lengths = np.linalg.norm(actual) * np.linalg.norm(reference)
    return np.array_equal(actual, reference) or actual @ reference / lengths >= 0.99


BASELINES = {"allclose": _allclose, "cosine 0.99": _cosine}
JUDGES = ("dbgext", *BASELINES)


def _first_failure(pairs, passes):
    """The fixed rules get dbgext's pairing for free, which no tool that applies them has."""
    for pair in pairs:
        actual, reference = (side.read().astype("f8") for side in pair.open())
        with np.errstate(all="ignore"):
            if actual.shape != reference.shape or not passes(actual.ravel(), reference.ravel()):
                return pair
    return None


def score(case, baselines=True):
    result = dbgext.compare(case.actual, case.reference)

    def is_right(first):
        if case.is_culprit is None:
            return first is None
        return first is not None and case.is_culprit(first.actual_record)

    right = {"dbgext": is_right(result.first) and result.same == (case.is_culprit is None)}
    if baselines:
        judged = [pair for pair in result.pairs if pair.actual_record.role == "output" or pair.op == "input"]
        right.update({name: is_right(_first_failure(judged, rule)) for name, rule in BASELINES.items()})
    return Outcome(case, right, result.first and result.first.cause, f"{case.label}: {result!r}")
