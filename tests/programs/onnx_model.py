"""Runs a graph with every awkward kind of node. With `save`, writes each tensor as ONNX Runtime gives it."""

import sys
import zlib

import numpy as np
import onnxruntime as ort

model, mode = sys.argv[1], sys.argv[-1]
options = ort.SessionOptions()
options.intra_op_num_threads = 3
options.log_severity_level = 4
options.enable_cpu_mem_arena = False  # so that a tensor that is read too late is garbage
if mode == "save":
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
options.optimized_model_filepath = "optimised.onnx"
if "parallel" in sys.argv:
    options.execution_mode = ort.ExecutionMode.ORT_PARALLEL
session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
names = [each.name for each in session.get_outputs()]
if mode == "fail":
    try:
        session.run(None, {"x": np.ones((2, 3, 9, 11), "f4"), "k": np.array([999]), "flag": np.array(True)})
    except Exception:
        print("result failed")
for step in range(2):
    x = np.random.default_rng(step).standard_normal((2, 3, 9, 11), "f4")
    x[0, 0, 0, 0] = -100 if mode == "nan" and step else 0
    feeds = {"x": x, "k": np.array([4]), "flag": np.array(step == 0)}
    values = session.run(names, feeds)  # the run
    print("result", [zlib.crc32(each.tobytes()) for each in values])
    if mode == "save":
        np.savez(f"expected_{step}.npz", **dict(zip(names, values)), **feeds)
