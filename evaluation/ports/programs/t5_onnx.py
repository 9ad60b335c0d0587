"""T5's export in ONNX Runtime: onnx, and then any changes."""

import sys

import numpy as np
import onnx
import onnxruntime
from t5_tokens import SOURCE, TARGET

words = sys.argv[2:]
model = onnx.load("t5.onnx")
nodes = {node.name.removeprefix("/model/"): node for node in model.graph.node}
makers = {name: node for node in model.graph.node for name in node.output}
if "bias" in words:
    softmax = nodes["encoder/block.1/layer.0/SelfAttention/Softmax"]
    softmax.input[0] = makers[softmax.input[0]].input[0]
if "residual" in words:
    normed = nodes["encoder/block.1/layer.1/DenseReluDense/wi/MatMul"].input[0]
    nodes["encoder/block.1/layer.1/Add"].input[0] = normed
if "axis" in words:
    nodes["decoder/block.1/layer.1/EncDecAttention/Softmax"].attribute[0].i = 2
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(model.SerializeToString(), options)
(output,) = session.run(None, {"source": np.array(SOURCE), "target": np.array(TARGET)})
