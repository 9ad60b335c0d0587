"""Converts a PyTorch model and runs it in OpenVINO, or with the argument `torch` runs it as it is."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).eval()
x = torch.randn(3, 8)
if sys.argv[1] == "torch":
    model(x)
else:
    import openvino

    converted = openvino.convert_model(model, example_input=x)
    openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x.numpy())
