"""torch_triton_inductor.py eager|compiled [wrong]: two training steps, as Triton kernels on the CPU.

It needs TRITON_INTERPRET=1. With `wrong`, the first layer's activation has another slope.
"""

import sys

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
SLOPE = 0.2 if "wrong" in sys.argv else 0.1


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.norm(self.first(x))  # the first layer
        h = nn.functional.leaky_relu(h, SLOPE)  # the activation
        return self.second(h).softmax(-1)  # the last layer


model = net = Net()
if "compiled" in sys.argv:
    import interpreted_inductor  # noqa: F401

    model = torch.compile(net)
for step in range(2):
    net.zero_grad()
    y = model(torch.randn(6, 8))
    y[:, 0].sum().backward()
    np.savez(f"expected_{step}.npz", y=y.detach().numpy(), norm=net.norm.weight.grad.numpy())
    print("result", net.first.weight.grad.numpy().tobytes().hex())
