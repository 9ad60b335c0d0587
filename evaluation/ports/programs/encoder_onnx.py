"""DistilBERT's export in ONNX Runtime: legacy or dynamo, and then any changes."""

import sys

import numpy as np
import onnx
import onnxruntime
from sentences import TOKENS

exporter, *words = sys.argv[1:]
path = f"{exporter}.onnx"
if "epsilon" in words:
    model = onnx.load(path, load_external_data=False)
    norm = [node for node in model.graph.node if node.op_type == "LayerNormalization"][1 + 2 * 3]
    next(each for each in norm.attribute if each.name == "epsilon").f = 1e-3
    onnx.save(model, path := "changed.onnx")
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
if "plain" in words:
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
tokens = np.array(TOKENS)
onnxruntime.InferenceSession(path, options).run(None, {"tokens": tokens, "mask": (tokens > 0).astype("i8")})
