"""A small ONNX Runtime model with planted faults, for trying docs/guide.md. Needs onnx and onnxruntime."""

import argparse

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

parser = argparse.ArgumentParser()
parser.add_argument("--passes", default="", help="any of fuse_relu, fold_scale and drop_identity")
parser.add_argument("--bgr", action="store_true", help="feed the channels in OpenCV's order")
parser.add_argument("--int8", action="store_true", help="round both activations to INT8")
parser.add_argument("--dark", action="store_true", help="feed an image of zeros")
options = parser.parse_args()
passes = options.passes.split(",")

random = np.random.default_rng(0)
image = random.random((1, 3, 16, 16), np.float32) * (not options.dark)
first, second = (random.normal(0, 0.3, (8, inputs, 3, 3)).astype(np.float32) for inputs in (3, 8))
nodes, constants = [], []


def add(op, name, *inputs):
    names = [each if isinstance(each, str) else f"{name}.{slot}" for slot, each in enumerate(inputs)]
    constants.extend(numpy_helper.from_array(np.asarray(v), n) for n, v in zip(names, inputs) if n is not v)
    nodes.append(helper.make_node(op, names, [name], name))
    return name


def activation(name, x, step):
    x = add("Clip", name, x, np.float32(0)) if "fuse_relu" in passes else add("Relu", name, x)
    if not options.int8:
        return x
    scale = np.float32(step), np.uint8(0)
    return add("DequantizeLinear", f"{name}_dq", add("QuantizeLinear", f"{name}_q", x, *scale), *scale)


x = activation("relu1", add("Conv", "conv1", "image", first), 0.012)
x = x if "drop_identity" in passes else add("Identity", "copy", x)
gains = np.linspace(1.5, 2.5, 8, dtype=np.float32).reshape(8, 1, 1, 1)
x = add("Conv", "conv2", x, second * gains if "fold_scale" in passes else second)  # the pass scales twice
x = activation("relu2", x, 0.004)  # calibrated on other data, so it clips
output = add("Div", "share", x, add("ReduceSum", "total", x))

ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, None)] for name in ("image", output)]
graph = helper.make_graph(nodes, "example", *ends, constants)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
settings = onnxruntime.SessionOptions()
settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
session = onnxruntime.InferenceSession(model.SerializeToString(), settings)
print(session.run(None, {"image": image[:, ::-1].copy() if options.bgr else image})[0].max())
