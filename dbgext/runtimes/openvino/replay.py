"""OpenVINO's nodes. One that has no single function is computed an operation at a time."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, Values, unknown
from dbgext.operators.kernels import apply, operands_of
from dbgext.operators.kernels.pointwise import dequantized
from dbgext.operators.reading import UnknownPart, is_float
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runtimes.openvino import reader
from dbgext.runtimes.openvino.kinds import kind_of
from dbgext.runtimes.openvino.steps import READERS, Between, Step, steps_of
from dbgext.tensor.decode import Array

_BUILT_ON_EXP = ("gelu", "silu", "sigmoid", "tanh", "mish", "elu")  # their formulas add 1 to a small number
_INDEX_CASTS = (("int64", "int32"), ("int32", "int64"))  # the plugin computes in 32 bits
_NEED_A_SHAPE = (
    "Broadcast",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Concat",
    "Split",
    "VariadicSplit",
    "MaxPool",
    "AvgPool",
)


def _steps(case: Case) -> list[Step]:
    if "others" in case.arguments:
        raise case.refusal_of("others")
    steps = steps_of(case.op, case.arguments, [each.slot for each in case.operator.inputs])
    for step in steps:
        if step.op not in READERS or (len(steps) > 1 and step.op in _NEED_A_SHAPE):
            raise (
                unknown() if step.op == case.op else unknown(f"replay does not know the {step.op:.40} in it")
            )
    return steps


def _results(case: Case, values: Values) -> Iterator[Array]:
    """Yield what each operation gives."""
    recorded: dict[int | str, Input] = {each.slot: each for each in case.operator.inputs}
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


def _compressed_product(case: Case) -> Computation:
    """Its weights are integer codes, with a scale and a zero point for each group of a row."""

    def compute(values: Values) -> list[Array]:
        rows = values["port1"].shape[-2]
        scales, zeros = (np.atleast_1d(values.get(name, 0)) for name in ("port3", "port4"))
        scales, zeros = (each.reshape(min(each.size, rows), -1, 1) for each in (scales, zeros))
        weights = dequantized(values["port1"].reshape(rows, scales.shape[1], -1), scales, zeros)
        return [values["port0"] @ weights.reshape(rows, -1).T + values.get("port2", 0)]

    if "int" not in (case.inputs["port1"].record.dtype or "") or not is_float(
        case.inputs["port0"].record.dtype
    ):
        raise unknown("of compressed products, replay knows only those of floats with integer weights")
    # By default it quantises its input, in groups that are at most a row.
    return Computation(
        compute,
        Kind.MATMUL,
        knows=("output_type", *(f"port{slot}" for slot in range(5))),
        quantises={"port0": case.inputs["port0"].shape[-1]},
    )


def _saturated(case: Case, values: Values) -> list[Array]:
    limits = np.iinfo(case.outputs[0].dtype or "")
    return [values["port0"].astype(np.int64).clip(limits.min, limits.max)]


def computation(case: Case) -> Computation:
    if not reader.is_a_node(case.operator):
        raise unknown()
    if case.operator.function:
        vocabulary.require_understood(case, reader.read)
        found = vocabulary.computation(case)
        is_gated = case.operator.normalized.get("activation") in _BUILT_ON_EXP
        return replace(found, kind=Kind.ACTIVATION) if is_gated else found
    if case.op == "FullyConnectedCompressed":
        return _compressed_product(case)
    if case.op == "ShapeOf":
        return Computation(
            lambda values: [np.array(values["port0"].shape)], Kind.COPY, knows=("port0", "output_type")
        )
    if case.op == "Convert" and (case.operator.inputs[0].dtype, case.outputs[0].dtype) in _INDEX_CASTS:
        return Computation(
            functools.partial(_saturated, case), Kind.CAST, knows=("port0", "destination_type")
        )
    steps = _steps(case)
    if len(steps) == 1:
        vocabulary.require_understood(case, reader.read)
    if not all(is_float(each.dtype) for each in case.outputs):
        raise unknown("replay does not know fused operations that give integers")
    if any(kind_of([each.op]) is Kind.DECISION for each in steps):
        raise unknown("a rounding error may flip the decision that is fused into it")
    # Its small outputs may be differences of large results that are never in memory.
    found = Computation(functools.partial(_computed, case), Kind.MODULE, knows=case.parts)
    has_gate = any(kind_of([each.op]) is Kind.ACTIVATION for each in steps)
    return replace(found, alternative=replace(found, kind=Kind.ACTIVATION)) if has_gate else found
