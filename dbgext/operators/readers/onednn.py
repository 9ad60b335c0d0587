"""oneDNN's forward primitives on floats, with a sum and an eltwise as their post-ops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dbgext.operators.functions import Described, Shaped
from dbgext.operators.reading import (
    Meaning,
    Reader,
    Reading,
    by_name,
    clamp,
    fused,
    is_float,
    leaky_relu,
    plain,
    pooling,
    require,
    scaled,
    when_set,
    window,
)

ROLES = {
    "src": "input", "src_1": "other", "weights": "weight", "bias": "bias", "scale": "weight", "shift": "bias",
    "mean": "mean", "variance": "variance",
}  # fmt: skip
_BINARY = {
    "add": "add", "sub": "sub", "mul": "mul", "div": "div", "max": "maximum", "min": "minimum",
}  # fmt: skip
_NORM_FLAGS = ("use_scale", "use_shift", "use_scaleshift", "rms_norm")


def eltwise(arguments: Mapping[str, Any]) -> Meaning:
    """Of a primitive or a post-op. Version 2 has no alpha for soft_relu and hardswish."""
    name = arguments["alg_kind"].removeprefix("eltwise_").removesuffix("_use_dst_for_bwd")
    alpha, beta = float(arguments["alpha"]), float(arguments["beta"])
    meanings: dict[str, Meaning] = {
        **{each: (each, {}) for each in ("abs", "sqrt", "exp", "log", "tanh", "mish", "round")},
        **dict.fromkeys(("clip", "clip_v2"), clamp(alpha, beta)),
        "relu": leaky_relu(alpha),
        "bounded_relu": clamp(0, alpha),
        "elu": ("elu", {"alpha": alpha}),
        "swish": ("silu", {"slope": alpha}),
        "logistic": ("sigmoid", {}),
        "gelu_erf": ("gelu", {}),
        "gelu_tanh": ("gelu", {"approximate": "tanh"}),
        "soft_relu": ("softplus", {"beta": alpha or 1}),
        "logsigmoid": ("softplus", {"beta": -1}),
        "hardsigmoid": ("hard_sigmoid", {"slope": alpha, "offset": beta}),
        "hardswish": ("hard_swish", {"slope": alpha, "offset": beta} if alpha else {}),
        "square": ("pow", {"constant": 2}),
        "pow": ("pow", {"constant": beta, **({} if alpha == 1 else {"output_scale": alpha})}),
        "linear": scaled(alpha, beta),
    }
    return meanings[name]


def binary(arguments: Mapping[str, Any]) -> Meaning:
    """Of a primitive or a post-op."""
    return _BINARY[arguments["alg_kind"].removeprefix("binary_")], {}


def window_arguments(op: Reading) -> dict[str, Any]:
    stride = op.take("strides")
    dilation = [each + 1 for each in op.take("dilations", None) or [0]]
    return window(len(stride), stride, dilation, op.take("padding_l"), op.take("padding_r"))


def _convolution(op: Reading) -> Meaning:
    """With groups, its weights have an axis for them."""
    shape = op.shape("weight")
    groups = shape[0] if len(shape) > len(op.shape()) else 1
    layout = when_set(weight_shape=len(shape) > len(op.shape()) and [-1, *shape[2:]])
    return "convolution", {**window_arguments(op), "groups": groups, **layout}


def _inner_product(op: Reading) -> Meaning:
    layout = {"flattens": True, "weight_shape": [op.shape("weight")[0], -1]} if len(op.shape()) > 2 else {}
    return "matmul", {"transposed": ["weight"], **layout}


def _pooling(op: Reading) -> Meaning:
    algorithm = op.take("alg_kind")
    mode = "max" if "max" in algorithm else "mean"
    return pooling(mode, op.take("kernel"), "include" in algorithm, False, window_arguments(op))


def _softmax(op: Reading) -> Meaning:
    function = {"softmax_accurate": "softmax", "softmax_log": "log_softmax"}[op.take("alg_kind")]
    return function, {"axis": op.axis(op.take("axis"))}


def _normalization(op: Reading) -> Meaning:
    flags, arguments = op.take("flags"), {"eps": op.take("epsilon")}
    op.assign(shape=" ".join(name for name in ("scale", "shift") if f"use_{name}" not in flags))
    if op.op == "batch_normalization":
        op.assign(residual="src_1")
        activation = fused(("relu", {})) if any(each.endswith("relu") for each in flags) else {}
        return "batch_norm", {**arguments, "training": "use_global_stats" not in flags, **activation}
    require(set(flags) <= set(_NORM_FLAGS))
    if op.op == "group_normalization":
        return "group_norm", {**arguments, "groups": op.take("groups")}
    return "rms_norm" if "rms_norm" in flags else "layer_norm", arguments


# Each reads a primitive without its attributes.
PRIMITIVES: dict[str, Reader] = by_name(
    {
        "eltwise": lambda op: eltwise(op.renamed(alg_kind="alg_kind", alpha="alpha", beta="beta")),
        "binary": lambda op: binary(op.arguments),
        "prelu": plain("leaky_relu"),
        "matmul": plain("matmul"),
        "inner_product": _inner_product,
        "convolution": _convolution,
        "pooling": _pooling,
        "softmax": _softmax,
        "batch_normalization layer_normalization group_normalization": _normalization,
        "reorder": Reading.cast,
    }
)


def reading_of(operator: Described, outputs: Sequence[Shaped]) -> Reading:
    op = Reading(operator, outputs, [each.parameter or "" for each in operator.inputs])
    op.roles = {name: ROLES.get(name, "-") for name in op.inputs}
    return op


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if operator.op not in PRIMITIVES:
        return None
    op = reading_of(operator, outputs)
    require("src" in op.inputs and all(is_float(each.dtype) for each in (*operator.inputs, outputs[0])))
    require("use_scaleshift" not in op.arguments.get("flags", ()))
    op.ignore("prop_kind alg_kind fpmath_mode")
    (function, arguments), post_ops = PRIMITIVES[op.op](op), list(op.take("post_ops", ()))
    if post_ops[:1] == [{"kind": "sum", "scale": 1, "zero_point": 0}]:
        op.assign(residual="dst")
        require(function in ("matmul", "convolution") and post_ops.pop(0))
    if post_ops:
        (last,) = post_ops
        activation = fused(eltwise(last))
        require(last["scale"] == 1 and function in ("matmul", "convolution"))
        arguments = {**arguments, **activation}
    return op, (function, arguments)
