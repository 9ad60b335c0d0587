"""ONNX Runtime's fused operators, and the standard ones for which onnx.reference is slow or inexact."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from dbgext.operators.kernels import products, rows, windows
from dbgext.operators.kernels.pointwise import ACTIVATIONS, erf
from dbgext.replay.backends.onnx.node import Kernel, Node
from dbgext.replay.case import unknown
from dbgext.tensor.decode import Array

NCHWC = "com.microsoft.nchwc"
_FUSED = {
    "Relu": "relu", "LeakyRelu": "leaky_relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "Clip": "clip",
    "HardSigmoid": "hard_sigmoid", "HardSwish": "hard_swish",
}  # fmt: skip


def _activated(node: Node, values: Array) -> Array:
    name = node.attribute("activation")
    if not name:
        return values
    if name not in _FUSED:
        raise unknown(f"replay does not know the fused activation {name}")
    separate = [node.attribute(f"activation_{each}") for each in ("alpha", "beta")]
    parameters = node.attribute("activation_params") or [each for each in separate if each is not None]
    return ACTIVATIONS[_FUSED[name]](values, *map(float, parameters))


def window_of(node: Node, size: tuple[int, ...], shape: tuple[int, ...]) -> windows.Window:
    """`shape` is the input's spatial shape."""
    rank, padding = len(size), node.attribute("auto_pad", "NOTSET")
    pads = (node.attribute("pads") if padding in ("NOTSET", "") else None) or [0] * 2 * rank
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    window = windows.Window(size, strides, dilations, pads[:rank], pads[rank:])
    return window.same(shape, padding == "SAME_UPPER") if padding.startswith("SAME") else window


def _convolution(node: Node) -> Array:
    x, filters, bias, groups = node[0], node[1], node.optional(2), node.attribute("group", 1)
    if node.attribute("domain") == NCHWC:  # its weights are padded to whole blocks, and the run's tensors not
        missing = filters.shape[1] * groups - x.shape[1]
        x = np.pad(x, [(0, 0), (0, missing), (0, 0), (0, 0)])
    result = windows.convolution(x, filters, window_of(node, filters.shape[2:], x.shape[2:]), groups)
    result = rows.affine(result, None, rows.per_channel(bias, x.ndim))[:, : node.output_shape[1]]
    return _activated(node, result + node.optional(3, 0))


def _transposed_convolution(node: Node) -> Array:
    node.refuse("output_shape")
    if node.attribute("auto_pad", "NOTSET").startswith("SAME"):
        raise unknown("replay does not know its auto_pad")
    x, filters = node[0], node[1]
    window, groups = window_of(node, filters.shape[2:], x.shape[2:]), node.attribute("group", 1)
    result = windows.transposed_convolution(x, filters, window, groups, node.output_shape[2:])
    return rows.affine(result, None, rows.per_channel(node.optional(2), x.ndim))


def pooled(node: Node, x: Array) -> Array:
    is_last = node.attribute("channels_last") or node.case.op.startswith("Nhwc")
    x, is_max = windows.channels_first(x) if is_last else x, "Max" in node.case.op
    if "Global" in node.case.op:
        result = windows.adaptive_pooling(x, [1] * (x.ndim - 2), is_max)
    else:
        window = window_of(node, tuple(node.attribute("kernel_shape")), x.shape[2:])
        shape = node.output_shape[1:-1] if is_last else node.output_shape[2:]
        result = windows.pooling(x, window, shape, is_max, bool(node.attribute("count_include_pad")))
    return windows.channels_last(result) if is_last else result


def transposed_if(node: Node, attribute: str, values: Array) -> Array:
    return values.swapaxes(-1, -2) if node.attribute(attribute) and values.ndim > 1 else values


def _product(node: Node) -> Array:
    factors = []
    for slot, side in enumerate("AB"):
        values = np.moveaxis(node[slot], 0, -2) if node.attribute(f"transBatch{side}") else node[slot]
        factors.append(transposed_if(node, f"trans{side}", values))
    if factors[0].dtype.kind != "f":
        return np.asarray(factors[0] @ factors[1])
    result = node.attribute("alpha", 1) * products.matmul(*factors)
    beta = node.attribute("beta", 1)
    return _activated(node, result + beta * node.optional(2, 0) if beta else result)


def _softmax(node: Node, function: Callable[[Array, int], Array]) -> Array:
    """Before opset 13 it spans every axis from `axis` on."""
    x = node[0]
    if node.opset >= 13:
        return function(x, node.attribute("axis", -1))
    return function(x.reshape(*x.shape[: node.attribute("axis", 1)], -1), -1).reshape(x.shape)


def _layer_norm(node: Node) -> Array:
    axis, is_centred = node.attribute("axis", -1), node.case.op == "LayerNormalization"
    return rows.layer_norm(
        node[0], axis, node.attribute("epsilon", 1e-5), node[1], node.optional(2), is_centred
    )


def _skip_layer_norm(node: Node) -> list[Array | None]:
    is_centred = "Simplified" not in node.case.op
    total = node[0] + node[1] + node.optional(4 if is_centred else 3, 0)
    shift, eps = node.optional(3) if is_centred else None, node.attribute("epsilon", 1e-12)
    return [rows.layer_norm(total, -1, eps, node[2], shift, is_centred), None, None, total]


def _embed_layer_norm(node: Node) -> list[Array | None]:
    total = node[2][node[0]] + node[3][node.optional(8, np.arange(node[0].shape[1]))]
    total = total if node.optional(1) is None else total + node[4][node[1]]
    return [rows.layer_norm(total, -1, node.attribute("epsilon", 1e-12), node[5], node[6]), None, total]


def _batch_norm(node: Node) -> Array:
    node.refuse("training_mode")
    return rows.batch_norm(node[0], node[3], node[4], node.attribute("epsilon", 1e-5), node[1], node[2])


def _heads(values: Array, count: int) -> Array:
    """From [batch, tokens, hidden] to [batch, heads, tokens, width]."""
    return values if values.ndim == 4 else values.reshape(*values.shape[:2], count, -1).swapaxes(1, 2)


def _attended(node: Node, parts: list[Array], mask: Array | None, bias: Array | None) -> Array:
    query, key, value = parts
    count, seen = query.shape[2], key.shape[2]
    allowed = np.ones((1, 1, count, seen), bool)
    if mask is not None and mask.shape == (len(query),):
        allowed = allowed & (np.arange(seen) < mask[:, None, None, None])
    elif mask is not None and mask.ndim in (2, 3):
        allowed = allowed & (mask.reshape(len(mask), 1, -1, seen) > 0)
    elif mask is not None:
        raise unknown("replay does not know this form of mask")
    added = np.where(allowed, 0, node.attribute("mask_filter_value", -10000.0)) + (
        0 if bias is None else bias
    )
    if node.attribute("unidirectional"):
        added = np.where(np.tri(count, seen, seen - count, bool), added, -np.inf)
    result = products.attention(query, key, value, node.attribute("scale") or query.shape[3] ** -0.5, added)
    return result.swapaxes(1, 2).reshape(len(query), count, -1)


def _attention(node: Node) -> Array:
    node.refuse("do_rotary", 4)
    projected = products.matmul(node[0], node[1]) + node.optional(2, 0)
    sizes = node.attribute("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    parts = np.split(projected, np.cumsum(sizes[:2]), 2)
    heads = [_heads(each, node.attribute("num_heads")) for each in parts]
    return _attended(node, heads, node.optional(3), node.optional(5))


def _multi_head_attention(node: Node) -> list[Array]:
    node.refuse(8, 9)
    parts = [node[0], node[1], node[2]]
    if (bias := node.optional(3)) is not None:
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        parts = [each if each.ndim == 4 else each + own for each, own in zip(parts, biases)]
    parts = [_heads(each, node.attribute("num_heads")) for each in parts]
    if node.optional(6) is not None:
        parts[1:] = (np.concatenate(pair, 2) for pair in zip((node[6], node[7]), parts[1:]))
    return [_attended(node, parts, node.optional(4), node.optional(5)), *parts[1:]]


def _group_query_attention(node: Node) -> Array:
    node.refuse("sliding_window_cache", *range(9, 16))
    if node.attribute("smooth_softmax", 0) > 0 or not node.attribute("causal", 1):
        raise unknown("replay knows only its causal form, with a plain softmax")
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.optional(1) is None:
        query, key, value = np.split(_heads(node[0], heads + 2 * shared), [heads, heads + shared], 1)
    else:
        query, key, value = _heads(node[0], heads), _heads(node[1], shared), _heads(node[2], shared)
    count, results = query.shape[2], []
    for sample, last in enumerate(node[5].reshape(-1)):
        past = max(int(last) + 1 - count, 0)
        q, k, v, places = query[sample], key[sample], value[sample], past + np.arange(count)
        if node.attribute("do_rotary"):
            is_interleaved = bool(node.attribute("rotary_interleaved"))
            q, k = (rows.rotated(each, node[7][places], node[8][places], is_interleaved) for each in (q, k))
        if past:
            k, v = (np.concatenate([node[slot][sample, :, :past], new], 1) for slot, new in ((3, k), (4, v)))
        distances, reach = places[:, None] - np.arange(past + count), node.attribute("local_window_size", -1)
        is_seen = (distances >= 0) & ((distances < reach) | (reach < 0))
        scale, softcap = node.attribute("scale") or q.shape[2] ** -0.5, node.attribute("softcap", 0)
        result = products.attention(q, k, v, scale, np.where(is_seen, 0, -np.inf), softcap)
        result[:, places > last] = np.nan  # padding, for which any value will do
        results.append(result.swapaxes(0, 1).reshape(count, -1))
    return np.stack(results)


def _rotary_embedding(node: Node) -> Array:
    x, places = node[0], node[1]
    heads = _heads(x, node.attribute("num_heads") or x.shape[2] // (2 * node[2].shape[1]))
    places = places.reshape(1, 1) + np.arange(heads.shape[2]) if places.size == 1 else places
    half = (node.attribute("rotary_embedding_dim") or heads.shape[3]) // 2
    cos, sin = (node[slot][places][:, None, :, :half] for slot in (2, 3))
    result = rows.rotated(heads, cos, sin, bool(node.attribute("interleaved")))
    return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(x.shape)


def _cast(node: Node) -> Array:
    is_exact = node.output_type == "bool" or "int" in node.output_type
    return node[0].astype(node.output_type) if is_exact else node[0].astype(np.float64)


def _reordered(node: Node) -> Array:
    if not node.attribute("channels_last"):
        return node[0]
    return (windows.channels_first if node.case.op == "ReorderInput" else windows.channels_last)(node[0])


def _blocked_upsample(node: Node) -> Array:
    if node.attribute("mode", "nearest") != "nearest":
        raise unknown("replay does not know its mode")
    return node[0].repeat(node.attribute("scales")[2], 2).repeat(node.attribute("scales")[3], 3)


def _filled(node: Node) -> Array:
    value = node.attribute("value", {"values": [0]})["values"][0]
    if math.prod(node[0].tolist()) != math.prod(node.output_shape):
        raise ValueError("its shape is not the recorded one")
    return np.full(node.output_shape, float(value) if isinstance(value, str) else value)


def _gelu(node: Node) -> Array:
    is_approximate = node.case.op == "FastGelu" or node.attribute("approximate") == "tanh"
    return ACTIVATIONS["gelu_tanh" if is_approximate else "gelu"](node[0] + node.optional(1, 0))


KERNELS: dict[str, Kernel] = {
    **dict.fromkeys(("Conv", "FusedConv"), _convolution),
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "TransposeMatMul", "FusedGemm"), _product),
    **dict.fromkeys(
        ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "NhwcMaxPool"),
        lambda node: pooled(node, node[0]),
    ),
    **dict.fromkeys(("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization"), _layer_norm),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), _skip_layer_norm),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu"), _gelu),
    **dict.fromkeys(("Cast", "CastLike"), _cast),
    **dict.fromkeys(("ReorderInput", "ReorderOutput"), _reordered),
    "ConvTranspose": _transposed_convolution,
    "EmbedLayerNormalization": _embed_layer_norm,
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": lambda node: rows.group_norm(
        node[0], node[0].shape[1], node.attribute("epsilon", 1e-5), node[1], node[2]
    ),
    "LRN": lambda node: rows.local_response_norm(
        node[0],
        *(node.attribute(*each) for each in (("size",), ("alpha", 1e-4), ("beta", 0.75), ("bias", 1))),
    ),
    "Softmax": lambda node: _softmax(node, rows.softmax),
    "LogSoftmax": lambda node: _softmax(node, rows.log_softmax),
    "QuickGelu": lambda node: ACTIVATIONS["gelu_quick"](node[0], node.attribute("alpha", 1.702)),
    "Softplus": lambda node: ACTIVATIONS["softplus"](node[0]),
    "Erf": lambda node: erf(node[0]),
    "Dropout": lambda node: node[0],
    "ConstantOfShape": _filled,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}
# These have a standard namesake that differs.
KERNELS_BY_DOMAIN: dict[tuple[str, str], Kernel] = {
    ("com.microsoft", "Attention"): _attention,
    ("com.microsoft", "RotaryEmbedding"): _rotary_embedding,
    (NCHWC, "Upsample"): _blocked_upsample,
}
