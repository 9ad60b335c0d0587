"""The same features from OpenVINO. Each argument names a change."""

from __future__ import annotations

import sys

import openvino
import torch
from features import model, picture

changes, layers = sys.argv[1:], model.encoder.layer
if "epsilon" in changes:
    layers[5].norm2.eps = 1e-3
if "gelu" in changes:
    layers[3].mlp.activation_fn = torch.nn.GELU("tanh")
if "swapped" in changes:
    weight = layers[8].attention.v_proj.weight.data
    weight[[100, 101]] = weight[[101, 100]]
converted = openvino.convert_model(model, example_input=torch.from_numpy(picture))
settings = {"INFERENCE_PRECISION_HINT": "f32"} if "float32" in changes else {}
compiled = openvino.compile_model(converted, "CPU", settings)
print(compiled(picture)[0][0, 0, :4])
