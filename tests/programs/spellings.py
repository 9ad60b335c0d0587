"""One model in PyTorch, or in ONNX with other operators and the fault that the argument names."""

import sys

import numpy as np

(variant,) = sys.argv[1:]
rng = np.random.default_rng(0)
shapes = {"x": (12, 16), "up": (16, 16), "bias": (16,), "down": (16, 16), "shift": (16,)}
arrays = {name: rng.normal(0, 0.4, shape).astype("f4") for name, shape in shapes.items()}
if variant == "torch":
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = torch.nn.Linear(16, 16), torch.nn.Linear(16, 16)

        def forward(self, x):
            x = torch.nn.functional.gelu(self.up(x))
            return self.down((x @ x.T).softmax(-1) @ x)

    model = Model()
    for parameter, name in zip(model.parameters(), ("up", "bias", "down", "shift")):
        parameter.data = torch.from_numpy(arrays[name].T.copy())
    with torch.no_grad():
        model(torch.from_numpy(arrays["x"]))
    sys.exit()

import onnx  # noqa: E402
import onnxruntime  # noqa: E402

activation = {"fused": "h = Tanh(a)", "silu": "e = Neg(a) f = Exp(e) g = Add(f, one) h = Div(a, g)"}
model = onnx.parser.parse_model(f"""
<ir_version: 9, opset_import: ["": 20]>
model (float[12, 16] x) => (float[12, 16] y)
<float one = {{1}}, int64[1] axes = {{{-1 - (variant == "axis")}}}> {{
    a = Gemm(x, up, bias)
    {activation.get(variant, "h = Gelu(a)")}
    t = Transpose(h) scores = MatMul(h, t)
    powers = Exp(scores) total = ReduceSum(powers, axes) shares = Div(powers, total)
    mixed = MatMul(shares, h) y = Gemm(mixed, down, shift)
}}""")
x = arrays.pop("x")
model.graph.initializer.extend(onnx.numpy_helper.from_array(each, name) for name, each in arrays.items())
onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
