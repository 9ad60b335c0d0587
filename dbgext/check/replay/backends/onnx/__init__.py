"""ONNX's operators, and ONNX Runtime's own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.backends.onnx import floats, integers, reference
from dbgext.check.replay.backends.onnx.node import Kernel, Node
from dbgext.check.replay.case import Case, Computation, Split, Values, unknown
from dbgext.operators.readers import onnx as reader
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_STANDARD = ("", "ai.onnx")
_DOMAINS = (*_STANDARD, "com.microsoft", floats.NCHWC)
_SET_A_SHAPE = {"Resize": ("1", "2"), "Range": ("0", "1", "2"), "OneHot": ("0", "1")}


def _kernel(case: Case) -> tuple[Kernel, list[str]]:
    """Return its kernel, and the parts that this knows."""
    op, domain = case.op, case.arguments.get("domain")
    if domain not in _DOMAINS:
        raise unknown()
    is_standard = domain in _STANDARD
    found = floats.definition_of("" if is_standard else domain, Node(case, {})) or integers.DEFINITIONS.get(
        op
    )
    if found or (is_standard and op in reference.PURE):
        found = found or reference.definition_of(case)
        return found.kernel, found.known_parts(case)
    vocabulary.require_understood(case, reader.read)
    return lambda node: vocabulary.computed(case, node.values), case.parts


def _split(case: Case) -> Split | None:
    if case.op == "MatMul" and len(case.inputs["1"].shape) > 1:
        return Split({"1": -1}, -1)
    if case.op in ("Conv", "FusedConv"):
        return Split({slot: 0 for slot in ("0", "3") if slot in case.inputs}, 0)
    return None


def computation(case: Case) -> Computation:
    (kernel, knows), kind = _kernel(case), case.operator.kind

    def compute(values: Values, saturates: bool = False) -> Sequence[Array | None]:
        result = kernel(Node(case, values, saturates))
        return result if isinstance(result, (list, tuple)) else [result]  # type: ignore[list-item]

    rounds_in_blocks = case.op == "MatMulNBits" and case.outputs[0].rounds_to == "int8"
    is_float_product = kind in (Kind.MATMUL, Kind.CONVOLUTION) and case.op not in integers.DEFINITIONS
    found = Computation(
        compute,
        kind,
        knows=knows,
        split=_split(case),
        is_linear_in_each=is_float_product,
        fixed=frozenset(_SET_A_SHAPE.get(case.op, ())),
        quantises={"0": case.arguments["block_size"]} if rounds_in_blocks else {},
        shifts=frozenset(["1"] if case.op == "GridSample" else []),
        saturating=functools.partial(compute, saturates=True) if case.op in integers.PRODUCTS else None,
    )
    if case.op == "Range" and case.outputs[0].dtype in ("float32", "float64"):
        summed = replace(found, compute=lambda values: [floats.summed_range(Node(case, values))])
        return replace(found, alternative=summed)
    return found
