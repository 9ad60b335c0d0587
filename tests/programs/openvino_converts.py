"""Runs a PyTorch model in each runtime that the arguments name. With `wrong`, OpenVINO gets another input."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 4)).eval()
x = torch.randn(3, 8)
if "torch" in sys.argv:
    model(x)
if "openvino" in sys.argv:
    import openvino

    converted = openvino.convert_model(model, example_input=x)
    openvino.compile_model(converted, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
        x.numpy() * (1 + ("wrong" in sys.argv))
    )
