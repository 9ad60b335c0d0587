"""Operators on floats that neither the vocabulary nor onnx.reference computes."""

from __future__ import annotations

import numpy as np

from dbgext.check.replay.backends.onnx.node import Definition, Node
from dbgext.check.replay.backends.ordering import ordered
from dbgext.check.replay.case import unknown
from dbgext.operators.kernels import products, rows, windows
from dbgext.tensor.decode import Array

_MICROSOFT, NCHWC = "com.microsoft", "com.microsoft.nchwc"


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
    projected = products.matmul(node[0], node[1]) + node.optional(2, 0)
    sizes = node.attribute("qkv_hidden_sizes") or [projected.shape[2] // 3] * 3
    parts = np.split(projected, np.cumsum(sizes[:2]), 2)
    heads = [products.split_heads(each, node.attribute("num_heads")) for each in parts]
    return _attended(node, heads, node.optional(3), node.optional(5))


def _multi_head_attention(node: Node) -> list[Array]:
    parts = [node[0], node[1], node[2]]
    if (bias := node.optional(3)) is not None:
        biases = np.split(bias, [parts[0].shape[2], 2 * parts[0].shape[2]])
        parts = [each if each.ndim == 4 else each + own for each, own in zip(parts, biases)]
    parts = [products.split_heads(each, node.attribute("num_heads")) for each in parts]
    if node.optional(6) is not None:
        parts[1:] = (np.concatenate(pair, 2) for pair in zip((node[6], node[7]), parts[1:]))
    return [_attended(node, parts, node.optional(4), node.optional(5)), *parts[1:]]


def _reach(node: Node) -> float:
    """Return how many tokens a query sees. Before release 1.24 the window did not count the query's own."""
    if (size := node.attribute("local_window_size", -1)) < 0:
        return np.inf
    if node.release is None:
        raise unknown("its window depends on ONNX Runtime's release, which the run does not name")
    return float(size + (node.release < (1, 24)))


def _group_query_attention(node: Node) -> Array:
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
        distances = places[:, None] - np.arange(past + count)
        is_seen = (distances >= 0) & (distances < _reach(node))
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
    return node[0].repeat(node.attribute("scales")[2], 2).repeat(node.attribute("scales")[3], 3)


def _local_response_norm(node: Node) -> Array:
    defaults = {"size": None, "alpha": 1e-4, "beta": 0.75, "bias": 1}
    return rows.local_response_norm(node[0], *(node.attribute(*each) for each in defaults.items()))


def _hardmax(node: Node) -> Array:
    """Before opset 13 it spans every axis from `axis` on."""
    axis = node.attribute("axis", 1 if node.opset < 13 else -1) % node[0].ndim
    x = node[0].reshape(*node[0].shape[:axis], -1) if node.opset < 13 else node[0]
    return np.asarray(np.indices(x.shape, sparse=True)[axis] == x.argmax(axis, keepdims=True), float).reshape(
        node[0].shape
    )


def _top_k(node: Node) -> list[Array]:
    axis, is_descending, is_sorted = (
        node.attribute(*each) for each in (("axis", -1), ("largest", 1), ("sorted", 1))
    )
    return ordered(node.case, node[0], axis, is_descending, is_sorted)


def _cubic_samples_at_border(node: Node) -> Array:
    """Each of a point's neighbours is moved to the border. onnx.reference moves the point too."""
    x, places, weights = node[0], [], []
    for size, share in zip(x.shape[2:], np.moveaxis(node[1][..., ::-1] + 1, -1, 0) / 2):
        point = (share * (size - 1) if node.attribute("align_corners") else share * size - 0.5)[..., None]
        neighbours = np.floor(point) + np.arange(-1, 3)
        places.append(neighbours.clip(0, size - 1).astype(int))
        weights.append(windows.cubic_weight(point - neighbours))
    samples, (lines, columns) = np.arange(len(x)).reshape(-1, 1, 1, 1, 1), places
    return np.asarray(
        np.einsum("nhwijc,nhwi,nhwj->nchw", x[samples, :, lines[..., None], columns[..., None, :]], *weights)
    )


def summed_range(node: Node) -> Array:
    """As the specification's function body has it, which sums the steps in the output's type."""
    steps = np.full(node.output_shape, node[2].item(), node.output_type)
    steps[:1] = node[0].item()
    return steps.cumsum(dtype=steps.dtype).astype(np.float64)


_ATTENDING = "num_heads scale mask_filter_value unidirectional"
# By domain and name. They are for the operators that onnx.reference lacks or gets wrong.
_DEFINITIONS = {
    ("", "Hardmax"): Definition(_hardmax, [0], "axis"),
    ("", "LRN"): Definition(_local_response_norm, [0], "size alpha beta bias"),
    (_MICROSOFT, "EmbedLayerNormalization"): Definition(
        _embed_layer_norm, range(9), "epsilon mask_index_type"
    ),
    (_MICROSOFT, "Attention"): Definition(
        _attention, [0, 1, 2, 3, 5], f"{_ATTENDING} qkv_hidden_sizes do_rotary=0 past_present_share_buffer=0"
    ),
    (_MICROSOFT, "MultiHeadAttention"): Definition(_multi_head_attention, range(8), _ATTENDING),
    (_MICROSOFT, "GroupQueryAttention"): Definition(
        _group_query_attention,
        range(9),
        """num_heads kv_num_heads scale softcap local_window_size do_rotary rotary_interleaved qk_output
        qk_norm_epsilon causal=1 smooth_softmax=-1 smooth_softmax=0 sliding_window_cache=0 k_quant_type=NONE
        v_quant_type=NONE""",
    ),
    (_MICROSOFT, "RotaryEmbedding"): Definition(
        _rotary_embedding,
        range(4),
        "num_heads rotary_embedding_dim interleaved is_packed_batching=0 scale=1.0",
    ),
    (NCHWC, "Upsample"): Definition(
        _blocked_upsample, [0], "scales mode=nearest coordinate_transformation_mode=asymmetric"
    ),
}


def definition_of(domain: str, node: Node) -> Definition | None:
    op = "" if domain else node.case.op
    if op == "TopK" and not node.attribute("sorted", 1):
        return Definition(_top_k, [0, 1], "axis largest sorted")
    if (
        op == "GridSample"
        and node.attribute("mode") in ("cubic", "bicubic")
        and node.attribute("padding_mode") == "border"
    ):
        return Definition(_cubic_samples_at_border, [0, 1], "mode padding_mode align_corners")
    return _DEFINITIONS.get((domain, node.case.op))
