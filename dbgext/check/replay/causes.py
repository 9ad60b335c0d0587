"""Why an operator is wrong. Each explanation is put to a test, and "unknown" is better than a guess."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import numpy as np

from dbgext.check.replay.bound import narrowest_type, terms_summed, typical_size
from dbgext.check.replay.case import Compute, Given, Skipped, Values
from dbgext.check.replay.sample import dtype_of, widened
from dbgext.check.replay.trial import Excess, Trial, evaluate
from dbgext.numerics.causes.suspect import UNRELATED, Diagnosis
from dbgext.numerics.pair import compare_tensors
from dbgext.runs.kinds import Kind
from dbgext.runs.record import Record
from dbgext.tensor.decode import Array
from dbgext.tensor.dtypes import DTYPES, DType
from dbgext.tensor.source import ArrayTensor, Tensor
from dbgext.tensor.view import shape_text

_SUMS = (Kind.MATMUL, Kind.CONVOLUTION, Kind.REDUCTION, Kind.POOLING, Kind.LOSS)
_FEWEST_TERMS = 16
_ILL_CONDITIONED = 8
_ONE_PASS_ERROR = 64  # times epsilon times the square of the condition number
_MOST_SPREAD = 16  # how much larger than a strided tensor its memory may be, to be rebuilt
_REARRANGED = ("layout", "channel-order")


def error_and_size(actual: Array, exact: Array) -> tuple[float, float]:
    """Return the L2 norms of the error and of the exact result, where both sides are finite."""
    kept = np.isfinite(actual) & np.isfinite(exact)
    wanted = exact[kept].astype(np.result_type(exact, np.float64))
    return float(np.linalg.norm(actual[kept] - wanted)), float(np.linalg.norm(wanted))


def relative_error(actual: Array, exact: Array) -> float:
    error, size = error_and_size(actual, exact)
    return error / size if size else math.inf if error else 0.0


def _result_of(excess: Excess, compute: Compute | None, inputs: Values) -> Array | None:
    with contextlib.suppress(Skipped, ValueError):
        found = evaluate(compute, inputs)[excess.record.slot] if compute else None
        return None if found is None else widened(np.reshape(found, excess.actual.shape))
    return None


def _explains(prediction: Array | None, excess: Excess) -> bool:
    """Whether it comes far nearer than the exact result to most of the wrong elements that it predicts."""
    if prediction is None:
        return False
    predicted = prediction.reshape(-1)[excess.places]
    left = np.abs(predicted - excess.actual.reshape(-1)[excess.places])
    is_near = (left <= np.fmax(excess.errors / 4, excess.allowed))[np.isfinite(predicted)]
    return bool(4 * is_near.size >= predicted.size and is_near.mean() > 0.75)


def _saturated(trial: Trial, excess: Excess) -> Diagnosis | None:
    if not _explains(_result_of(excess, trial.computation.saturating, trial.inputs), excess):
        return None
    return Diagnosis(
        "saturation",
        (
            "clipping each pair of 8-bit products to 16 bits gives these values, as on x86 without VNNI",
            "quantise the weights to 7 bits (reduce_range), or run on a CPU with VNNI",
        ),
    )


def _misread(values: Array, strides: tuple[int, ...]) -> Iterator[Array]:
    """What a kernel sees that takes the tensor to be dense, or its last stride to be 1."""
    if values.dtype.kind != "f" or len(strides) != values.ndim or min(strides, default=-1) < 0:
        return
    extent = sum((size - 1) * stride for size, stride in zip(values.shape, strides)) + 1
    if not 0 < extent <= _MOST_SPREAD * values.size:
        return
    memory = np.full(max(extent + values.shape[-1], values.size), np.nan)  # what lay in the gaps is not known

    def view(steps: tuple[int, ...]) -> Array:
        return np.lib.stride_tricks.as_strided(memory, values.shape, [8 * step for step in steps])

    view(strides)[...] = values
    yield memory[: values.size].reshape(values.shape)
    yield view((*strides[:-1], 1)).copy()


def _layout_of(name: str, given: Given) -> str:
    return f"input '{name}' of shape {shape_text(given.shape)} has strides {shape_text(given.strides or ())}"


def _strides_ignored(trial: Trial, excess: Excess) -> Diagnosis | None:
    strided = {name: given for name, given in trial.case.inputs.items() if given.strides}
    if not strided or trial.sample.split:
        return None
    advice = "make it contiguous before the call"
    readings = {
        name: list(_misread(trial.inputs[name], each.strides or ())) for name, each in strided.items()
    }
    groups = [[name] for name in strided] + [list(strided)] * (len(strided) > 1)
    for names in groups:
        for way, misread in zip(
            ("it were dense", "its last stride were 1"), zip(*map(readings.__getitem__, names))
        ):
            inputs = {**trial.inputs, **dict(zip(names, misread))}
            if _explains(_result_of(excess, trial.computation.compute, inputs), excess):
                layout = _layout_of(names[0], strided[names[0]])
                return Diagnosis("strides", (f"{layout}, and the kernel read it as if {way}", advice))
    result = _result_of(excess, trial.computation.with_strides, trial.inputs)
    if result is not None and (again := trial.judge(excess.record, result)) and len(again.places):
        layout = _layout_of(*next(iter(strided.items())))
        return Diagnosis("strides", (f"{layout}, with which the float64 kernel goes wrong too", advice))
    return None


def _cancelled(trial: Trial, excess: Excess) -> Diagnosis | None:
    """A formula such as E[x^2] - E[x]^2 squares the condition number."""
    if trial.computation.kind not in (Kind.NORMALIZATION, Kind.REDUCTION):
        return None
    condition = trial.condition(excess)
    expected = _ONE_PASS_ERROR * excess.bound.step * condition**2
    if condition < _ILL_CONDITIONED or relative_error(excess.actual, excess.exact) > expected:
        return None
    return Diagnosis(
        "cancellation",
        (
            f"the inputs are about {condition:,.0f} times as large as the differences that matter",
            "the error fits a formula that subtracts their squares, such as E[x^2] - E[x]^2",
            "subtract the common offset first, or use another kernel or a wider type",
        ),
    )


def _type_that_holds(values: Array, dtype: DType) -> DType:
    """A float32 result whose every value fits in 16 bits was computed in that type."""
    if dtype.name == "float32" and values.size >= _FEWEST_TERMS:
        if not (np.ascontiguousarray(values, np.float32).view(np.uint32) & 0xFFFF).any():
            return DTYPES["bfloat16"]
        if (values.astype(np.float16) == values).all():
            return DTYPES["float16"]
    return dtype


def _narrow_accumulator(trial: Trial, excess: Excess, diagnosis: Diagnosis | None) -> Diagnosis | None:
    case, computation, record = trial.case, trial.computation, excess.record
    terms = terms_summed(case, computation, record)
    if computation.kind not in _SUMS or terms < _FEWEST_TERMS or not dtype_of(record).eps:
        return None
    dtype = _type_that_holds(excess.actual, narrowest_type(case, computation, record))
    error = relative_error(excess.actual, excess.exact)
    unit = dtype.eps * max(trial.condition(excess), 1)
    if not unit / 2 < error <= unit * terms:  # less is one rounding, and more is beyond any order of adding
        return None
    is_repeated = _explains(_result_of(excess, computation.as_recorded, trial.inputs), excess)
    has_no_pattern = diagnosis is None or diagnosis.cause in ("precision", "unknown")
    if not (is_repeated or (has_no_pattern and dtype.eps > DTYPES["float32"].eps)):
        return None
    evidence = f"the error is what adding many terms one by one in {dtype} gives"
    if is_repeated:
        evidence += "; the same kernel repeats it in that type, and not in float64"
    return Diagnosis("accumulator", (evidence, "convert the input to a wider type for this operator"))


def exact_to_compare(record: Record, actual: Array, exact: Array) -> Array:
    """Return the exact result, rounded if the output is of integers, and as recorded where it is unknown."""
    if exact.dtype.kind == "f" and not dtype_of(record).eps:
        exact = np.rint(exact)
    return np.where(np.isnan(exact), actual, exact)


def pattern_of(actual: Tensor, exact: Tensor) -> Diagnosis | None:
    """Return how the error looks, as `diff` would describe it."""
    found = compare_tensors(actual, exact).diagnosis
    # Its advice is to look at the inputs, which here are the same.
    return found and Diagnosis(found.cause, tuple(line for line in found.evidence if line != UNRELATED))


def cause_of(trial: Trial, excess: Excess) -> Diagnosis:
    """Return why an operator that was replayed whole is wrong."""
    dtype, exact = dtype_of(excess.record), exact_to_compare(excess.record, excess.actual, excess.exact)
    return cause_given(
        trial, excess, pattern_of(ArrayTensor(excess.actual, dtype), ArrayTensor(exact, dtype))
    )


def cause_given(trial: Trial, excess: Excess, pattern: Diagnosis | None) -> Diagnosis:
    """Return why an operator is wrong. `pattern` is that of its whole output."""
    if found := _saturated(trial, excess) or _strides_ignored(trial, excess):
        return found
    if pattern and pattern.cause in _REARRANGED:
        return pattern
    if found := _cancelled(trial, excess) or _narrow_accumulator(trial, excess, pattern):
        return found
    worst = float(np.max(excess.errors)) / (typical_size(excess.exact) or 1)
    return pattern or Diagnosis("precision", (f"the error is at most {worst:.1e} of a typical value",))
