"""The recorded program for OpenVINO: runs a folder's model, and saves its outputs and each node's layers."""

import json
import sys
from pathlib import Path

import numpy as np
import openvino

folder, options = Path(sys.argv[1]), {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
model = openvino.Core().compile_model(folder / "model.xml", "CPU", options)
inputs = np.load(folder / "inputs.npz")
values = model({given.any_name: inputs[given.any_name] for given in model.inputs})
np.savez(folder / "saved.npz", **{output.any_name: value for output, value in values.items()})
# Generated names count a process's nodes, so only this process can say what its own have fused.
nodes = model.get_runtime_model().get_ordered_ops()
layers = {node.friendly_name: node.rt_info["originalLayersNames"].astype(str).split(",") for node in nodes}
(folder / "layers.json").write_text(json.dumps(layers))
