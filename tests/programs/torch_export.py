"""Runs a torch model; with `export`, writes it as model.onnx, and twice more with a wrong weight."""

import sys

import numpy as np
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU(), nn.MaxPool2d(2)
        )
        self.expand = nn.Conv2d(24, 32, 1)
        self.mix = nn.Conv2d(32, 32, 3, padding=1, groups=32)
        self.project = nn.Conv2d(32, 32, 1)
        self.norm = nn.LayerNorm(32)
        self.query, self.key, self.value = (nn.Linear(32, 32) for _ in range(3))
        self.head = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 10))

    def forward(self, x):
        x = self.expand(self.stem(x))
        x = torch.relu(x + self.project(torch.sigmoid(self.mix(x))))
        tokens = self.norm(x.flatten(2).transpose(1, 2))
        weights = (self.query(tokens) @ self.key(tokens).transpose(1, 2) / 32**0.5).softmax(-1)
        return self.head((tokens + weights @ self.value(tokens)).mean(1)).softmax(-1)


torch.manual_seed(0)
net = Net().eval()
net.stem[1].running_mean.normal_()
x = torch.randn(2, 3, 12, 10)
with torch.no_grad():
    if sys.argv[-1] == "export":
        np.save("x.npy", x.numpy())
        torch.onnx.export(net, x, "model.onnx", input_names=["x"], dynamo=False)
        for name in ("expand", "key"):
            getattr(net, name).weight[5] *= 1.5
            torch.onnx.export(net, x, f"wrong_{name}.onnx", input_names=["x"], dynamo=False)
            getattr(net, name).weight[5] /= 1.5
    else:
        net(x)
