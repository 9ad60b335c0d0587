"""A network with, on request, two independent faults: a wrong epsilon and an approximate activation."""

import sys

import eager_only  # noqa: F401
import torch
from torch import nn

torch.manual_seed(0)
faulty = "faulty" in sys.argv
net = nn.Sequential(
    nn.Linear(8, 16),
    nn.LayerNorm(16, eps=1e-1 if faulty else 1e-5),
    nn.Linear(16, 16),
    nn.Flatten(0),
    nn.GELU("tanh" if faulty else "none"),
    nn.Softmax(0),
)
with torch.no_grad():
    print("result", net(torch.randn(4, 8)).numpy().tobytes().hex())
