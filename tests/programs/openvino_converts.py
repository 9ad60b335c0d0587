"""Runs a PyTorch model in each runtime that the arguments name. With `wrong`, OpenVINO gets another input."""

import sys

import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU(), torch.nn.Linear(16, 2)).eval()
x = torch.randn(3, 8)
if "torch" in sys.argv:
    model(x)
if "openvino" in sys.argv:
    import openvino

    openvino.save_model(openvino.convert_model(model, example_input=x), "model.xml")  # in float16
    openvino.compile_model("model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(
        x.numpy() * (1 + ("wrong" in sys.argv))
    )
