"""Paddle's forward operators, under their current names and those of legacy programs."""

from __future__ import annotations

import re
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
    plain,
    pooling,
    renamed,
    require,
    same_padding,
    scaled,
    softplus,
    transposition,
    when_set,
    window,
)

# Legacy programs capitalise the names of tensors.
_ROLES = by_name(
    {
        "x input": "input",
        "y": "other",
        "filter w weight scale alpha": "weight",
        "residual_param residual_data residualdata": "residual",
        "index ids": "indices",
        "shape shapetensor": "shape",
        **{name: name for name in ("bias", "mean", "variance", "condition")},
    }
)
# They choose a kernel, or are notes of the passes.
_HARMLESS = re.compile(
    r"use_(mkldnn|onednn|cudnn|addto|quantizer)|\w+_data_type|exhaustive_search|workspace_size_mb|is_test|op_\w+"
    r"|force_fp32_output|fuse_residual_connection|support_int8|with_quant_attr|\w*out_threshold|keep_?dims?"
    r"|([xy]_)?data_format|struct_name|place"
)
_FOR_INT8 = re.compile(r"scale_(in|in_eltwise|out|weights|x|y)")
_IDLE_WHEN_OFF = re.compile(
    r"fuse_\w+|fused_(reshape|transpose|unsqueeze)\w+|epmap|expand_times|force_cpu|head_number|height_sections"
    r"|padding_weights|slot|table_names|trainer_id|activation(_type)?|(in|out)_dtype|dtype|sparse"
)
# Attributes that are understood only with these values, which hardly any program changes.
_USUAL = {
    "relu6": {"threshold": 6},
    "swish": {"beta": 1},
    "mish": {"lambda": 20, "threshold": 20},
    "hard_swish": {"threshold": 6, "scale": 6, "offset": 3},
}
_PLAIN: dict[str, Meaning] = {
    **{name: (name, {}) for name in f"{UNARY} relu silu sigmoid tanh mish hard_swish gelu".split()},
    "hardswish": ("hard_swish", {}),
    "swish": ("silu", {}),
    "relu6": clamp(0, 6),
    "square": ("pow", {"constant": 2}),
    "gelu_erf": ("gelu", {}),
    "gelu_tanh": ("gelu", {"approximate": "tanh"}),
}
del _PLAIN["round"]  # it takes a half away from zero


def plain_name(op: str) -> str:
    return op.rpartition(".")[2].rstrip("_")


def _folded_in(op: Reading) -> dict[str, Any]:
    """What oneDNN's passes have fused into it."""
    names = [op.take(each, "") for each in ("fuse_activation", "activation_type", "activation")]
    name = next(filter(None, names), "relu" if op.take("fuse_with_relu", False) else "identity")
    alpha, beta, scale = op.take("fuse_alpha", 0), op.take("fuse_beta", 0), op.take("fused_output_scale", 1)
    activations = {
        **_PLAIN,
        "identity": None,
        "leaky_relu": leaky_relu(alpha),
        "swish": ("silu", {"slope": alpha or 1}),
        "hard_sigmoid": ("hard_sigmoid", {"slope": alpha, "offset": beta}),
        "clip": clamp(alpha, beta),
    }
    return {**fused(activations[name]), **({} if scale == 1 else {"output_scale": scale})}


def _layout(op: Reading) -> dict[str, Any]:
    return when_set(channels_last=op.take("data_format data_layout", "NCHW").endswith("C"))


def _window(op: Reading, size: Sequence[int]) -> dict[str, Any]:
    rank, pads, algorithm = len(size), op.take("paddings"), op.take("padding_algorithm", "EXPLICIT")
    stride, dilation = op.take("strides"), op.take("dilations", 1)
    if algorithm == "SAME":
        shape = op.shape()[1:-1] if _layout(op) else op.shape()[2:]
        return window(rank, stride, 1, *same_padding(shape, size, stride, 1))
    ends = (0, 0) if algorithm == "VALID" else (pads, pads) if len(pads) == rank else (pads[::2], pads[1::2])
    return window(rank, stride, dilation, *ends)


def _convolution(op: Reading) -> Meaning:
    op.ignore("output_padding output_size")
    arguments = {**_window(op, op.shape("weight")[2:]), "groups": op.take("groups"), **_layout(op)}
    return "transposed_convolution" if "transpose" in op.op else "convolution", arguments


def _pooling(op: Reading) -> Meaning:
    mode, size = {"max": "max", "avg": "mean"}[op.take("pooling_type", "max")], op.take("kernel_size ksize")
    taps, counts, ceil_mode = _window(op, size), not op.take("exclusive", True), op.take("ceil_mode", False)
    if op.take("global_pooling") | op.take("adaptive"):
        return "pooling", {"mode": mode, "axes": last_axes(len(size)), **_layout(op)}
    return "pooling", {**pooling(mode, size, counts, ceil_mode, taps)[1], **_layout(op)}


def _matmul(op: Reading) -> Meaning:
    op.assign(weight="y")
    sides = (("input", "transpose_x trans_x"), ("weight", "transpose_y trans_y transpose_weight"))
    transposed = [role for role, names in sides if op.take(names, False)]
    return "matmul", {"scale": op.take("matmul_alpha alpha", 1), **when_set(transposed=transposed)}


def _linear(op: Reading) -> Meaning:
    """The axes of its input that the output lacks count as one."""
    op.ignore("in_num_col_dims x_num_col_dims y_num_col_dims")
    arguments = _matmul(op)[1]
    require(len(op.shape("weight")) == 2)
    return "matmul", {**arguments, **when_set(flattens=len(op.shape()) != len(op.outputs[0].shape or ()))}


def _addmm(op: Reading) -> Meaning:
    op.assign(bias="input", input="x", weight="y")
    beta = op.take("beta")
    return "matmul", {"scale": op.take("alpha"), **({} if beta == 1 else {"bias_scale": beta})}


def _row_norm(op: Reading) -> Meaning:
    function = plain_name(op.op)
    count = (
        len(op.take("normalized_shape")) if function == "rms_norm" else -op.axis(op.take("begin_norm_axis"))
    )
    return function, {"eps": op.take("epsilon"), "axes": last_axes(count)}


def _group_norm(op: Reading) -> Meaning:
    return "group_norm", {
        "eps": op.take("epsilon"),
        "groups": op.take("groups", op.shape()[1]),
        **_layout(op),
    }


def _batch_norm(op: Reading) -> Meaning:
    is_trainable, is_global = op.take("trainable_statistics", False), op.take("use_global_stats")
    is_training, momentum = not (is_global or (op.take("is_test") and not is_trainable)), op.take("momentum")
    updates = {"training": True, "momentum": round(1 - momentum, 7)} if is_training else {}
    return "batch_norm", {"eps": op.take("epsilon"), **updates, **_layout(op)}


def _binary(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        require(function not in ("div", "pow") or is_float(op.outputs[0].dtype))
        axis, ranks = op.take("axis", -1), sorted(len(op.shape(role)) for role in ("input", "other"))
        return function, when_set(trailing_axes=axis >= 0 and max(ranks[1] - axis - ranks[0], 0))

    return read


def _scale(op: Reading) -> Meaning:
    factor, offset = op.take("scale"), op.take("bias")
    if not is_float(op.outputs[0].dtype):
        factor, offset = int(factor), int(offset)
    return scaled(factor, offset if op.take("bias_after_scale") else offset * factor)


def _reduction(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        axes = None if op.op.endswith("mean_all") else op.take("axis dim")
        op.ignore("dtype in_dtype out_dtype")
        require(is_float(op.outputs[0].dtype) or not is_float(op.with_role("input").dtype))
        return function, {"axes": op.axes(None if op.take("reduce_all", False) else axes)}

    return read


def _prelu(op: Reading) -> Meaning:
    if op.take("mode") != "channel":
        return "leaky_relu", {}
    return "leaky_relu", {"axis": -1 if _layout(op) else op.axis(1)}


def _embedding(op: Reading) -> Meaning:
    op.assign(table="weight w", indices="x")
    op.ignore("sparse is_sparse is_distributed remote_prefetch")
    padding = op.take("padding_idx")
    return "gather", {"axis": -2, **({} if padding == -1 else {"zero_at": padding})}


def _gather(op: Reading) -> Meaning:
    op.assign(table="x")
    require(len(op.shape("indices")) <= 1)
    return "gather", {"axis": op.axis(op.take("axis dim"), "table")}


def _dropout(op: Reading) -> Meaning:
    rate, mode = op.take("p dropout_prob"), op.take("mode dropout_implementation")
    op.ignore("seed fix_seed")
    require(op.take("is_test") or not rate)
    return ("copy", {}) if mode == "upscale_in_train" or not rate else ("mul", {"constant": 1 - rate})


def _joined(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        op.roles.update({name: "part" for name, role in op.roles.items() if role == "input"})
        return function, {"axis": op.output_axis(op.take("axis"))}

    return read


def _slice(op: Reading) -> Meaning:
    op.ignore("infer_flags decrease_axis")
    return op.sliced(dict(zip(op.take("axes"), map(slice, op.take("starts"), op.take("ends")))))


def _along(function: str) -> Reader:
    return lambda op: (function, {"axis": op.axis(op.take("axis"))})


def _full(op: Reading) -> Meaning:
    op.assign(shape="x")
    op.ignore("shape dtype")
    return op.full(op.take("value"))


_ARITHMETIC = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "maximum": "max", "minimum": "min",
    "elementwise_pow": "pow",
}  # fmt: skip
_COMPARISONS = {
    "less_than": "less", "greater_than": "greater",
    **{name: name for name in ("equal", "not_equal", "less_equal", "greater_equal")},
    **{name: name for name in ("logical_and", "logical_or", "logical_xor")},
}  # fmt: skip
_READERS: dict[str, Reader] = by_name(
    {
        **{name: plain(function, **arguments) for name, (function, arguments) in _PLAIN.items()},
        **{
            f"{name} elementwise_{short} fused_elementwise_{short}": _binary(
                name if "imum" in name else short
            )
            for name, short in _ARITHMETIC.items()
        },
        **{name: _binary(function) for name, function in _COMPARISONS.items()},
        **{f"{name} reduce_{name}": _reduction(name) for name in ("sum", "mean", "max", "min")},
        "mean_all": _reduction("mean"),
        "scale": _scale,
        "pow": renamed("pow", constant="y factor"),
        "where": plain("where"),
        "gelu": lambda op: ("gelu", {"approximate": "tanh" if op.take("approximate") else "none"}),
        "leaky_relu": lambda op: leaky_relu(op.take("negative_slope alpha")),
        "prelu": _prelu,
        "elu": renamed("elu", alpha="alpha"),
        "hardsigmoid hard_sigmoid": renamed("hard_sigmoid", slope="slope", offset="offset"),
        "hardtanh clip": lambda op: clamp(op.take("t_min min"), op.take("t_max max")),
        "softplus": lambda op: softplus(op.take("beta"), op.take("threshold")),
        "swiglu": plain("glu", **fused(("silu", {}))),
        "matmul matmul_v2 legacy_matmul fused_matmul bmm": _matmul,
        "fc linear_v2 mul matmul_with_flatten": _linear,
        "addmm": _addmm,
        """conv2d conv3d depthwise_conv2d depthwise_conv2d_bias fused_conv2d fused_conv3d conv2d_transpose
        conv3d_transpose conv2d_transpose_bias depthwise_conv2d_transpose""": _convolution,
        "pool2d pool3d max_pool2d_with_index max_pool3d_with_index": _pooling,
        "softmax": _along("softmax"),
        "log_softmax": _along("log_softmax"),
        "layer_norm rms_norm": _row_norm,
        "group_norm instance_norm": _group_norm,
        "batch_norm": _batch_norm,
        "embedding lookup_table_v2": _embedding,
        "gather index_select": _gather,
        "dropout": _dropout,
        "cast": ignoring("dtype in_dtype out_dtype", Reading.cast),
        "contiguous assign": plain("copy"),
        """reshape reshape2 flatten flatten_contiguous_range squeeze squeeze2 unsqueeze
        unsqueeze2""": ignoring("shape start_axis stop_axis axis axes", plain("reshape")),
        "expand expand_v2": ignoring("shape", plain("expand")),
        "tile": ignoring("repeat_times", plain("tile")),
        "transpose transpose2": lambda op: transposition(op.take("perm axis")),
        "slice": _slice,
        "split split_with_num unbind": ignoring("num sections", _along("split")),
        "concat": _joined("concatenate"),
        "stack": _joined("stack"),
        "full full_like": _full,
        "full_int_array": ignoring("dtype", renamed("full", constant="value")),
    }
)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if plain_name(operator.op) not in _READERS:
        return None
    names = [(each.parameter or "").lower() for each in operator.inputs]
    unique = [f"{name}[{number}]" if names.count(name) > 1 else name for number, name in enumerate(names)]
    op = Reading(operator, outputs, unique)
    op.arguments = {name.lower(): value for name, value in op.arguments.items()}
    # The newer programs pass some attributes as tensors, whose values are among the arguments too. A legacy
    # tensor such as `Min` overrides the attribute `min`, and so must not pass for it.
    op.roles = {
        key: "shape" if given.parameter in operator.arguments else _ROLES.get(name, "-")
        for (key, given), name in zip(op.inputs.items(), names)
    }
    require(not any("int8" in (each.dtype or "") for each in (*operator.inputs, outputs[0])))
    op.expect(**_USUAL.get(plain_name(op.op), {}))
    function, arguments = _READERS[plain_name(op.op)](op)
    require(not arguments.keys() & (folded := _folded_in(op)).keys())
    for name, value in op.arguments.items():
        is_off = not value and _IDLE_WHEN_OFF.fullmatch(name)
        if is_off or _HARMLESS.fullmatch(name) or (_FOR_INT8.fullmatch(name) and value in (0, 1, [], [1])):
            op.ignore(name)
    return op, (function, {**arguments, **folded})
