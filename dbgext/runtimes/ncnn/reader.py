"""ncnn's layers. A convolution or a product that has repacked and released its weights has no `weight`."""

from __future__ import annotations

from collections.abc import Sequence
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
    renamed,
    require,
    same_padding,
    when_set,
    window,
)

_ROLES = by_name(
    {
        "bottom_blob bottom_blobs[0]": "input", "bottom_blobs[1]": "other", "bias_data beta_data": "bias",
        "weight_data gamma_data slope_data": "weight",
    }
)  # fmt: skip
# By op_type.
_UNARY = """abs neg floor ceil square sqrt rsqrt exp log sin cos tan asin acos atan reciprocal tanh log10
    round trunc"""
_BINARY = "add sub mul div maximum minimum pow -sub -div -pow atan2 -atan2"  # "-" swaps the operands
_SAME_UPPER, _SAME_LOWER = -233, -234  # in place of a convolution's padding
_FULL, _VALID, _POOLS_SAME_UPPER = range(3)  # a pooling's pad_mode


def _unary(op: Reading) -> Meaning:
    function = dict(enumerate(_UNARY.split()))[op.take("op_type")]
    return ("pow", {"constant": 2}) if function == "square" else (function, {})


def _binary(op: Reading) -> Meaning:
    name, number = dict(enumerate(_BINARY.split()))[op.take("op_type")], op.take("b")
    if op.take("with_scalar"):
        return name.lstrip("-"), {"constant": number, **when_set(reversed=name[0] == "-")}
    require(len(op.shape()) == len(op.shape("other")))  # it has its own rules for other ranks
    if name[0] == "-":
        op.assign(input="bottom_blobs[1]", other="bottom_blobs[0]")
    return name.lstrip("-"), {}


def _activation(op: Reading) -> dict[str, Any]:
    op.expect(int8_scale_term=0, dynamic_weight=0, pad_value=0)
    op.ignore("bias_term")
    first, second = [*op.take("activation_params", ()), 0, 0][:2]
    hard_swish = "hard_swish", {"slope": first, "offset": second}
    by_type: tuple[Meaning | None, ...] = (
        None,
        ("relu", {}),
        leaky_relu(first),
        clamp(first, second),
        ("sigmoid", {}),
        ("mish", {}),
        hard_swish,
    )
    return fused(by_type[op.take("activation_type")])


def _pair(op: Reading, name: str) -> list[int]:
    return [op.take(f"{name}_h"), op.take(f"{name}_w")]


def _padding(op: Reading) -> list[list[int]]:
    return [[op.take("pad_top"), op.take("pad_left")], [op.take("pad_bottom"), op.take("pad_right")]]


def _convolution(op: Reading) -> Meaning:
    size, stride, dilation, ends = (
        _pair(op, "kernel"),
        _pair(op, "stride"),
        _pair(op, "dilation"),
        _padding(op),
    )
    if (mode := ends[0][1]) < 0:
        ends = same_padding(op.shape()[-2:], size, stride, dilation)[
            :: {_SAME_UPPER: 1, _SAME_LOWER: -1}[mode]
        ]
    require(len(op.shape()) > 1)  # it takes a vector as an InnerProduct does
    op.ignore("weight_data_size")
    layout = {"weight_shape": [op.take("num_output"), -1, *size]}
    return "convolution", {
        **window(2, stride, dilation, *ends),
        "groups": op.take("group", 1),
        **layout,
        **_activation(op),
    }


def _inner_product(op: Reading) -> Meaning:
    op.ignore("weight_data_size")
    layout = {"weight_shape": [op.take("num_output"), -1], "transposed": ["weight"], "flattens": True}
    return "matmul", {**layout, **_activation(op)}


def _pooling(op: Reading) -> Meaning:
    size, stride, ends, pad_mode = _pair(op, "kernel"), _pair(op, "stride"), _padding(op), op.take("pad_mode")
    mode, counts = ("max", "mean")[op.take("pooling_type")], op.take("avgpool_count_include_pad")
    op.ignore("out_w out_h")
    if op.take("global_pooling") | op.take("adaptive_pooling"):
        require(len(op.shape()) == 3)
        return "pooling", {
            "mode": mode,
            "axes": [-2, -1],
            **when_set(flattens=len(op.outputs[0].shape or ()) < 3),
        }
    require(pad_mode == _VALID or mode == "max" or (pad_mode == _FULL and not counts))
    if pad_mode not in (_FULL, _VALID):
        ends = same_padding(op.shape()[-2:], size, stride, 1)[:: 1 if pad_mode == _POOLS_SAME_UPPER else -1]
    return pooling(mode, size, counts, pad_mode == _FULL, window(2, stride, 1, *ends))


def _row_norm(op: Reading) -> Meaning:
    op.ignore("affine")
    axes = [-1] if op.take("affine_size") == op.shape()[-1] else [-2, -1]
    require(len(op.shape()) >= len(axes))
    return "rms_norm" if op.op == "RMSNorm" else "layer_norm", {"eps": op.take("eps"), "axes": axes}


def _axis(op: Reading, rank: int) -> int:
    """A batch adds an axis that a layer does not count, so one from the front is known only for a vector."""
    axis: int = op.take("axis")
    require(axis < 0 or rank == 1)
    return min(axis, -1)


def _concatenate(op: Reading) -> Meaning:
    op.roles = dict.fromkeys(op.inputs, "part")
    op.ignore("axis")
    (axis,) = (
        n for n in range(-len(op.shape("part")), 0) if op.shape("part")[n] != (op.outputs[0].shape or ())[n]
    )
    return "concatenate", {"axis": axis}


_READERS: dict[str, Reader] = by_name(
    {
        **{name: plain(name.lower()) for name in ("Sigmoid", "TanH", "Mish", "Softplus", "Erf")},
        "Swish": plain("silu"),
        "AbsVal": plain("abs"),
        "ReLU": lambda op: leaky_relu(op.take("slope")),
        "ELU": renamed("elu", alpha="alpha"),
        "GELU": lambda op: ("gelu", {"approximate": "tanh" if op.take("fast_gelu") else "none"}),
        "Clip": lambda op: clamp(op.take("min"), op.take("max")),
        "HardSigmoid": renamed("hard_sigmoid", slope="alpha", offset="beta"),
        "HardSwish": renamed("hard_swish", slope="alpha", offset="beta"),
        "UnaryOp": _unary,
        "BinaryOp": _binary,
        "Convolution ConvolutionDepthWise": _convolution,
        "InnerProduct": _inner_product,
        "Pooling": _pooling,
        "LayerNorm RMSNorm": _row_norm,
        "Softmax": lambda op: ("softmax", {"axis": _axis(op, len(op.shape()))}),
        "Concat": _concatenate,
        "Flatten Squeeze ExpandDims": plain("reshape"),
        "Noop DeepCopy Packing": plain("copy"),
    }
)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    if operator.op not in _READERS:
        return None
    op = Reading(operator, outputs, [each.parameter or "" for each in operator.inputs])
    op.roles = {name: _ROLES.get(name, "-") for name in op.inputs}
    require(op.has("input") and all(is_float(each.dtype) for each in (*operator.inputs, *outputs)))
    return op, _READERS[op.op](op)
