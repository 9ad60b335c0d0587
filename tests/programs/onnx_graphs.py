"""Writes the ONNX models that the tests run."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    def __init__(self):
        self.nodes, self.weights = [], []
        self._random = np.random.default_rng(0)

    def constant(self, name, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def add(self, op, name, *inputs, outputs=None, **attributes):
        outputs = outputs or [f"{name}_out"]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs[0]

    def conv(self, name, x, inputs, outputs, group=1):
        weights = self._random.standard_normal((outputs, inputs // group, 3, 3), "f4") / inputs
        bias = self.constant(f"{name}_b", self._random.standard_normal(outputs, "f4"))
        return self.add("Conv", name, x, self.constant(f"{name}_w", weights), bias, pads=[1] * 4, group=group)

    def graph(self, inputs, outputs):
        outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
        return helper.make_graph(self.nodes, "graph", inputs, outputs, self.weights)

    def save(self, path, outputs):
        inputs = [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3, 9, 11]),
            helper.make_tensor_value_info("k", TensorProto.INT64, [1]),
            helper.make_tensor_value_info("flag", TensorProto.BOOL, []),
        ]
        imports = [helper.make_opsetid("", 17)]
        onnx.save(helper.make_model(self.graph(inputs, outputs), opset_imports=imports, ir_version=8), path)


def _branch(op, name, x):
    inner = Builder()
    return inner.graph([], [inner.add(op, name, x)])


def _loop_body():
    inner = Builder()
    inputs = [
        helper.make_tensor_value_info(name, kind, shape)
        for name, kind, shape in (
            ("turn", TensorProto.INT64, []),
            ("go", TensorProto.BOOL, []),
            ("carried", TensorProto.FLOAT, None),
        )
    ]
    return inner.graph(inputs, [inner.add("Identity", "go_on", "go"), inner.add("Sin", "sine", "carried")])


def write_models():
    """model.onnx, and all.onnx, in which every tensor is an output."""
    net = Builder()
    # 20 and 36 channels are no whole blocks of 8 or 16.
    stem = net.add("Relu", "relu", net.conv("stem", "x", 3, 20))
    wide = net.conv("wide", stem, 20, 32)
    depthwise = net.conv("depthwise", wide, 32, 32, group=32)
    gate = net.add("Sigmoid", "gate", net.add("GlobalAveragePool", "squeeze", wide))
    joined = net.add("Concat", "join", net.add("Add", "broadcast", depthwise, gate), wide, axis=1)
    pooled = net.add("MaxPool", "pool", joined, kernel_shape=[2, 2])
    last = net.add("Softsign", "plain", net.conv("last", pooled, 64, 36))
    shape = net.add("Neg", "folded", net.constant("negated", [-2, -36, -80]))
    rows = net.add("Reshape", "rows", last, shape)
    top = net.add("TopK", "top", rows, "k", outputs=["values", "indices"])
    scale = net.constant("scale", np.ones(4, "f4"))
    normal = net.add("LayerNormalization", "norm", top, scale, outputs=["normal", "", "deviation"])
    half = net.add("Split", "split", normal, outputs=["first", "unused"], axis=1)
    chosen = net.add(
        "If",
        "choose",
        "flag",
        then_branch=_branch("Exp", "then", half),
        else_branch=_branch("Cos", "else", half),
    )
    looped = net.add("Loop", "loop", net.constant("turns", 3), "", chosen, body=_loop_body())
    narrow = net.add("Cast", "", looped, outputs=["narrow"], to=TensorProto.FLOAT16)
    root = net.add("Sqrt", "root", net.add("Add", "shift", "x", net.constant("ten", np.float32(10))))
    net.save("model.onnx", [narrow, root, "deviation"])
    net.save("all.onnx", [name for node in net.nodes for name in node.output if name])
    np.savez("weights.npz", **{each.name: numpy_helper.to_array(each) for each in net.weights})


def write_unreadable():
    net = Builder()
    picked = net.add("SequenceAt", "pick", net.add("SplitToSequence", "pieces", "x"), net.constant("at", 0))
    text = net.add("Cast", "text", picked, to=TensorProto.STRING)
    net.save("odd.onnx", [net.add("Cast", "number", text, to=TensorProto.FLOAT)])


def write_packed():
    """Weights that kernels pack, and attributes of every type."""
    net, random = Builder(), np.random.default_rng(1)

    def weights(name, *shape):
        return net.constant(name, random.standard_normal(shape, "f4"))

    rows = net.add("Flatten", "rows", net.add("Transpose", "turn", "x", perm=[0, 3, 1, 2]), axis=2)
    wide = net.add("MatMul", "wide", rows, weights("wide_w", 27, 300))
    narrow = net.add("Gemm", "narrow", wide, weights("narrow_w", 20, 300), transB=1, alpha=0.5)
    leaky = net.add("LeakyRelu", "leaky", narrow, alpha=0.25)
    net.add("DynamicQuantizeLinear", "codes", leaky, outputs=["codes", "step", "zero"])
    matrix = net.constant("integer_w", random.integers(-60, 60, (20, 6), "i1"))
    sums = net.add("MatMulInteger", "integer", "codes", matrix, "zero", net.constant("none", np.int8(0)))
    scale = net.add("Mul", "scale", "step", net.constant("weight_step", np.float32(0.01)))
    product = net.add("Mul", "product", net.add("Cast", "real", sums, to=TensorProto.FLOAT), scale)
    sequence = net.add("Unsqueeze", "sequence", product, net.constant("axes", [1]))
    gates = {"activations": ["HardSigmoid", "Tanh", "Tanh"], "activation_alpha": [0.25]}
    matrices = weights("lstm_w", 1, 8, 6), weights("lstm_r", 1, 8, 2)
    outputs = [net.add("LSTM", "lstm", sequence, *matrices, hidden_size=2, **gates)]
    for name, value in (
        ("raw", numpy_helper.from_array(np.float32([7]))),
        ("typed", helper.make_tensor("", TensorProto.INT64, [1], [-3])),
        ("bits", helper.make_tensor("", TensorProto.FLOAT16, [1], [1.5])),
    ):
        outputs.append(net.add("ConstantOfShape", name, "k", value=value))
    net.save("packed.onnx", outputs)
    np.savez("packed.npz", **{each.name: numpy_helper.to_array(each) for each in net.weights})


write_packed()
write_models()
write_unreadable()
