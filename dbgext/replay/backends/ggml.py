"""ggml's operators, on dequantised weights. Shapes are in NumPy's order, the reverse of ggml's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dbgext.operators.kernels import products, rows, windows
from dbgext.operators.kernels.pointwise import ACTIVATIONS, FUNCTIONS
from dbgext.replay.case import Case, Computation, Split, Values, unknown
from dbgext.replay.sample import dtype_of
from dbgext.runs.kinds import Kind
from dbgext.tensor.decode import Array

_Arguments = dict[str, Any]
_Kernel = Callable[[Values, _Arguments, tuple[int, ...]], Array]  # the last is the output's shape

_ROPE_NEIGHBOURS, _ROPE_HALVES = 0, 2
_UNARY: dict[str, Callable[..., Array]] = {
    **{
        name.upper(): FUNCTIONS[name]
        for name in ("abs", "neg", "exp", "expm1", "log", "sqrt", "sin", "cos")
    },
    **{
        name.upper(): ACTIVATIONS[name]
        for name in ("relu", "elu", "silu", "sigmoid", "tanh", "softplus", "gelu_quick")
    },
    "GELU": ACTIVATIONS["gelu_tanh"], "GELU_ERF": ACTIVATIONS["gelu"], "HARDSWISH": ACTIVATIONS["hard_swish"],
    "HARDSIGMOID": ACTIVATIONS["hard_sigmoid"], "SQR": np.square, "SGN": np.sign, "FLOOR": np.floor,
    "CEIL": np.ceil, "TRUNC": np.trunc, "STEP": lambda x: 1.0 * (x > 0),
}  # fmt: skip
_GATES = {
    "REGLU": "RELU",
    "GEGLU": "GELU",
    "SWIGLU": "SILU",
    "GEGLU_ERF": "GELU_ERF",
    "GEGLU_QUICK": "GELU_QUICK",
}


def _repeated(values: Array, shape: tuple[int, ...]) -> Array:
    """ggml broadcasts by repeating a whole tensor."""
    counts = [wanted // size if size > 1 else 1 for wanted, size in zip(shape, values.shape)]
    return np.broadcast_to(np.tile(values, counts) if max(counts) > 1 else values, shape)


def _mul_mat(x: Values, *_: object) -> Array:
    weights, data = x["src0"], x["src1"]
    for axis in (0, 1):
        if 1 < weights.shape[axis] < data.shape[axis]:
            weights = weights.repeat(data.shape[axis] // weights.shape[axis], axis)
    return products.matmul(data, weights.swapaxes(2, 3))


def _mul_mat_id(x: Values, *_: object) -> Array:
    experts, chosen = x["src0"][0], x["src2"][0, 0]
    data = np.broadcast_to(x["src1"][0], (*chosen.shape, experts.shape[2]))
    result = np.empty((*chosen.shape, experts.shape[1]))
    for expert in np.unique(chosen):
        result[chosen == expert] = data[chosen == expert] @ experts[expert].T
    return result


def _get_rows(x: Values, *_: object) -> Array:
    table, chosen = x["src0"], x["src1"][0]
    outer, inner = np.indices(chosen.shape[:2], sparse=True)
    return np.asarray(table[outer[..., None], inner[..., None], chosen])


def _set_rows(x: Values, *_: object) -> Array:
    if "src2" not in x:  # the run has only the rows that were written
        return x["src0"]
    table, chosen = x["src2"].astype(np.float64), _repeated(x["src1"], (1, *x["src0"].shape[:3]))[0]
    outer, inner = np.indices(chosen.shape[:2], sparse=True)
    table[outer[..., None], inner[..., None], chosen] = x["src0"]
    return table


def _mask(mask: Array | None, shape: tuple[int, ...], max_bias: float) -> Array | None:
    """For scores of this shape, with ALiBi's slope for each head."""
    if mask is None:
        return None
    mask = _repeated(mask[:, :, : shape[2]], shape)
    if not max_bias:
        return mask
    heads, whole = np.arange(shape[1]), 1 << int(math.log2(shape[1]))
    exponents = np.where(heads < whole, heads + 1, heads - whole + 0.5)
    return np.asarray(mask * (2 ** (-max_bias / whole * exponents))[:, None, None])


def _soft_max(x: Values, arguments: _Arguments, _: object) -> Array:
    scores = x["src0"] * arguments["scale"]
    mask = _mask(x.get("src1"), scores.shape, arguments["max_bias"])
    return rows.softmax(scores if mask is None else scores + mask, -1, x.get("src2"))


def _flash_attention(x: Values, arguments: _Arguments, _: object) -> Array:
    query, key, value = x["src0"], x["src1"], x["src2"]
    mask = _mask(x.get("src3"), (*query.shape[:3], key.shape[2]), arguments["max_bias"])
    if mask is not None:  # most of a cache is unused, and may hold anything
        used = ~np.isneginf(mask).all((0, 1, 2))
        key, value, mask = key[:, :, used], value[:, :, used], mask[..., used]
    scale, softcap = arguments["scale"], arguments["logit_softcap"]
    return products.attention(query, key, value, scale, mask, softcap, x.get("src4")).swapaxes(1, 2)


def _rope(x: Values, arguments: _Arguments, _: object, direction: int = 1) -> Array:
    if arguments["mode"] not in (_ROPE_NEIGHBOURS, _ROPE_HALVES) or arguments.get("n_offs"):
        raise unknown("replay does not know this mode of ROPE")
    width, base, size = arguments["n_dims"], arguments["freq_base"], arguments["attn_factor"]
    pairs = np.arange(width // 2)
    frequencies = base ** (-2 * pairs / width) / (x["src2"].reshape(-1)[: len(pairs)] if "src2" in x else 1)
    stretch = arguments["freq_scale"]
    if arguments["ext_factor"]:  # YaRN leaves the fast pairs as they are
        low, high = (
            width * math.log(arguments["n_ctx_orig"] / (arguments[turns] * math.tau)) / (2 * math.log(base))
            for turns in ("beta_fast", "beta_slow")
        )
        low, high = max(0, math.floor(low)), min(width - 1, math.ceil(high))
        kept = (1 - np.clip((pairs - low) / max(0.001, high - low), 0, 1)) * arguments["ext_factor"]
        size *= 1 + 0.1 * math.log(1 / stretch)
        stretch = stretch * (1 - kept) + kept
    angles = x["src1"].reshape(-1, 1, 1) * frequencies * stretch * direction
    return rows.rotated(x["src0"], size * np.cos(angles), size * np.sin(angles), not arguments["mode"])


def _halves(x: Values, arguments: _Arguments) -> list[Array]:
    if "src1" in x:
        return [x["src0"], x["src1"]]
    return list(np.split(x["src0"], 2, -1))[:: -1 if arguments["swapped"] else 1]


def _gated(function: Callable[..., Array]) -> _Kernel:
    return lambda x, arguments, _: function(_halves(x, arguments)[0]) * _halves(x, arguments)[1]


def _swiglu_oai(x: Values, arguments: _Arguments, _: object) -> Array:
    (gate, up), limit = _halves(x, arguments), arguments["limit"]
    return np.asarray(
        ACTIVATIONS["silu"](np.minimum(gate, limit), arguments["alpha"]) * (up.clip(-limit, limit) + 1)
    )


def _unary(function: Callable[..., Array]) -> _Kernel:
    return lambda x, *_: function(x["src0"])


def _binary(function: Callable[..., Array]) -> _Kernel:
    return lambda x, *_: function(x["src0"], _repeated(x["src1"], x["src0"].shape))


def _rms_norm(x: Values, arguments: _Arguments, _: object) -> Array:
    normal = rows.standardized(x["src0"], [3], arguments["eps"], centred=False)
    scale = x.get("MUL.src1", x.get("MUL.src0"))
    return normal if scale is None else normal * _repeated(scale, normal.shape)


def _window(size: tuple[int, ...], arguments: _Arguments) -> windows.Window:
    axes = range(len(size))[::-1]
    strides, dilations, padding = ([arguments.get(f"{key}{n}", 1) for n in axes] for key in "sdp")
    return windows.Window(size, strides, dilations, padding, padding)


def _pool_2d(x: Values, arguments: _Arguments, shape: tuple[int, ...]) -> Array:
    window = _window((arguments["k1"], arguments["k0"]), arguments)
    return windows.pooling(x["src0"], window, shape[2:], arguments["op"] == 0, counts_padding=True)


def _pool_1d(x: Values, arguments: _Arguments, shape: tuple[int, ...]) -> Array:
    data = x["src0"].reshape(1, -1, x["src0"].shape[3])
    return windows.pooling(data, _window((arguments["k0"],), arguments), shape[3:], arguments["op"] == 0)


def _conv_2d(x: Values, arguments: _Arguments, _: object) -> Array:
    filters, data = x["src0"], x["src1"]
    window = _window(filters.shape[2:], arguments)
    return windows.convolution(data, filters, window, data.shape[1] // filters.shape[1])


def _conv_3d(x: Values, arguments: _Arguments, _: object) -> Array:
    filters, data = (
        each.reshape(-1, arguments["n_channels"], *each.shape[1:]) for each in (x["src0"], x["src1"])
    )
    return windows.convolution(data, filters, _window(filters.shape[2:], arguments))


def _conv_transpose(filters: Array, data: Array, stride: int, shape: tuple[int, ...]) -> Array:
    rank = len(shape)
    window = windows.Window(filters.shape[2:], [stride] * rank, [1] * rank, [0] * rank, [0] * rank)
    return windows.transposed_convolution(data, filters, window, 1, shape)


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


def _pad(x: Values, arguments: _Arguments, _: object) -> Array:
    widths = [(arguments[f"lp{n}"], arguments[f"rp{n}"]) for n in (3, 2, 1, 0)]
    return np.pad(x["src0"], widths, "wrap" if arguments["circular"] else "constant")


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
    gate = ACTIVATIONS["sigmoid"](x["src1"])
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


_KERNELS: dict[str, _Kernel] = {
    **{op: _unary(function) for op, function in _UNARY.items()},
    **{op: _gated(_UNARY[gate]) for op, gate in _GATES.items()},
    **{op: _binary(FUNCTIONS[op.lower()]) for op in ("ADD", "SUB", "MUL", "DIV")},
    **dict.fromkeys(("DUP", "CPY", "CONT"), _unary(ACTIVATIONS["identity"])),
    "ADD1": _binary(np.add),
    "ADD_ID": lambda x, *_: x["src0"] + x["src1"][0, 0][x["src2"][0, 0]],
    "SCALE": lambda x, a, _: x["src0"] * a["s"] + a["b"],
    "CLAMP": lambda x, a, _: x["src0"].clip(float(a["min"]), float(a["max"])),
    "LEAKY_RELU": lambda x, a, _: ACTIVATIONS["leaky_relu"](x["src0"], a["negative_slope"]),
    "SWIGLU_OAI": _swiglu_oai,
    "MUL_MAT": _mul_mat,
    "MUL_MAT_ID": _mul_mat_id,
    "OUT_PROD": lambda x, *_: _mul_mat({name: each.swapaxes(2, 3) for name, each in x.items()}),
    "CONV_3D": _conv_3d,
    "CONV_TRANSPOSE_1D": lambda x, a, shape: _conv_transpose(x["src0"][0], x["src1"][0], a["s0"], shape[3:]),
    "CONV_TRANSPOSE_2D": lambda x, a, shape: _conv_transpose(x["src0"], x["src1"], a["stride"], shape[2:]),
    "SSM_CONV": _ssm_conv,
    "POOL_1D": _pool_1d,
    "CONV_2D": _conv_2d,
    "CONV_2D_DW": _conv_2d,
    "IM2COL": _im2col,
    "POOL_2D": _pool_2d,
    "FLASH_ATTN_EXT": _flash_attention,
    "SOFT_MAX": _soft_max,
    "ROPE": _rope,
    "NORM": lambda x, a, _: rows.standardized(x["src0"], [3], a["eps"]),
    "RMS_NORM": _rms_norm,
    "RMS_NORM+MUL": _rms_norm,
    "L2_NORM": lambda x, a, _: x["src0"] / np.linalg.norm(x["src0"], axis=3, keepdims=True).clip(a["eps"]),
    "SUM": _unary(np.sum),
    "SUM_ROWS": _unary(lambda x: x.sum(3)),
    "MEAN": _unary(lambda x: x.mean(3)),
    "CUMSUM": _unary(lambda x: x.cumsum(3)),
    "GET_ROWS": _get_rows,
    "SET_ROWS": _set_rows,
    "CONCAT": lambda x, a, _: np.concatenate([x["src0"], x["src1"]], 3 - a["dim"]),
    "REPEAT": lambda x, _, shape: _repeated(x["src0"], shape),
    "PAD": _pad,
    "PAD_REFLECT_1D": lambda x, a, _: np.pad(x["src0"], [(0, 0)] * 3 + [(a["p0"], a["p1"])], "reflect"),
    "ROLL": lambda x, a, _: np.roll(x["src0"], [a[f"shift{n}"] for n in range(4)], (3, 2, 1, 0)),
    "DIAG_MASK_INF": lambda x, a, shape: np.where(
        np.tri(shape[2], shape[3], a["n_past"]), x["src0"], -np.inf
    ),
    "ACC": lambda x, a, _: _written_into(x, a, adds=True),
    "SET": lambda x, a, _: _written_into(x, a, adds=False),
    "FILL": lambda _, a, shape: np.full(shape, float(a["c"])),
    "ARANGE": lambda _, a, shape: a["start"] + a["step"] * np.arange(shape[3]),
    "ARGSORT": lambda x, a, _: _order(-x["src0"] if a["order"] else x["src0"]),
    "ARGMAX": lambda x, *_: _order(x["src0"])[..., -1],
    "GROUP_NORM": _group_norm,
    "CROSS_ENTROPY_LOSS": lambda x, *_: -(rows.log_softmax(x["src0"]) * x["src1"]).sum(3).mean(),
    "CROSS_ENTROPY_LOSS_BACK": _cross_entropy_back,
    "RMS_NORM_BACK": _rms_norm_back,
    "SOFT_MAX_BACK": _soft_max_back,
    "SILU_BACK": _silu_back,
    "ROPE_BACK": lambda x, a, shape: _rope(x, a, shape, direction=-1),
    "REPEAT_BACK": _repeat_back,
    "GET_ROWS_BACK": _get_rows_back,
}


def _in_four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


def computation(case: Case) -> Computation:
    if case.op not in _KERNELS or "op_params" in case.arguments or "domain" in case.arguments:
        raise unknown()
    kernel, kind, output = _KERNELS[case.op], case.operator.kind, case.outputs[0]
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
        result = np.asarray(kernel(sources, case.arguments, _in_four_axes(shape)))
        return [result.reshape(shape) if result.size == math.prod(shape) else result]

    # The CPU's flash attention adds up float16 values in float16.
    adds_in_float16 = kind is Kind.ATTENTION and case.inputs["src2"].record.dtype == "float16"
    return Computation(
        compute,
        kind,
        is_backward=case.op.endswith("_BACK"),
        split=split,
        is_linear_in_each=kind in (Kind.MATMUL, Kind.CONVOLUTION),
        as_floats=frozenset(["src1"] if kind is Kind.ROPE else []),
        quantises=quantises,
        accumulator="float16" if adds_in_float16 else None,
    )
