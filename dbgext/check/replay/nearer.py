"""Which of two runs is nearer the exact result of an operator on which they differ."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np

from dbgext.check.replay.backends import computation_for
from dbgext.check.replay.case import Case
from dbgext.check.replay.causes import cause_of, relative_error
from dbgext.check.replay.sample import Sample
from dbgext.check.replay.trial import tried
from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.support.errors import DbgextError
from dbgext.tensor.decode import Array

_MOST_MEMORY = 256 << 20  # which also keeps it quick
_CLEARLY = 2  # times nearer


class Output(NamedTuple):
    run: Run
    record: Record


class _Side(NamedTuple):
    exact: Array
    error: float
    cause: str | None  # if it is outside the rounding bound


def _error(values: Array, exact: Array) -> float:
    is_lost = (np.isfinite(exact) & ~np.isfinite(values)).any()
    return np.inf if is_lost else relative_error(values, exact)


def _replayed(run: Run, record: Record) -> _Side | None:
    operator = run.graph.maker(record)
    if operator is None or not operator.inputs:
        return None
    try:
        case = Case.of(run, operator, {each.seq: each for each in run})
        sample = Sample(case, computation_for(case)[1])
        sample.memory(_MOST_MEMORY)
        trial, excess = tried(sample)
        exact, values = trial.exact(record), run.load(record)
        if exact is None or exact.size != values.size:
            return None
        exact = exact.reshape(values.shape)
        return _Side(exact, _error(values, exact), cause_of(trial, excess).cause if excess else None)
    except DbgextError:
        return None


def _off_by(side: _Side) -> str:
    judgement = f"beyond rounding, cause: {side.cause}" if side.cause else "within rounding"
    return f"{side.error:.1e} ({judgement})"


def _of_both(actual: _Side, reference: _Side) -> str:
    errors = f"the actual is off by {_off_by(actual)} and the reference by {_off_by(reference)}"
    if not (actual.cause or reference.cause):
        verdict = "both kernels are right, so look at the operator's inputs, weights and arguments"
    elif actual.cause and reference.cause:
        verdict = f"the {'actual' if actual.error < reference.error else 'reference'} is nearer"
    else:
        verdict = f"the {'reference' if actual.cause else 'actual'} is nearer the exact result"
    return f"each recomputed in float64 from its own inputs, {errors}: {verdict}"


def _of_one(name: str, side: _Side, other: str, output: Output | None) -> str:
    text = f"recomputed in float64 from the {name}'s inputs, the {name} is off by {_off_by(side)}"
    if output is None or not output.record.has_values or output.record.shape != side.exact.shape:
        return text
    other_error = _error(output.run.load(output.record), side.exact)
    text += f" and the {other} by {other_error:.1e}"
    if side.error * _CLEARLY < other_error:
        return (
            f"{text}: the {name} is nearer the exact result, if the {other} had the same inputs and arguments"
        )
    return f"{text}: the {other} is nearer the exact result" if other_error * _CLEARLY < side.error else text


def nearer_side(actual: Output, reference: Output | None, is_same_layout: bool) -> str | None:
    """A sentence. None if neither run has the operator's inputs, or it is large or cannot be replayed.

    `reference` is None if the operator has no counterpart.
    """
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours, theirs = _replayed(*actual), _replayed(*reference) if reference else None
        if ours and theirs:
            return _of_both(ours, theirs)
        if ours:
            return _of_one("actual", ours, "reference", reference if is_same_layout else None)
        return _of_one("reference", theirs, "actual", actual if is_same_layout else None) if theirs else None
