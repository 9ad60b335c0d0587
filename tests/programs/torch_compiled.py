"""torch_compiled.py eager|compile [wrong]: two training steps. With `wrong`, one gradient is."""

import sys

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
SLOPE = 2.0 if "wrong" in sys.argv else 3.0


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x * x  # the cube

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0].square() * SLOPE  # the gradient


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.norm(self.first(x))  # the first layer
        h = Cube.apply(h.tanh())
        return self.second(h).softmax(-1)  # the last layer


net = Net()
model = torch.compile(net, dynamic=True) if "compile" in sys.argv else net
for step, rows in enumerate((6, 9)):
    net.zero_grad()
    y = model(torch.randn(rows, 8))
    y[:, 0].sum().backward()
    np.savez(f"expected_{step}.npz", y=y.detach().numpy(), norm=net.norm.weight.grad.numpy())
    print("result", net.first.weight.grad.numpy().tobytes().hex())
