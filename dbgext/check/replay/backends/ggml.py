"""ggml's operators, on dequantised weights. Shapes are in NumPy's order, the reverse of ggml's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.check.replay.backends import vocabulary
from dbgext.check.replay.case import Case, Computation, Split, Values, unknown
from dbgext.check.replay.sample import dtype_of
from dbgext.operators.kernels import rows, windows
from dbgext.operators.kernels.pointwise import sigmoid
from dbgext.operators.readers import ggml as reader
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_Arguments = dict[str, Any]
_Kernel = Callable[[Values, _Arguments, tuple[int, ...]], Array]  # the last is the output's shape


def _repeated(values: Array, shape: tuple[int, ...]) -> Array:
    """ggml broadcasts by repeating a whole tensor."""
    counts = [wanted // size if size > 1 else 1 for wanted, size in zip(shape, values.shape)]
    return np.broadcast_to(np.tile(values, counts) if max(counts) > 1 else values, shape)


def _set_rows(x: Values, *_: object) -> Array:
    if "src2" not in x:  # the run has only the rows that were written
        return x["src0"]
    table, chosen = x["src2"].astype(np.float64), _repeated(x["src1"], (1, *x["src0"].shape[:3]))[0]
    outer, inner = np.indices(chosen.shape[:2], sparse=True)
    table[outer[..., None], inner[..., None], chosen] = x["src0"]
    return table


def _swiglu_oai(x: Values, arguments: _Arguments, _: object) -> Array:
    halves = (
        np.split(x["src0"], 2, -1)[:: -1 if arguments["swapped"] else 1] if "src1" not in x else x.values()
    )
    (gate, up), limit = halves, arguments["limit"]
    gate = np.minimum(gate, limit)
    return np.asarray(gate * sigmoid(arguments["alpha"] * gate) * (up.clip(-limit, limit) + 1))


def _window(size: tuple[int, ...], arguments: _Arguments) -> windows.Window:
    axes = range(len(size))[::-1]
    strides, dilations, padding = ([arguments.get(f"{key}{n}", 1) for n in axes] for key in "sdp")
    return windows.Window(size, strides, dilations, padding, padding)


def _conv_3d(x: Values, arguments: _Arguments, _: object) -> Array:
    filters, data = (
        each.reshape(-1, arguments["n_channels"], *each.shape[1:]) for each in (x["src0"], x["src1"])
    )
    return windows.convolution(data, filters, _window(filters.shape[2:], arguments))


def _ssm_conv(x: Values, *_: object) -> Array:
    filters = x["src1"][0, 0][:, None]
    return windows.convolution(
        x["src0"][0], filters, _window(filters.shape[2:], {"p0": 0}), len(filters)
    ).swapaxes(1, 2)


def _im2col(x: Values, arguments: _Arguments, _: object) -> Array:
    data, size = x["src1"], x["src0"].shape[2:]
    if not arguments["is_2D"]:
        data, size, arguments = data[0][:, :, None], (1, size[1]), {**arguments, "s1": 1, "p1": 0, "d1": 1}
    window = _window(size, arguments)
    padded = window.padded(data, 0)
    taps = [padded[places] for places in window.taps(window.output_shape(data.shape[2:]))]
    return np.moveaxis(np.stack(taps, -1), 1, 3)


def _group_norm(x: Values, arguments: _Arguments, _: object) -> Array:
    """The last group may have fewer channels."""
    channels = x["src0"].shape[1]
    each = -(-channels // arguments["n_groups"])
    groups = np.split(x["src0"], range(each, channels, each), 1)
    return np.concatenate([rows.standardized(group, [1, 2, 3], arguments["eps"]) for group in groups], 1)


def _order(values: Array) -> Array:
    """NaN at ties, where any order will do."""
    order = values.argsort(3)
    ranked = np.pad(np.take_along_axis(values, order, 3), [(0, 0)] * 3 + [(1, 1)], constant_values=np.nan)
    is_equal = ranked[..., 1:] == ranked[..., :-1]
    return np.where(is_equal[..., 1:] | is_equal[..., :-1], np.nan, order)


def _written_into(x: Values, arguments: _Arguments, adds: bool) -> Array:
    whole, part = x["src0"].flatten(), x["src1"]
    steps = [arguments[name] // 4 for name in ("nb3", "nb2", "nb1")] + [1]  # they count bytes
    places = arguments["offset"] // 4 + sum(map(np.multiply, np.indices(part.shape, sparse=True), steps))
    whole[places] = whole[places] + part if adds else part
    return whole


def _rms_norm_back(x: Values, arguments: _Arguments, _: object) -> Array:
    gradient, data = x["src0"], x["src1"]
    square = (data * data).mean(3, keepdims=True) + arguments["eps"]
    return np.asarray((gradient - data * (data * gradient).mean(3, keepdims=True) / square) / np.sqrt(square))


def _soft_max_back(x: Values, arguments: _Arguments, _: object) -> Array:
    gradient, result = x["src0"], x["src1"]
    return np.asarray(arguments["scale"] * result * (gradient - (gradient * result).sum(3, keepdims=True)))


def _silu_back(x: Values, *_: object) -> Array:
    gate = sigmoid(x["src1"])
    return np.asarray(x["src0"] * gate * (1 + x["src1"] * (1 - gate)))


def _repeat_back(x: Values, _: object, shape: tuple[int, ...]) -> Array:
    tiled = [each for whole, size in zip(x["src0"].shape, shape) for each in (whole // size, size)]
    return np.asarray(x["src0"].reshape(tiled).sum((0, 2, 4, 6)))


def _get_rows_back(x: Values, _: object, shape: tuple[int, ...]) -> Array:
    table = np.zeros(shape[2:])
    np.add.at(table, x["src1"].reshape(-1), x["src0"][0, 0])
    return table


def _cross_entropy_back(x: Values, _: object, shape: tuple[int, ...]) -> Array:
    return np.asarray((rows.softmax(x["src1"]) - x["src2"]) * x["src0"] / math.prod(shape[:3]))


# Those that the vocabulary lacks in some form. Each has the number of its sources, and its arguments.
_KERNELS: dict[str, tuple[int, str, _Kernel]] = {
    **dict.fromkeys(("DUP", "CPY", "CONT"), (1, "", lambda x, *_: x["src0"])),
    "STEP": (1, "unary_op", lambda x, *_: 1.0 * (x["src0"] > 0)),
    "ADD_ID": (3, "", lambda x, *_: x["src0"] + x["src1"][0, 0][x["src2"][0, 0]]),
    "SWIGLU_OAI": (2, "glu_op swapped alpha limit", _swiglu_oai),
    "CONV_3D": (2, "s0 s1 s2 p0 p1 p2 d0 d1 d2 n_channels n_batch n_channels_out", _conv_3d),
    "SSM_CONV": (2, "", _ssm_conv),
    "IM2COL": (2, "s0 s1 p0 p1 d0 d1 is_2D", _im2col),
    "L2_NORM": (
        1,
        "eps",
        lambda x, a, _: x["src0"] / np.linalg.norm(x["src0"], axis=3, keepdims=True).clip(a["eps"]),
    ),
    "SET_ROWS": (3, "", _set_rows),
    "DIAG_MASK_INF": (
        1,
        "n_past",
        lambda x, a, shape: np.where(np.tri(shape[2], shape[3], a["n_past"]), x["src0"], -np.inf),
    ),
    "ACC": (2, "nb1 nb2 nb3 offset inplace", lambda x, a, _: _written_into(x, a, adds=True)),
    "SET": (2, "nb1 nb2 nb3 offset inplace", lambda x, a, _: _written_into(x, a, adds=False)),
    "GROUP_NORM": (1, "n_groups eps", _group_norm),
    "CROSS_ENTROPY_LOSS": (2, "", lambda x, *_: -(rows.log_softmax(x["src0"]) * x["src1"]).sum(3).mean()),
    "CROSS_ENTROPY_LOSS_BACK": (3, "", _cross_entropy_back),
    "RMS_NORM_BACK": (2, "eps", _rms_norm_back),
    "SOFT_MAX_BACK": (2, "scale max_bias", _soft_max_back),
    "SILU_BACK": (2, "", _silu_back),
    "REPEAT_BACK": (1, "", _repeat_back),
    "GET_ROWS_BACK": (2, "", _get_rows_back),
}
# The vocabulary has these, but settles their ties.
_OPEN_AT_TIES: dict[str, _Kernel] = {
    "ARGSORT": lambda x, a, _: _order(-x["src0"] if a["order"] else x["src0"]),
    "ARGMAX": lambda x, *_: _order(x["src0"])[..., -1],
}
_INDICES = {
    "MUL_MAT_ID": "src2",
    "ADD_ID": "src2",
    "GET_ROWS": "src1",
    "GET_ROWS_BACK": "src1",
    "SET_ROWS": "src1",
}


def _kernel(case: Case) -> tuple[_Kernel | None, list[str]]:
    """Return its own kernel, or None for the vocabulary's, and the parts that this knows."""
    if case.op not in _KERNELS:
        vocabulary.require_understood(case, reader.read)
        return _OPEN_AT_TIES.get(case.op), case.parts
    count, arguments, kernel = _KERNELS[case.op]
    # The recorded inputs are what the views have made.
    views = [name for name in case.arguments if name.endswith("_views")]
    own = [*(f"src{number}" for number in range(count)), *arguments.split(), *views]
    return kernel, own


def _in_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def computation(case: Case) -> Computation:
    if "domain" in case.arguments or not all("src" in name for name in case.inputs):
        raise unknown()
    (kernel, knows), kind, output = _kernel(case), case.operator.kind, case.outputs[0]
    if (indices := case.inputs.get(_INDICES.get(case.op, ""))) and (indices.record.min or 0) < 0:
        raise unknown("replay does not know what a negative index means")
    shape, split, quantises = output.shape or (), None, {}
    if output.dtype == "q8_0":  # as in a quantised KV cache
        kind, quantises = Kind.QUANTIZE, {"src0": dtype_of(output).group}
    elif dtype_of(output).group > 1:
        raise unknown("of ggml's blocks, replay quantises only into Q8_0")
    if case.op in ("MUL_MAT", "MUL_MAT_ID") and len(case.inputs["src0"].shape) > 1:
        split = Split({"src0": -2}, -1)
    if output.rounds_to == "int8":
        data, weights = ("src0", "src1") if kind is Kind.ATTENTION else ("src1", "src0")
        quantises = {data: max(dtype_of(case.inputs[weights].record).group, 32)}

    def compute(values: Values) -> list[Array]:
        sources = {name: each.reshape(_in_four_axes(each.shape)) for name, each in values.items()}
        whole = _in_four_axes(shape)
        result = np.asarray(
            kernel(sources, case.arguments, whole)
            if kernel
            else vocabulary.computed(case, sources, [whole])[0]
        )
        return [result.reshape(shape) if result.size == math.prod(shape) else result]

    # The CPU's flash attention adds up float16 values in float16.
    adds_in_float16 = kind is Kind.ATTENTION and case.inputs["src2"].record.dtype == "float16"
    return Computation(
        compute,
        kind,
        is_backward=case.op.endswith("_BACK"),
        knows=knows,
        split=split,
        is_linear_in_each=kind in (Kind.MATMUL, Kind.CONVOLUTION),
        as_floats=frozenset(["src1"] if kind is Kind.ROPE else []),
        quantises=quantises,
        accumulator="float16" if adds_in_float16 else None,
    )
