"""OpenVINO's nodes. One that has no single function is computed an operation at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.operators.kernels import apply, operands_of
from dbgext.operators.reading import UnknownPart, is_float
from dbgext.runs.kinds import Kind
from dbgext.runtimes.openvino import reader
from dbgext.runtimes.openvino.kinds import kind_of
from dbgext.runtimes.openvino.steps import READERS, Between, Step, steps_of
from dbgext.tensor.decode import Array

_NEED_A_SHAPE = ("Reshape", "Squeeze", "Unsqueeze", "Concat", "Split", "VariadicSplit", "MaxPool", "AvgPool")


def _steps(case: Case) -> list[Step]:
    steps = steps_of(case.op, case.arguments, [each.slot for each in case.operator.inputs])
    for step in steps:
        if step.op not in READERS or (len(steps) > 1 and step.op in _NEED_A_SHAPE):
            raise (
                unknown() if step.op == case.op else unknown(f"replay does not know the {step.op:.40} in it")
            )
    return steps


def _results(case: Case, values: Values) -> Iterator[Array]:
    """Yield what each operation gives."""
    recorded = {each.slot: each for each in case.operator.inputs}
    arrays: dict[int | str, Array] = {slot: values[f"port{slot}"] for slot in recorded}
    for number, step in enumerate(_steps(case)):
        inputs = [
            Between(given.shape, given.dtype, is_weight=given.is_weight, min=given.min)
            if (given := recorded.get(source))
            else Between(arrays[source].shape, "float32")
            for source in step.sources
        ]
        try:
            for each, role in zip(inputs, step.read(inputs, [Between(None, "float32")])):
                each.role = role
        except UnknownPart as part:
            raise unknown(f"replay does not know the '{part.name:.40}' of its {step.op}") from None
        except (LookupError, ValueError):
            raise unknown(f"replay does not know this form of {step.op}") from None
        operands = operands_of(step, [arrays[source] for source in step.sources])
        arrays[f"#{number}"] = apply(step.function or "", operands)[0]
        yield arrays[f"#{number}"]


def _computed(case: Case, values: Values) -> list[Array]:
    results = list(_results(case, values))
    return [results[int(each[1:])] for each in case.arguments.get("results", ["#-1"])]


def computation(case: Case) -> Computation:
    if not reader.is_a_node(case.operator):
        raise unknown()
    if case.operator.function:
        vocabulary.require_understood(case, reader.read)
        return vocabulary.computation(case)
    steps, kind = _steps(case), case.operator.kind
    if len(steps) == 1:
        vocabulary.require_understood(case, reader.read)
    if not all(is_float(each.dtype) for each in case.outputs):
        raise unknown("replay does not know fused operations that give integers")
    if any(kind_of([each.op]) is Kind.DECISION for each in steps):
        raise unknown("a rounding error may flip the decision that is fused into it")
    # Its small outputs may be differences of large results that are never in memory.
    kind = Kind.MODULE if kind is not Kind.ATTENTION else kind
    return Computation(functools.partial(_computed, case), kind, knows=case.parts)
