"""ONNX Runtime's operators on floats that the vocabulary lacks."""

from __future__ import annotations

import numpy as np

from dbgext.check.replay.backends.onnx.node import Kernel, Node
from dbgext.check.replay.case import unknown
from dbgext.operators.kernels import products, rows
from dbgext.tensor.decode import Array

NCHWC = "com.microsoft.nchwc"


def _embed_layer_norm(node: Node) -> list[Array | None]:
    total = node[2][node[0]] + node[3][node.optional(8, np.arange(node[0].shape[1]))]
    total = total if node.optional(1) is None else total + node[4][node[1]]
    return [rows.layer_norm(total, -1, node.attribute("epsilon", 1e-12), node[5], node[6]), None, total]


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
    heads = [products.split_heads(each, node.attribute("num_heads")) for each in parts]
    return _attended(node, heads, node.optional(3), node.optional(5))


def _multi_head_attention(node: Node) -> list[Array]:
    node.refuse(8, 9)
    parts = [node[0], node[1], node[2]]
    if (bias := node.optional(3)) is not None:
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        parts = [each if each.ndim == 4 else each + own for each, own in zip(parts, biases)]
    parts = [products.split_heads(each, node.attribute("num_heads")) for each in parts]
    if node.optional(6) is not None:
        parts[1:] = (np.concatenate(pair, 2) for pair in zip((node[6], node[7]), parts[1:]))
    return [_attended(node, parts, node.optional(4), node.optional(5)), *parts[1:]]


def _group_query_attention(node: Node) -> Array:
    node.refuse("sliding_window_cache", *range(9, 16))
    if node.attribute("smooth_softmax", 0) > 0 or not node.attribute("causal", 1):
        raise unknown("replay knows only its causal form, with a plain softmax")
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if node.optional(1) is None:
        query, key, value = np.split(
            products.split_heads(node[0], heads + 2 * shared), [heads, heads + shared], 1
        )
    else:
        query, key, value = (
            products.split_heads(node[0], heads),
            products.split_heads(node[1], shared),
            products.split_heads(node[2], shared),
        )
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
        result = products.attention(q, k, v, scale, np.where(is_seen, 0, -np.inf), softcap=softcap)
        result[:, places > last] = np.nan  # padding, for which any value will do
        results.append(result.swapaxes(0, 1).reshape(count, -1))
    return np.stack(results)


def _rotary_embedding(node: Node) -> Array:
    x, places = node[0], node[1]
    heads = products.split_heads(x, node.attribute("num_heads") or x.shape[2] // (2 * node[2].shape[1]))
    places = places.reshape(1, 1) + np.arange(heads.shape[2]) if places.size == 1 else places
    half = (node.attribute("rotary_embedding_dim") or heads.shape[3]) // 2
    cos, sin = (node[slot][places][:, None, :, :half] for slot in (2, 3))
    result = rows.rotated(heads, cos, sin, bool(node.attribute("interleaved")))
    return result if x.ndim == 4 else result.swapaxes(1, 2).reshape(x.shape)


def _blocked_upsample(node: Node) -> Array:
    if node.attribute("mode", "nearest") != "nearest":
        raise unknown("replay does not know its mode")
    return node[0].repeat(node.attribute("scales")[2], 2).repeat(node.attribute("scales")[3], 3)


KERNELS: dict[str, Kernel] = {
    "EmbedLayerNormalization": _embed_layer_norm,
    "LRN": lambda node: rows.local_response_norm(
        node[0],
        *(node.attribute(*each) for each in (("size",), ("alpha", 1e-4), ("beta", 0.75), ("bias", 1))),
    ),
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}
# These have a standard namesake that differs.
KERNELS_BY_DOMAIN: dict[tuple[str, str], Kernel] = {
    ("com.microsoft", "Attention"): _attention,
    ("com.microsoft", "RotaryEmbedding"): _rotary_embedding,
    (NCHWC, "Upsample"): _blocked_upsample,
}
