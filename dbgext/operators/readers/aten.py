"""PyTorch's operators, by their names without the overload or an in-place underscore."""

from __future__ import annotations

import math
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
    softplus,
    transposition,
    when_set,
    window,
)

_ROLES = {
    "self": "input", "input": "input", "other": "other", "exponent": "other", "attn_mask": "mask",
    "attn_bias": "mask",
    "running_mean": "mean", "running_var": "variance", "tensors": "part", "index": "indices", "out": "shape",
    **{name: name for name in ("weight", "bias", "condition", "query", "key", "value", "indices")},
    "min": "min", "max": "max",
}  # fmt: skip
_HARMLESS = """device pin_memory non_blocking copy memory_format cudnn_enable cudnn_enabled benchmark
    deterministic allow_tf32 sparse_grad keepdim dtype out_dtype half_to_float"""
_FLOAT32_EPS, _FLOAT64_EPS = 2.0**-23, 2.0**-52


def _number(op: Reading, name: str) -> Any:
    """A Python number, which a recorder lists among the arguments and perhaps among the inputs too."""
    value = op.take(name, None)
    require(value is None or isinstance(value, (int, float)))
    return value


def _require_no_truncation(op: Reading, *numbers: Any) -> None:
    """A kernel on integers drops the fractions of its arguments."""
    require(is_float(op.outputs[0].dtype) or not any(each and each % 1 for each in numbers))


def _binary(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        left, right, alpha = _number(op, "self"), _number(op, "other exponent"), op.take("alpha", 1)
        if left is not None and right is not None:  # as in torch.add(1, 2)
            require("self" in op.inputs)
            left = None
        name, arguments = op.binary(function, left, None if right is None else right * alpha)
        scale = {"scale": alpha} if alpha != 1 and right is None else {}
        return name, {**arguments, **scale, **when_set(rounding=op.take("rounding_mode", None))}

    return read


def _reversed_sub(op: Reading) -> Meaning:
    op.expect(alpha=1)
    op.assign(input="other", other="self")
    return op.binary("sub", _number(op, "other"))


def _floor_divide(op: Reading) -> Meaning:
    return "div", {**_binary("div")(op)[1], "rounding": "floor"}


def _on_booleans(reader: Reader) -> Reader:
    def read(op: Reading) -> Meaning:
        require(op.outputs[0].dtype == "bool")
        return reader(op)

    return read


def _masked_fill(op: Reading) -> Meaning:
    op.assign(condition="mask", input="value", other="self")
    return op.where(_number(op, "value"))


def _clamp(op: Reading) -> Meaning:
    ends = _number(op, "min min_val"), _number(op, "max max_val")
    _require_no_truncation(op, *ends)
    return clamp(*ends)


def _elu(op: Reading) -> Meaning:
    op.expect(scale=1, input_scale=1)
    return "elu", {"alpha": op.take("alpha")}


def _prelu(op: Reading) -> Meaning:
    return "leaky_relu", {"axis": op.axis(1 if len(op.shape()) > 1 else 0)}


def _product(op: Reading) -> Meaning:
    op.assign(weight="other mat2 batch2 vec tensor", offsets="offs")
    if "mat1" in op.inputs or "batch1" in op.inputs:
        op.assign(bias="self", input="mat1 batch1")
    beta = op.take("beta", 1)
    if not beta:  # then even a NaN in it is ignored
        op.assign(shape="self")
    if op.has("offsets"):
        require((len(op.shape()), len(op.shape("weight"))) == (2, 3) and not op.has("bias"))
    scale = op.take("alpha", 1)
    _require_no_truncation(op, scale, beta)
    return "matmul", {"scale": scale, **when_set(bias_scale=beta != 1 and beta)}


def _convolution(op: Reading) -> Meaning:
    size, stride, dilation = op.shape("weight")[2:], op.take("stride"), op.take("dilation")
    padding, is_transposed = op.take("padding"), op.take("transposed", "transpose" in op.op)
    ends: Any = [0 if padding == "valid" else padding] * 2
    ends = same_padding(op.shape()[-len(size) :], size, 1, dilation) if padding == "same" else ends
    op.ignore("output_padding")
    arguments = {**window(len(size), stride, dilation, *ends), "groups": op.take("groups")}
    return "transposed_convolution" if is_transposed else "convolution", arguments


def _spatial_rank(op: Reading) -> int:
    return int(re.findall(r"([123])d", op.op)[0])


def _pooling(op: Reading) -> Meaning:
    rank, mode = _spatial_rank(op), "max" if "max" in op.op else "mean"
    require(mode == "max" or is_float(op.outputs[0].dtype))  # a mean of integers is truncated
    if "adaptive" in op.op:
        op.ignore("output_size")
        return "pooling", {"mode": mode, "axes": last_axes(rank)}
    op.expect(divisor_override=None)
    size, padding = op.take("kernel_size"), op.take("padding")
    taps = window(rank, op.take("stride") or size, op.take("dilation", 1), padding, padding)
    return pooling(mode, size, op.take("count_include_pad", False), op.take("ceil_mode"), taps)


def _resize(op: Reading) -> Meaning:
    rank, aligns = _spatial_rank(op), op.take("align_corners", False)
    mode = next(each for each in ("nearest", "cubic", "linear") if each in op.op)
    names = ["scales"] if rank == 1 else [f"scales_{axis}" for axis in "dhw"[-rank:]]
    scales = op.take("scale_factors", None) or [op.take(name, None) for name in names]
    op.ignore("output_size")
    is_centred = not aligns and (mode != "nearest" or "exact" in op.op)
    return op.resized(mode, last_axes(rank), aligns, is_centred, scales if all(scales) else None)


def _attention(op: Reading) -> Meaning:
    op.expect(dropout_p=0)
    op.ignore("enable_gqa compute_log_sumexp return_debug_mask")
    if op.op == "_scaled_dot_product_flash_attention" and op.take("is_causal"):  # it aligns their ends
        require(op.shape("query")[-2] == op.shape("key")[-2])
    scale = op.take("scale")
    scale = op.shape("query")[-1] ** -0.5 if scale is None else scale
    return "attention", {"scale": scale, "causal": op.take("is_causal")}


def _layer_norm(op: Reading) -> Meaning:
    eps = op.take("eps")
    if eps is None:
        eps = _FLOAT64_EPS if op.with_role("input").dtype == "float64" else _FLOAT32_EPS
    axes = last_axes(len(op.take("normalized_shape")))
    return "rms_norm" if "rms" in op.op else "layer_norm", {"eps": eps, "axes": axes}


def _group_norm(op: Reading) -> Meaning:
    op.ignore("N C HxW momentum")
    op.expect(use_input_stats=True)
    return "group_norm", {"eps": op.take("eps"), "groups": op.take("num_groups group", op.shape()[1])}


def _batch_norm(op: Reading) -> Meaning:
    is_training, momentum = op.take("training", False), op.take("momentum")
    updates = {"momentum": momentum} if is_training and op.has("mean") else {}
    return "batch_norm", {"eps": op.take("eps"), "training": is_training, **updates}


def _cross_entropy(op: Reading) -> Meaning:
    op.assign(indices="target")
    require(not is_float(op.with_role("indices").dtype))
    return "cross_entropy", {
        "axis": op.axis(1 if len(op.shape()) > 1 else 0), "ignored": op.take("ignore_index"),
        "reduction": ("none", "mean", "sum")[op.take("reduction")], "smoothing": op.take("label_smoothing"),
    }  # fmt: skip


def _reduction(function: str, **names: str) -> Reader:
    def read(op: Reading) -> Meaning:
        if op.has("other"):
            return {"max": "maximum", "min": "minimum"}[function], {}
        require(function not in ("any", "all") or op.take("dim", None) != [])  # that reduces nothing
        return function, {"axes": op.axes(op.take("dim", None)), **op.renamed(**names)}

    return read


def _variance(op: Reading) -> Meaning:
    correction = op.take("correction unbiased")
    return "variance", {
        **_reduction("variance")(op)[1],
        "correction": 1 if correction is None else +correction,
    }


def _along(function: str, role: str = "input", **names: str) -> Reader:
    return lambda op: (function, {"axis": op.axis(op.take("dim"), role), **op.renamed(**names)})


def _ordered(function: str, **names: str) -> Reader:
    def read(op: Reading) -> Meaning:
        op.ignore("stable")  # it only settles which of the right orders it is
        op.expect(sorted=True)
        return _along(function, **names)(op)

    return read


def _embedding(op: Reading) -> Meaning:
    op.assign(table="weight")
    op.ignore("padding_idx scale_grad_by_freq sparse")  # they concern the gradient
    return "gather", {"axis": op.axis(0, "table")}


def _gather(function: str) -> Reader:
    def read(op: Reading) -> Meaning:
        op.assign(table="self")
        return _along(function, "table")(op)

    return read


def _indexed_axes(op: Reading) -> list[int]:
    """The first axis of the table that each index takes. A mask takes as many as it has."""
    axes, extra = [], 0
    for name, given in op.inputs.items():
        if op.roles.get(name) == "indices":
            require(given.dtype != "uint8")
            axes.append(op.axis(int(name.removeprefix("indices[").removesuffix("]")) + extra, "table"))
            extra += len(given.shape or ()) - 1 if given.dtype == "bool" else 0
    return axes


def _index(op: Reading) -> Meaning:
    op.assign(table="self")
    axes = _indexed_axes(op)
    if len(axes) == 1 and op.with_role("indices").dtype != "bool":
        return "gather", {"axis": axes[0]}
    return "index", {"axes": axes}


def _index_put(op: Reading) -> Meaning:
    op.assign(table="self", input="values source")
    op.ignore("unsafe")
    op.expect(alpha=1)
    axes = [op.axis(op.take("dim"), "table")] if "source" in op.inputs else _indexed_axes(op)
    return "index_put", {"axes": axes, "accumulates": op.take("accumulate", "add" in op.op)}


def _scatter(op: Reading) -> Meaning:
    op.assign(table="self", input="src")
    constant = {} if op.has("input") else {"constant": _number(op, "value")}
    return "scatter_elements", {
        "axis": op.axis(op.take("dim"), "table"),
        "accumulates": "add" in op.op,
        **constant,
    }


def _cast(op: Reading) -> Meaning:
    op.assign(shape="other")
    if "src" in op.inputs:
        op.assign(shape="self", input="src")
    if math.prod(op.shape()) != math.prod(op.outputs[0].shape or ()):  # `copy_` broadcasts
        return _by_shape("expand")(op)
    return op.cast()


def _dropout(op: Reading) -> Meaning:
    rate, is_training = op.take("p"), op.take("train")
    require(not rate or is_training is False)
    return "copy", {}


def _by_shape(function: str) -> Reader:
    """For a move that the shapes of its input and output describe."""

    def read(op: Reading) -> Meaning:
        require(
            op.outputs[0].dtype == op.with_role("input").dtype
        )  # `view` can also take the bits as another type
        op.assign(shape="other")
        op.ignore("size sizes shape dim dims start_dim end_dim implicit repeats")
        return function, {}

    return read


def _transpose(op: Reading) -> Meaning:
    order = list(range(len(op.shape())))
    if "dims" in op.arguments or op.op == "numpy_T":
        return transposition(op.take("dims", order[::-1]))
    first, second = op.take("dim0 axis0", -min(len(order), 2)), op.take("dim1 axis1", -1)
    order[first], order[second] = order[second], order[first]
    return transposition(order)


def _slice(op: Reading) -> Meaning:
    axis = op.take("dim")
    if "step" in op.arguments:
        return op.sliced({axis: slice(op.take("start"), op.take("end"), op.take("step"))})
    start = range(op.shape()[axis])[op.take("index start")]
    return op.sliced({axis: slice(start, start + op.take("length", 1))})


def _split(op: Reading) -> Meaning:
    op.ignore("split_size split_sizes chunks sections indices")
    return "split", {"axis": op.axis(op.take("dim"))}


def _pad(op: Reading) -> Meaning:
    widths, mode = op.take("pad"), op.take("mode", "constant")
    mode = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}[mode]
    return padded(list(zip(widths[::2], widths[1::2]))[::-1], mode, op.take("value"))


def _repeat(op: Reading) -> Meaning:
    op.ignore("output_size")
    return "repeat", {"axis": op.axis(op.take("dim")), "count": op.take("repeats")}


def _full(value: int | None) -> Reader:
    def read(op: Reading) -> Meaning:
        op.assign(shape="self")
        op.ignore("size")
        return op.full(_number(op, "fill_value value s") if value is None else value)

    return read


def _arange(op: Reading) -> Meaning:
    op.ignore("end")
    start, step = op.take("start", 0), op.take("step", 1)
    require(is_float(op.outputs[0].dtype) or isinstance(start + step, int))
    return "arange", {"start": start, "step": step}


def _einsum(op: Reading) -> Meaning:
    op.ignore("path")
    return "einsum", {"equation": op.take("equation").replace(" ", "")}


_BINARY = {
    "add": "add", "sub subtract": "sub", "mul multiply": "mul", "div divide true_divide": "div",
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
    **{name: name for name in ("pow", "maximum", "minimum", "remainder", "atan2")},
    **{f"logical_{name}": f"logical_{name}" for name in ("and", "or", "xor")},
}  # fmt: skip
# These give the same on the codes of a quantised tensor, which a run cannot tell from plain 8-bit integers.
_MOVES: dict[str, Reader] = {
    "to to_copy type_as copy": _cast,
    "clone contiguous alias detach lift_fresh resolve_conj resolve_neg pin_memory": plain("copy"),
    "view reshape unsafe_view view_as reshape_as": _by_shape("reshape"),
    "flatten unflatten ravel squeeze unsqueeze": _by_shape("reshape"),
    "expand expand_as broadcast_to": _by_shape("expand"),
    "repeat tile": _by_shape("tile"),
    "transpose swapaxes t mT numpy_T permute": _transpose,
    "slice select narrow": _slice,
    "split split_with_sizes chunk tensor_split unbind unsafe_split unsafe_chunk": _split,
}
_READERS: dict[str, Reader] = by_name(
    {
        **_MOVES,
        **{name.replace("is_", "is"): plain(name) for name in f"{UNARY} tanh sigmoid relu silu mish".split()},
        **{names: _binary(function) for names, function in _BINARY.items()},
        **{
            f"{name} i{name} bitwise_{name}": _on_booleans(_binary(f"logical_{name}"))
            for name in ("and", "or", "xor")
        },
        **{name: _reduction(name) for name in ("sum", "mean", "prod", "logsumexp", "any", "all")},
        **{f"{name} a{name}": _reduction(name) for name in ("max", "min")},
        **{name: _along(name) for name in ("cumsum", "argmax", "argmin", "log_softmax")},
        **{name: _ordered(name, descending="descending") for name in ("sort", "argsort")},
        "bitwise_not": _on_booleans(plain("logical_not")),
        "rsub": _reversed_sub,
        "floor_divide": _floor_divide,
        "square": plain("pow", constant=2),
        "where": lambda op: op.where(_number(op, "self"), _number(op, "other")),
        "masked_fill": _masked_fill,
        "clamp clip clamp_min clamp_max hardtanh": _clamp,
        "relu6": plain("clamp", min=0, max=6),
        "gelu": renamed("gelu", approximate="approximate"),
        "leaky_relu": lambda op: leaky_relu(op.take("negative_slope")),
        "prelu": _prelu,
        "elu": _elu,
        "softplus": lambda op: softplus(op.take("beta"), op.take("threshold")),
        "hardsigmoid": plain("hard_sigmoid"),
        "hardswish": plain("hard_swish"),
        "glu": lambda op: (
            "glu",
            {"axis": op.axis(op.take("dim")), "activation": "sigmoid", "reversed": True},
        ),
        "linear": plain("matmul", transposed=["weight"]),
        "matmul mm bmm mv dot addmm baddbmm grouped_mm": _product,
        "einsum": _einsum,
        "convolution conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": _convolution,
        **{
            f"""avg_pool{rank}d max_pool{rank}d max_pool{rank}d_with_indices adaptive_avg_pool{rank}d
            adaptive_max_pool{rank}d""": _pooling
            for rank in "123"
        },
        """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest_exact1d
        upsample_nearest_exact2d upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
        upsample_trilinear3d upsample_bicubic2d""": _resize,
        """scaled_dot_product_attention scaled_dot_product_flash_attention_for_cpu
        scaled_dot_product_flash_attention scaled_dot_product_efficient_attention
        scaled_dot_product_cudnn_attention""": _attention,
        "softmax special_softmax": _along("softmax"),
        "special_log_softmax": _along("log_softmax"),
        "layer_norm native_layer_norm rms_norm fused_rms_norm": _layer_norm,
        "group_norm native_group_norm instance_norm": _group_norm,
        "batch_norm native_batch_norm": _batch_norm,
        "native_batch_norm_legit native_batch_norm_legit_no_training": _batch_norm,
        "cross_entropy_loss": _cross_entropy,
        "var": _variance,
        "linalg_vector_norm norm": _reduction("norm", order="ord p"),
        "topk": _ordered("topk", k="k", descending="largest"),
        "nonzero": plain("nonzero"),
        "one_hot": ignoring("num_classes", plain("one_hot")),
        "embedding": _embedding,
        "index_select": _gather("gather"),
        "gather": _gather("gather_elements"),
        "index unsafe_index": _index,
        "index_put index_put_impl index_add index_copy": _index_put,
        "scatter scatter_add": _scatter,
        "dropout feature_dropout": _dropout,
        "cat concat concatenate": lambda op: ("concatenate", {"axis": op.output_axis(op.take("dim"))}),
        "stack": lambda op: ("stack", {"axis": op.output_axis(op.take("dim"))}),
        "pad constant_pad_nd": _pad,
        "flip": lambda op: ("flip", {"axes": sorted(map(op.axis, op.take("dims")))}),
        "roll": lambda op: (
            "roll",
            {"axes": list(map(op.axis, op.take("dims"))), "shifts": op.take("shifts")},
        ),
        "tril triu": lambda op: ("triangle", {"upper": "triu" in op.op, "diagonal": op.take("diagonal")}),
        "repeat_interleave": _repeat,
        "zeros zeros_like new_zeros zero": _full(0),
        "ones ones_like new_ones": _full(1),
        "full full_like new_full fill scalar_tensor": _full(None),
        "arange": _arange,
    }
)
_MOVE_NAMES = by_name(_MOVES)


def read(operator: Described, outputs: Sequence[Shaped]) -> tuple[Reading, Meaning] | None:
    name = operator.op.partition(".")[0].strip("_")
    if name not in _READERS:
        return None
    op = Reading(operator, outputs, [each.parameter or "" for each in operator.inputs])
    op.roles = {each: role for each in op.inputs if (role := _ROLES.get(each.partition("[")[0]))}
    op.ignore(_HARMLESS)
    require(op.take("layout", None) in (None, "strided"))
    meaning = _READERS[name](op)
    types = [each.dtype for each in operator.inputs]
    require(not {"int8", "uint8"}.intersection(types) or (name in _MOVE_NAMES and meaning[0] != "cast"))
    if op.arguments.get("dtype") and meaning[0] not in ("cast", "full"):  # it converts its input first
        require(is_float(op.arguments["dtype"]) or not any(map(is_float, types)))
    return op, meaning
