"""Bugs of ONNX Runtime. Each case leaves its model in `model.onnx`, and its input in `x.npy`."""

import driver
import numpy as np
import onnx.parser
import onnxruntime
from driver import noise


def session(nodes, x, weights, opset=19, optimise=True):
    header = f'<ir_version: 9, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} net (float{list(x.shape)} x) => (float[] y) {{ {nodes} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in weights.items())
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, "model.onnx")
    np.save("x", x)
    options = onnxruntime.SessionOptions()
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession("model.onnx", options)


def inference(nodes, x, weights, **settings):
    loaded = session(nodes, x, weights, **settings)
    return lambda: loaded.run(None, {"x": x})[0]


def identity_transpose(bad):
    nodes = """
        first = MatMul(x, w1)  act = Tanh(first)
        kept = Transpose<perm = [0, 1]>(act)  product = MatMul(kept, w2)  biased = Add(product, b)
        gate = Sigmoid(biased)  y = MatMul(gate, w3)"""
    weights = {"w1": noise(6, 8), "w2": noise(8, 5), "b": noise(5), "w3": noise(5, 3)}
    return inference(nodes, noise(8, 6), weights, optimise=bad)


def convolutions(middle):
    nodes = f"first = Conv(x, w1)  act = Relu(first)  {middle}  last = Conv(pool, w2)  y = Tanh(last)"
    return nodes, noise(1, 3, 10, 12), {"w1": noise(4, 3, 3, 3, scale=0.2), "w2": noise(2, 4, 1, 1)}


def pad_into_pool(bad):
    nodes, x, weights = convolutions(
        "padded = Pad(act, pads)  pool = AveragePool<kernel_shape = [2, 2]>(padded)"
    )
    return inference(nodes, x, {**weights, "pads": np.array([0, 0, 0, 0, 0, 0, 1, 1])}, optimise=bad)


def pool_end_padding(bad):
    pool = 'pool = AveragePool<kernel_shape = [5, 1], auto_pad = "SAME_LOWER", count_include_pad = 1>(act)'
    return inference(*convolutions(pool), opset=19 if bad else 11)


def layer_norm_offset(bad):
    """The norm removes the offset, so the right result does not depend on it."""
    nodes = """
        first = MatMul(x, w1)  shifted = Add(first, offset)
        norm = LayerNormalization(shifted, gain)  y = MatMul(norm, w2)"""
    offset = np.full(16, 40000 if bad else 0, "f4")
    return inference(
        nodes, noise(1, 6, 8), {"w1": noise(8, 16), "offset": offset, "gain": noise(16), "w2": noise(16, 3)}
    )


def empty_log_sum(bad):
    """Adds the total weight of a set of paths, all of which are masked, to a second score."""
    nodes = """
        scores = MatMul(x, w1)  masked = Add(scores, mask)  total = ReduceLogSumExp(masked)
        weight = Exp(total)  other = MatMul(x, w2)  y = Add(other, weight)"""
    mask = np.full(5, -np.inf if bad else -1e30, "f4")
    return inference(nodes, noise(4, 8), {"w1": noise(8, 5), "mask": mask, "w2": noise(8, 3)})


def update_in_place(bad):
    nodes, x, weights = convolutions("pool = MaxPool<kernel_shape = [2, 2]>(act)")
    loaded, picture = session(nodes, x, weights), noise(1, 10, 12, 3).transpose(0, 3, 1, 2)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(x.shape, np.float32)
    value.update_inplace(picture if bad else np.ascontiguousarray(picture))
    np.save("x", value.numpy())
    return lambda: loaded.run(None, {"x": value})[0]


if __name__ == "__main__":
    driver.main(globals())
