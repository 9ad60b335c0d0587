"""ONNX's operators, and ONNX Runtime's own. An input is named by its slot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dbgext.operators.functions import UNARY, Described, Shaped
from dbgext.operators.reading import (
    Meaning,
    Reader,
    Reading,
    by_name,
    clamp,
    fused,
    ignoring,
    is_float,
    last_axes,
    leaky_relu,
    padded,
    plain,
    pooling,
    renamed,
    require,
    same_padding,
    transposition,
    when_set,
    window,
)

_STANDARD, _MICROSOFT, _BLOCKED = ("", "ai.onnx"), "com.microsoft", "com.microsoft.nchwc"
_HARMLESS = "domain opset keepdims stash_type storage_order"
_LARGEST_FLOAT8 = {
    "float8_e4m3fn": 448,
    "float8_e4m3fnuz": 240,
    "float8_e5m2": 57344,
    "float8_e5m2fnuz": 57344,
}


def _constant(op: Reading, slot: int) -> Any:
    """The value of an initializer of one element, or None."""
    given = op.inputs.get(str(slot))
    if given is None or not given.is_weight or given.min is None or math.prod(given.shape or ()) != 1:
        return None
    return bool(given.min) if given.dtype == "bool" else given.min


def _argument(op: Reading, slot: int, name: str, default: Any = None) -> Any:
    """What an attribute held in older opsets. None if its input is no constant, and so keeps its role."""
    if str(slot) not in op.inputs:
        return op.take(name, default)
    if (value := _constant(op, slot)) is not None:
        op.assign(shape=str(slot))
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int) else value


def _binary(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        require(len(op.inputs) == 2)
        op.expect(fmod=0)
        truncates = function == "div" and not is_float(op.outputs[0].dtype)
        require(function != "pow" or is_float(op.outputs[0].dtype))
        name, arguments = op.binary(function, _constant(op, 0), _constant(op, 1))
        return name, {**arguments, **when_set(rounding=truncates and "trunc")}

    return read


def _activation(op: Reading) -> dict[str, Any]:
    name = op.take("activation", "")
    numbers = op.take("activation_params", None) or [
        op.take(f"activation_{each}", 0) for each in ("alpha", "beta")
    ]
    if name == "Clip":
        return fused(clamp(*numbers))
    if name == "LeakyRelu":
        return fused(leaky_relu(numbers[0]))
    if name == "HardSigmoid":
        return fused(("hard_sigmoid", {"slope": numbers[0], "offset": numbers[1]}))
    plain_names = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "HardSwish": "hard_swish"}
    return fused((plain_names[name], {})) if name else {}


def _product(op: Reading) -> Meaning:
    sides = {"input": "A", "weight": "B"}
    transposed, rows_first = (
        [role for role in sides if op.take(name + sides[role], 0)] for name in ("trans", "transBatch")
    )
    beta = op.take("beta", 1)
    if not beta:
        op.assign(shape="2")
    extras = when_set(
        transposed=transposed, rows_first=rows_first, bias_scale=op.has("bias") and beta != 1 and beta
    )
    return "matmul", {"scale": op.take("alpha", 1), **extras, **_activation(op)}


def window_arguments(op: Reading, size: Sequence[int], shape: Sequence[int]) -> dict[str, Any]:
    """`shape` is the input's spatial shape."""
    rank, mode, pads = len(size), op.take("auto_pad", "") or "NOTSET", op.take("pads", None)
    stride, dilation = op.take("strides", None) or 1, op.take("dilations", None) or 1
    ends: Any = (pads[:rank], pads[rank:]) if pads and mode == "NOTSET" else (0, 0)
    if mode not in ("NOTSET", "VALID"):
        ends = same_padding(shape, size, stride, dilation)[:: {"SAME_UPPER": 1, "SAME_LOWER": -1}[mode]]
    return window(rank, stride, dilation, *ends)


def _convolution(op: Reading) -> Meaning:
    is_transposed = op.op == "ConvTranspose"
    require(not (is_transposed and op.take("auto_pad", "").startswith("SAME")))
    op.ignore("output_padding")
    size = op.take("kernel_shape", None) or op.shape("weight")[2:]
    groups, blocks = op.take("group", 1), when_set(blocked=op.arguments["domain"] == _BLOCKED)
    if blocks and groups > 1:  # it counts the groups that fill up the last block
        groups = op.shape()[1] // op.shape("weight")[1]
    arguments = {**window_arguments(op, size, op.shape()[2:]), "groups": groups, **blocks, **_activation(op)}
    return "transposed_convolution" if is_transposed else "convolution", arguments


def read_pooling(op: Reading) -> Meaning:
    mode, is_last = "max" if "Max" in op.op else "mean", op.take("channels_last", op.op.startswith("Nhwc"))
    shape = op.shape()[1:-1] if is_last else op.shape()[2:]
    layout = when_set(channels_last=bool(is_last))
    if "Global" in op.op:
        return "pooling", {"mode": mode, "axes": last_axes(len(shape)), **layout}
    size, counts = op.take("kernel_shape"), op.take("count_include_pad", 0)
    name, arguments = pooling(mode, size, counts, op.take("ceil_mode", 0), window_arguments(op, size, shape))
    return name, {**arguments, **layout}


def _resize(op: Reading) -> Meaning:
    """The values of its scales are not known, so the shapes must tell them."""
    before, after = op.shape(), op.outputs[0].shape or ()
    scales = op.inputs.get("2" if op.op == "Resize" else "1")
    if scales and math.prod(scales.shape or ()):
        ratios = [made / size for size, made in zip(before, after)]
        require(
            scales.mean is not None and math.isclose(scales.mean, sum(ratios) / len(ratios), rel_tol=1e-9)
        )
    require(before[:2] == after[:2] and (op.op == "Resize") == (op.arguments["opset"] > 10))
    op.expect(antialias=0, exclude_outside=0, keep_aspect_ratio_policy="stretch")
    op.ignore("extrapolation_value scales")
    mode, rounding, a = (
        op.take("mode", "nearest"),
        op.take("nearest_mode", "floor"),
        op.take("cubic_coeff_a", -0.75),
    )
    places = op.take("coordinate_transformation_mode", "asymmetric")
    return op.resized_as_in_onnx(mode, places, rounding, a, None)


def _softmax(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        is_old = op.arguments["opset"] < 13  # it then spans every axis from `axis` on
        axis = op.axis(op.take("axis", 1 if is_old else -1))
        return function, {"axis": axis, **when_set(to_last=is_old and math.prod(op.shape()[axis:][1:]) > 1)}

    return read


def _layer_norm(op: Reading) -> Meaning:
    axes, eps = (
        last_axes(-op.axis(op.take("axis", -1))),
        op.take("epsilon", 1e-12 if "Skip" in op.op else 1e-5),
    )
    return "rms_norm" if "Simplified" in op.op or "RMS" in op.op else "layer_norm", {"eps": eps, "axes": axes}


def _batch_norm(op: Reading) -> Meaning:
    op.expect(training_mode=0, spatial=1)
    op.ignore("momentum")
    return "batch_norm", {"eps": op.take("epsilon", 1e-5)}


def _attention(op: Reading) -> Meaning:
    """The standard operator and MultiHeadAttention, without a cache."""
    op.expect(qk_matmul_output_mode=0)
    op.ignore("mask_filter_value softmax_precision")
    query, key, heads = op.shape("query"), op.shape("key"), op.take("num_heads q_num_heads", None)
    is_causal, shared = bool(op.take("is_causal unidirectional", 0)), op.take("kv_num_heads", heads)
    require(len(op.shape("value")) in (3, 4) and (not is_causal or query[-2] == key[-2]))
    scale = op.take("scale", 0) or (query[-1] // heads if len(query) == 3 else query[-1]) ** -0.5
    extras = when_set(softcap=op.take("softcap", 0), heads=len(query) == 3 and [heads, shared])
    return "attention", {"scale": scale, "causal": is_causal, **extras}


def _reduction(function: str, **arguments: Any) -> Reader:
    def read(op: Reading) -> Meaning:
        axes, given = _listed(_argument(op, 1, "axes")), op.inputs.get("1")
        if given and given.is_weight and given.shape == (2,) and given.min is not None:
            axes = [given.min, given.max]
            op.assign(shape="1")
        is_computed = op.has("axes") and op.shape("axes") != (0,)
        require(not op.take("noop_with_empty_axes", 0) or axes or is_computed)
        require(function != "mean" or is_float(op.outputs[0].dtype))
        if is_computed:
            return function, arguments
        op.assign(shape="1")
        return function, {"axes": op.axes(axes), **arguments}

    return read


def _along(function: str, default: int, role: str = "input", **expected: Any) -> Reader:
    def read(op: Reading) -> Meaning:
        op.expect(**expected)
        op.ignore("split num_outputs")
        return function, {"axis": op.axis(op.take("axis", default), role)}

    return read


def _cumsum(op: Reading) -> Meaning:
    op.expect(exclusive=0, reverse=0)
    return "cumsum", {"axis": op.axis(_argument(op, 1, "axis"))}


def _topk(op: Reading) -> Meaning:
    op.ignore("k")
    op.expect(sorted=1)
    axis = op.axis(op.take("axis", -1))
    count = (op.outputs[0].shape or ())[axis]
    return "topk", {"axis": axis, "k": count, "descending": bool(op.take("largest", 1))}


def _scatter(op: Reading) -> Meaning:
    accumulates = {"none": False, "add": True}[op.take("reduction", "none")]
    if op.op == "ScatterND":
        return "index_put", {"accumulates": accumulates}
    return "scatter_elements", {"axis": op.axis(op.take("axis", 0), "table"), "accumulates": accumulates}


def _slice(op: Reading) -> Meaning:
    if any(_constant(op, int(slot)) is None for slot in op.inputs if slot != "0"):
        return "slice", {}
    starts, stops = _listed(_argument(op, 1, "starts")), _listed(_argument(op, 2, "ends"))
    axes = _listed(_argument(op, 3, "axes", range(len(starts))))
    steps = _listed(_argument(op, 4, "steps", [1] * len(starts)))
    return op.sliced(dict(zip(axes, map(slice, starts, stops, steps))))


def _pad(op: Reading) -> Meaning:
    mode, value = op.take("mode", "constant"), _argument(op, 2, "value", 0)
    require(value is not None)
    if op.has("padding"):
        return "pad", {"mode": mode, **({"constant": value} if mode == "constant" else {})}
    widths = op.take("pads")
    return padded(zip(widths, widths[len(widths) // 2 :]), mode, value)


def _triangle(op: Reading) -> Meaning:
    return "triangle", {"upper": bool(op.take("upper", 1)), "diagonal": _argument(op, 1, "k", 0) + 0}


def saturation(op: Reading) -> int | None:
    """Return the size at which a conversion to float8 stops, if it does."""
    dtype, saturates = op.outputs[0].dtype or "", op.take("saturate", 1)
    return _LARGEST_FLOAT8[dtype] if saturates and dtype.startswith("float8") else None


def _cast(op: Reading) -> Meaning:
    op.ignore("to round_mode")  # only a cast to e8m0 has a rounding mode
    require(op.outputs[0].dtype != "float8_e8m0fnu")
    (function, arguments), end = op.cast(), saturation(op)
    return function, {**arguments, **(fused(clamp(-end, end)) if end and function == "cast" else {})}


def _reordered(op: Reading) -> Meaning:
    op.ignore("channels")
    if not op.take("channels_last", 0):
        return "copy", {}
    return transposition((0, 3, 1, 2) if op.op == "ReorderInput" else (0, 2, 3, 1))


def _full(op: Reading) -> Meaning:
    (value,) = op.take("value", {"values": [0.0]})["values"]
    return "full", {"constant": value}


def _arange(op: Reading) -> Meaning:
    known = {"start": _argument(op, 0, ""), "step": _argument(op, 2, "")}
    return "arange", {name: value for name, value in known.items() if value is not None}


_BINARY = {
    "Add Sum": "add", "Sub": "sub", "Mul": "mul", "Div": "div", "Pow": "pow", "Max": "maximum",
    "Min": "minimum", "Mod": "remainder", "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
    "Greater": "greater", "GreaterOrEqual": "greater_equal", "And": "logical_and", "Or": "logical_or",
    "Xor": "logical_xor",
}  # fmt: skip
_NORM = "input weight bias"
# The roles of the slots, where "-" is one that is not understood, and the reader.
_READERS: dict[str, tuple[str, Reader]] = by_name(
    {
        **{
            name.title(): ("input", plain(name))
            for name in f"{UNARY} tanh sigmoid relu mish softplus".split()
        },
        **{names: ("input other", _binary(function)) for names, function in _BINARY.items()},
        **{
            f"Reduce{name.title()}": ("input axes", _reduction(name))
            for name in ("sum", "mean", "prod", "max", "min")
        },
        "Not": ("input", plain("logical_not")),
        "IsNaN": ("input", plain("is_nan")),
        "Where": ("condition input other", lambda op: op.where(_constant(op, 1), _constant(op, 2))),
        "Clip": ("input min max", lambda op: clamp(_argument(op, 1, "min"), _argument(op, 2, "max"))),
        "Gelu BiasGelu": ("input bias", lambda op: ("gelu", {"approximate": op.take("approximate", "none")})),
        "FastGelu": ("input bias", plain("gelu", approximate="tanh")),
        "QuickGelu Swish": ("input", renamed("silu", slope="alpha")),
        "LeakyRelu": ("input", lambda op: leaky_relu(op.take("alpha"))),
        "PRelu": ("input weight", plain("leaky_relu")),
        "Elu": ("input", renamed("elu", alpha="alpha")),
        "HardSigmoid": ("input", renamed("hard_sigmoid", slope="alpha", offset="beta")),
        "HardSwish": ("input", plain("hard_swish")),
        "MatMul Gemm FusedMatMul TransposeMatMul FusedGemm": (_NORM, _product),
        "Einsum": ("part", lambda op: ("einsum", {"equation": op.take("equation").replace(" ", "")})),
        "Conv FusedConv ConvTranspose": (f"{_NORM} residual", _convolution),
        "MaxPool AveragePool GlobalMaxPool GlobalAveragePool NhwcMaxPool": ("input", read_pooling),
        "Resize Upsample": ("input shape shape shape", _resize),
        "Attention": ("query key value mask", _attention),
        "MultiHeadAttention": ("query key value - - mask", _attention),
        "Softmax": ("input", _softmax("softmax")),
        "LogSoftmax": ("input", _softmax("log_softmax")),
        "LayerNormalization SimplifiedLayerNormalization RMSNormalization": (_NORM, _layer_norm),
        "SkipLayerNormalization": ("input residual weight bias input_bias", _layer_norm),
        "SkipSimplifiedLayerNormalization": ("input residual weight input_bias", _layer_norm),
        "InstanceNormalization": (
            _NORM,
            lambda op: ("group_norm", {"eps": op.take("epsilon"), "groups": op.shape()[1]}),
        ),
        "BatchNormalization": (f"{_NORM} mean variance", _batch_norm),
        "ReduceL1": ("input axes", _reduction("norm", order=1)),
        "ReduceL2": ("input axes", _reduction("norm", order=2)),
        "ReduceLogSumExp": ("input axes", _reduction("logsumexp")),
        "CumSum": ("input", _cumsum),
        "ArgMax": ("input", _along("argmax", 0, select_last_index=0)),
        "ArgMin": ("input", _along("argmin", 0, select_last_index=0)),
        "TopK": ("input shape", _topk),
        "Gather": ("table indices", _along("gather", 0, "table")),
        "GatherElements": ("table indices", _along("gather_elements", 0, "table")),
        "GatherND": ("table indices", lambda op: op.expect(batch_dims=0) or ("index", {})),
        "ScatterND ScatterElements": ("table indices input", _scatter),
        "Cast CastLike": ("input shape", _cast),
        "Identity MemcpyFromHost MemcpyToHost Dropout": (
            "input shape",
            ignoring("ratio seed", plain("copy")),
        ),
        "ReorderInput ReorderOutput": ("input", _reordered),
        "Reshape Flatten Squeeze Unsqueeze": (
            "input shape",
            ignoring("allowzero axis axes", plain("reshape")),
        ),
        "Expand": ("input shape", plain("expand")),
        "Tile": ("input shape", plain("tile")),
        "Transpose": (
            "input",
            lambda op: transposition(op.take("perm", None) or range(len(op.shape()))[::-1]),
        ),
        "Slice": ("input starts stops axes steps", _slice),
        "Split": ("input shape", _along("split", 0)),
        "Concat": ("part", lambda op: ("concatenate", {"axis": op.output_axis(op.take("axis"))})),
        "Pad": ("input padding", _pad),
        "Trilu": ("input", _triangle),
        "ConstantOfShape": ("shape", _full),
        "Shape": (
            "shape",
            lambda op: ("full", {"constant": op.shape("shape")[op.take("start", 0) : op.take("end", None)]}),
        ),
        "Range": ("start shape step", _arange),
    }
)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    domain = operator.arguments.get("domain")
    if operator.op not in _READERS or domain not in (*_STANDARD, _MICROSOFT, _BLOCKED):
        return None
    require(operator.op != "Attention" or domain in _STANDARD)  # Microsoft's also projects its input
    roles, reader = _READERS[operator.op]
    op = Reading(operator, outputs, [str(each.slot) for each in operator.inputs])
    by_slot = {str(slot): role for slot, role in enumerate(roles.split())}
    op.roles = {slot: by_slot.get(slot, "part" if roles == "part" else "-") for slot in op.inputs}
    op.ignore(_HARMLESS)
    return op, reader(op)
