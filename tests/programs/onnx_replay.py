"""Graphs of many unconnected nodes. With `saturating`, the int8 weights have all 8 bits instead of 7.

With `faulty` it runs only nodes in which ONNX Runtime departs from the exact result.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

rng = np.random.default_rng(0)
nodes, weights, feed = [], [], {}
TOP = 127 if "saturating" in sys.argv else 63
MS = {"domain": "com.microsoft"}


def f(*shape):
    return rng.normal(size=shape).astype("f4")


def u8(*shape):
    return rng.integers(0, 256, shape).astype("u1")


def s8(*shape):
    return rng.integers(-TOP, TOP + 1, shape).astype("i1")


def i32(values):
    return np.array(values, "i4")


def node(op, *inputs, outputs=1, **attributes):
    """The first input is fed or is another node's output, and the rest are weights."""
    names = []
    for slot, values in enumerate(inputs):
        names.append(
            "" if values is None else values if isinstance(values, str) else f"in{len(nodes)}_{slot}"
        )
        if names[-1].startswith("in") and slot:
            weights.append(numpy_helper.from_array(np.asarray(values), names[-1]))
        elif names[-1].startswith("in"):
            feed[names[-1]] = np.asarray(values)
    made = [f"out{len(nodes)}_{slot}" for slot in range(outputs)]
    nodes.append(helper.make_node(op, names, made, **attributes))
    return made[0]


def run(opset, is_optimised="saturating" not in sys.argv):
    """Runs the nodes so far. If it is not optimised, each node's output is one of the graph's."""
    read = {name for each in nodes for name in each.input}
    fed = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
        for n, v in feed.items()
    ]
    made = [
        helper.make_empty_tensor_value_info(name)
        for each in nodes
        for name in each.output
        if name not in read
    ]
    graph = helper.make_graph(nodes, "many", fed, made, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()
    if not is_optimised:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    onnxruntime.InferenceSession(model, options).run(None, feed)
    Path("model.onnx").write_bytes(model)
    np.savez("feed.npz", **feed)
    forget()


def forget():
    for each in (nodes, weights, feed):
        each.clear()


scale, zero, none = np.float32(0.02), np.uint8(120), np.int8(0)
small, large = (np.float32(0.001), none), (np.float32(0.04), zero)
image, tokens, mask = f(2, 4, 9, 8), f(2, 5, 16), i32([[1, 1, 1, 0, 0], [1] * 5])

node("SoftmaxCrossEntropyLoss", f(4, 5), np.int64([3, 1, 0, 4]), np.abs(f(5)), ignore_index=1)
node("NegativeLogLikelihoodLoss", f(4, 5), np.int64([3, 1, 0, 4]), reduction="none")
blocked = node("Relu", node("Conv", image, f(20, 4, 3, 3), f(20), pads=[1, 0, 2, 1], strides=[2, 1]))
blocked = node("Conv", node("MaxPool", blocked, kernel_shape=[2, 2]), f(20, 1, 2, 2), group=20)
node("GlobalAveragePool", node("Conv", blocked, f(12, 20, 1, 1)))
node("Conv", f(1, 4, 11), f(6, 2, 4), group=2, auto_pad="SAME_LOWER", strides=[2])
node(
    "FusedConv", f(1, 3, 9), f(5, 3, 2), dilations=[2], activation="Clip", activation_params=[-1.0, 2.0], **MS
)
node(
    "ConvTranspose",
    image,
    f(4, 3, 3, 2),
    f(6),
    group=2,
    strides=[2, 3],
    pads=[1, 0, 0, 1],
    output_padding=[1, 2],
)
node("AveragePool", image, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1)
node("AveragePool", image, kernel_shape=[3, 2], pads=[1, 0, 1, 1], count_include_pad=1)
node("MaxPool", image, kernel_shape=[2, 3], dilations=[2, 1], strides=[2, 2], ceil_mode=1)
node("Gemm", f(7, 3), f(5, 7), f(5), transA=1, transB=1, alpha=0.5, beta=2.0)
node("FusedGemm", f(3, 7), f(7, 5), f(5), activation="LeakyRelu", activation_alpha=0.25, **MS)
node("FusedMatMul", tokens, f(2, 3, 16), transB=1, alpha=0.25, **MS)
node("BatchNormalization", image, f(4), f(4), f(4), abs(f(4)), epsilon=0.1)
node("LRN", image, size=3, alpha=0.5)
node("InstanceNormalization", image, f(4), f(4))
node("LayerNormalization", tokens, f(5, 16), f(5, 16), axis=1)
node("SimplifiedLayerNormalization", tokens, f(16), epsilon=0.1)
node("SkipLayerNormalization", tokens, f(2, 5, 16), f(16), f(16), f(16), **MS)
node("SkipSimplifiedLayerNormalization", tokens, f(2, 5, 16), f(16), f(16), **MS)
node("EmbedLayerNormalization", mask * 3, mask, f(4, 16), f(8, 16), f(2, 16), f(16), f(16), outputs=2, **MS)
node("Attention", tokens, f(16, 48) / 4, f(48), mask, num_heads=2, **MS)
node("Attention", tokens, f(16, 48) / 4, f(48), i32([2, 5]), num_heads=4, unidirectional=1, **MS)
node("MultiHeadAttention", tokens, f(2, 5, 16), f(2, 5, 16), f(48), mask, f(1, 2, 5, 5), num_heads=2, **MS)
for count, past in ((3, 0), (1, 4)):
    cache, lengths = (f(1, 2, 6, 16), f(1, 2, 6, 16)), (i32([count + past - 1]), i32(count + past))
    parts = f(1, count, 64), f(1, count, 32), f(1, count, 32), *cache, *lengths, f(8, 8), f(8, 8)
    node("GroupQueryAttention", *parts, outputs=3, num_heads=4, kv_num_heads=2, do_rotary=1, **MS)
node("RotaryEmbedding", tokens, np.array([2]), f(8, 4), f(8, 4), interleaved=1, **MS)
for op in ("Softmax", "LogSoftmax"):
    node(op, tokens * 5, axis=1)
for op in ("Erf", "Tanh", "Sigmoid", "Softplus", "Elu", "Exp", "Sin", "HardSigmoid", "Floor"):
    node(op, tokens * 4)
for op in ("Gelu", "FastGelu", "QuickGelu"):
    node(op, tokens * 3, **MS)
node("BiasGelu", tokens, f(16), **MS)
node("Cast", tokens * 9, to=TensorProto.INT32)
node("Cast", tokens, to=TensorProto.FLOAT16)
node("ReduceMean", tokens, axes=[1], keepdims=0)
node("ReduceSum", tokens, np.array([0, 2]))
node("CumSum", tokens, np.array(1))
node("Pow", tokens, np.float32(3))
node("Div", i32([7, -7]), i32(2))
node("TopK", tokens, np.array([3]), outputs=2)
node("Split", tokens, np.array([4, 12]), axis=2, outputs=2)
node("Slice", tokens, np.array([3]), np.array([0]), np.array([1]), np.array([-1]))
node("Pad", tokens, np.array([0, 1, 0, 0, 0, 2]), mode="reflect")
node("Resize", image, None, np.array([1, 1, 2, 1.5], "f4"), mode="linear")
node("ConstantOfShape", np.array([2, 3]), value=numpy_helper.from_array(np.array([1.5], "f4")))
node("QuantizeLinear", tokens, abs(f(5)) / 20, u8(5), axis=1)
node("DequantizeLinear", u8(3, 4), scale, zero)
node("DynamicQuantizeLinear", tokens, outputs=3)
node("MatMulInteger", u8(5, 32), s8(32, 6), zero, none)
node("QLinearMatMul", u8(5, 32), scale, zero, s8(32, 6), *small, *large)
node("QGemm", u8(5, 32), scale, zero, s8(6, 32), *small, i32(u8(6)), *large, transB=1, **MS)
node("MatMulIntegerToFloat", u8(5, 32), s8(32, 6), scale, abs(f(6)), zero, s8(6) // 16, f(6), **MS)
node("DynamicQuantizeMatMul", f(5, 32), s8(32, 6), scale, none, f(6), **MS)
node("ConvInteger", u8(1, 4, 6, 6), u8(3, 4, 3, 3), zero, zero, pads=[1, 1, 1, 1])
node("QLinearConv", u8(1, 8, 6, 6), scale, zero, s8(4, 8, 3, 3), *small, *large, i32(u8(4)), pads=[1] * 4)
for level in (0, 4):
    sizes = {"K": 64, "N": 6, "bits": 4, "block_size": 32, "accuracy_level": level}
    node("MatMulNBits", f(3, 64), u8(6, 2, 16), f(12), u8(6), **sizes, **MS)
for op in ("QLinearAdd", "QLinearMul"):
    node(op, u8(4, 8), scale, zero, u8(8), scale, zero, *large, **MS)
for op in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearGlobalAveragePool"):
    node(op, u8(1, 8, 3, 3), scale, zero, np.float32(0.01), zero, **MS)


if "faulty" in sys.argv:
    forget()
    # The last query sees every key, and the others only those up to their own place.
    node("MultiHeadAttention", f(1, 3, 8), f(1, 5, 8), f(1, 5, 8), num_heads=2, unidirectional=1, **MS)
    node("MaxPool", image, kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER")  # pads too little
    node("Range", np.float32(0), np.float32(300), np.float32(0.1))  # drifts, as the function body does
    run(17)
elif "saturating" in sys.argv:
    run(17)
else:
    node("TopK", f(4, 64), np.array([8]), outputs=2, sorted=0)
    node("Hardmax", image, axis=1)
    for aligns in (0, 1):
        node("GridSample", image, f(2, 4, 5, 2), mode="bicubic", padding_mode="border", align_corners=aligns)
    parts = f(1, 9, 32), f(1, 9, 16), f(1, 9, 16), None, None, i32([8]), i32(9)
    node("GroupQueryAttention", *parts, outputs=3, num_heads=4, kv_num_heads=2, local_window_size=4, **MS)
    run(17)
    node("Hardmax", image, axis=1)
    run(11)
    node("Cast", node("Cast", f(64) * 400, to=TensorProto.FLOAT8E4M3FN), to=TensorProto.FLOAT)
    run(19, is_optimised=False)
