"""Bugs of `torch.onnx.export`. `prepare` exports, `good` runs PyTorch, and `bad` runs ONNX Runtime."""

import sys

import numpy as np


def around(*middle):
    from torch import nn

    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), *middle, nn.Conv2d(4, 2, 1), nn.Tanh())


def build(name):
    """The model and its input."""
    import torch
    from torch import nn

    class Resize(nn.Module):
        def __init__(self, **settings):
            super().__init__()
            self.settings = settings

        def forward(self, x):
            return nn.functional.interpolate(x, **self.settings)

    class DoubledBias(nn.Linear):
        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight.t(), beta=2)

    torch.manual_seed(0)
    if name == "folded_norm":
        net = nn.Sequential(
            nn.Linear(6, 8), nn.ReLU(), DoubledBias(8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3)
        )
        net[3].running_mean.normal_(), net[3].running_var.uniform_(0.5, 2)
        return net.eval(), torch.randn(5, 6)
    middle = {
        "resize_to_one": Resize(size=(1, 1), mode="bilinear"),
        "antialias_border": Resize(size=(5, 6), mode="bilinear", antialias=True),
        "cubic_coefficient": Resize(size=(20, 24), mode="bicubic", antialias=True),
        "pool_overhang": nn.AvgPool2d(3, 2, 1, ceil_mode=True),
    }[name]
    return around(middle).eval(), torch.randn(1, 3, 12, 14)


def main(name, variant):
    if variant == "bad":
        import onnxruntime

        return np.save(
            variant, onnxruntime.InferenceSession("model.onnx").run(None, {"x": np.load("x.npy")})[0]
        )
    import torch

    net, x = build(name)
    if variant == "prepare":
        torch.onnx.export(net, (x,), "model.onnx", input_names=["x"], opset_version=18, external_data=False)
        return np.save("x", x.numpy())
    with torch.no_grad():
        np.save(variant, net(x).numpy())
    return None


if __name__ == "__main__":
    main(*sys.argv[1:])
