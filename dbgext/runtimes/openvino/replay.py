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
from dbgext.operators.reading import UnknownPart, is_float, require
from dbgext.runs.kinds import Kind
from dbgext.runs.operators import Input
from dbgext.runtimes.openvino import reader
from dbgext.runtimes.openvino.kinds import kind_of
from dbgext.runtimes.openvino.steps import READERS, Step, steps_of
from dbgext.tensor.decode import Array

_BUILT_ON_EXP = ("gelu", "silu", "sigmoid", "tanh", "mish", "elu")  # their formulas add 1 to a small number
_INTEGERS = {"int8", "uint8", "int16", "uint16", "int32", "int64"}


def _steps(case: Case) -> list[Step]:
    if "others" in case.arguments:
        raise case.refusal_of("others")
    steps = steps_of(case.op, case.arguments, [each.slot for each in case.operator.inputs])
    for step in steps:
        if step.op not in READERS:
            raise (
                unknown() if step.op == case.op else unknown(f"replay does not know the {step.op:.40} in it")
            )
    return steps


def _between(reader: Step, values: Array) -> Input:
    """Describe a result of one step that another reads. It is never in memory."""
    if values.dtype.kind == "f" and kind_of([reader.op]) is Kind.DECISION:
        raise unknown("a rounding error may flip the decision that is fused into it")
    return Input(-1, shape=values.shape, dtype="float32" if values.dtype.kind == "f" else "int32")


def _results(case: Case, values: Values) -> Iterator[Array]:
    """Yield what each operation gives."""
    recorded: dict[int | str, Input] = {each.slot: each for each in case.operator.inputs}
    arrays: dict[int | str, Array] = {slot: values[f"port{slot}"] for slot in recorded}
    for number, step in enumerate(_steps(case)):
        inputs = [
            replace(given) if (given := recorded.get(source)) else _between(step, arrays[source])
            for source in step.sources
        ]
        shape = None if case.op == "Subgraph" else case.outputs[0].shape  # post-operations keep the shape
        try:
            for each, role in zip(inputs, step.read(inputs, [Input(-1, shape=shape, dtype="float32")])):
                each.role = role
            require(shape is not None or "shape" not in (each.role for each in inputs))
        except UnknownPart as part:
            raise unknown(f"replay does not know the '{part.name:.40}' of its {step.op}") from None
        except (LookupError, ValueError):
            raise unknown(f"replay does not know this form of {step.op}") from None
        operands = operands_of(step, [arrays[source] for source in step.sources])
        result = np.asarray(apply(step.function or "", operands, [shape or ()])[0])
        arrays[f"#{number}"] = result.astype(np.int64) if result.dtype == bool else result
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


def _integer_cast(case: Case) -> Computation:
    """The plugin computes in 32 bits, to which it clips. Beyond a narrower type it may clip or wrap."""
    given, limits = case.inputs["port0"].record, np.iinfo(case.outputs[0].dtype or "")
    if limits.bits < 32 and not limits.min <= (given.min or 0) <= (given.max or 0) <= limits.max:
        raise unknown("its values do not fit the type that it converts them to")
    return Computation(
        lambda values: [values["port0"].astype(np.int64).clip(limits.min, limits.max)],
        Kind.CAST,
        knows=("port0", "destination_type"),
    )


def _rope(case: Case) -> Computation:
    """It turns the halves of each head by tables of cosines and sines. Its other forms have flags."""
    arguments = case.arguments
    width, used = arguments["rotary_ndims"], ("rotary_ndims", "input_trans0213", "slice_start", "slice_stop")

    def compute(values: Values) -> list[Array]:
        x = values["port0"][..., arguments["slice_start"] : arguments["slice_stop"] or None]
        x = x.swapaxes(1, 2) if arguments["input_trans0213"] else x
        first, second = np.split(x[..., :width], 2, -1)
        cos, sin = (values[name][..., : x.shape[2], :] for name in ("port1", "port2"))
        turned = x[..., :width] * cos + np.concatenate([-second, first], -1) * sin
        return [np.concatenate([turned, x[..., width:]], -1)]

    if case.inputs["port1"].shape[-1] != width:
        raise unknown("replay does not know this form of RoPE")
    unset = (name for name, value in arguments.items() if not value)
    return Computation(compute, Kind.ROPE, knows=("port0", "port1", "port2", *used, *unset))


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
    types = [each.dtype for each in case.operator.inputs] + [each.dtype for each in case.outputs]
    if case.op == "Convert" and set(types) <= _INTEGERS:
        return _integer_cast(case)
    if case.op == "RoPE" and "others" not in case.arguments:
        return _rope(case)
    steps = _steps(case)
    if len(steps) == 1 and case.op != "Subgraph":
        vocabulary.require_understood(case, reader.read)
    if any(map(is_float, types)) and not all(is_float(each.dtype) for each in case.outputs):
        raise unknown("replay does not know fused operations that round floats to integers")
    # Its small outputs may be differences of large results that are never in memory.
    found = Computation(functools.partial(_computed, case), Kind.MODULE, knows=case.parts)
    has_gate = any(kind_of([each.op]) is Kind.ACTIVATION for each in steps)
    return replace(found, alternative=replace(found, kind=Kind.ACTIVATION)) if has_gate else found
