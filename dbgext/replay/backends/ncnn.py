"""ncnn's activations and arithmetic. Its products repack and release their weights, so no run has those."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.operators.kernels.pointwise import ACTIVATIONS, FUNCTIONS
from dbgext.replay.case import Case, Computation, Reason, Skipped, Values, unknown
from dbgext.replay.sample import dtype_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_Function = Callable[..., Array]
# Each with the names of the parameters that it takes.
_LAYERS: dict[str, tuple[_Function, str]] = {
    **{name: (ACTIVATIONS[name.lower()], "") for name in ("Sigmoid", "TanH", "Mish", "Softplus")},
    "Swish": (ACTIVATIONS["silu"], ""),
    "AbsVal": (np.abs, ""),
    "ReLU": (ACTIVATIONS["leaky_relu"], "slope"),
    "ELU": (ACTIVATIONS["elu"], "alpha"),
    "GELU": (lambda x, is_fast: ACTIVATIONS["gelu_tanh" if is_fast else "gelu"](x), "fast_gelu"),
    "Clip": (np.clip, "min max"),
    "HardSigmoid": (ACTIVATIONS["hard_sigmoid"], "alpha beta"),
    "HardSwish": (ACTIVATIONS["hard_swish"], "alpha beta"),
}
# By op_type.
_UNARY: tuple[_Function, ...] = (
    np.abs, np.negative, np.floor, np.ceil, np.square, np.sqrt, FUNCTIONS["rsqrt"], np.exp, np.log, np.sin,
    np.cos, np.tan, np.arcsin, np.arccos, np.arctan, np.reciprocal, np.tanh, np.log10, np.rint, np.trunc,
)  # fmt: skip
_BINARY: tuple[_Function, ...] = (
    np.add, np.subtract, np.multiply, np.divide, np.maximum, np.minimum, np.power, lambda a, b: b - a,
    lambda a, b: b / a, lambda a, b: b**a, np.arctan2, lambda a, b: np.arctan2(b, a),
)  # fmt: skip


def _function(op: str, arguments: dict[str, Any]) -> tuple[_Function, list[str]]:
    if op in _LAYERS:
        return _LAYERS[op][0], _LAYERS[op][1].split()
    table = {"UnaryOp": _UNARY, "BinaryOp": _BINARY}.get(op, ())
    if arguments.get("op_type") not in range(len(table)):
        raise unknown("of ncnn, replay knows only the activations, UnaryOp and BinaryOp")
    return table[arguments["op_type"]], ["b"] if arguments.get("with_scalar") else []


def computation(case: Case) -> Computation:
    blobs = [given for name, given in case.inputs.items() if name.startswith("bottom_blob")]
    if not blobs:
        raise unknown()
    function, names = _function(case.op, case.arguments)
    if not set(names) <= case.arguments.keys():
        raise Skipped(Reason.NO_VALUES, "its parameters could not be read")
    if len({len(each.shape) for each in blobs}) > 1 or not all(dtype_of(each.record).eps for each in blobs):
        raise unknown("replay knows ncnn's arithmetic only on floats of one rank")
    parameters = [float(case.arguments[name]) for name in names]

    def compute(values: Values) -> list[Array]:
        return [function(*values.values(), *parameters)]

    return Computation(compute, Kind.ACTIVATION if function is np.tanh else case.operator.kind)
