"""The recorded program for ONNX Runtime: runs a folder's model, and saves its outputs."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder, options = Path(sys.argv[1]), onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(folder / "model.onnx", options)
inputs = np.load(folder / "inputs.npz")
values = session.run(None, {given.name: inputs[given.name] for given in session.get_inputs()})
np.savez(folder / "saved.npz", **{output.name: value for output, value in zip(session.get_outputs(), values)})
