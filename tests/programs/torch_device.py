"""torch_device.py DEVICE [wrong]: a small model, on the CPU or on the lazy device, which needs no GPU."""

import sys

import numpy as np
import torch
import torch._lazy.ts_backend
from torch import nn

torch._lazy.ts_backend.init()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 16), nn.Linear(16, 4)

    def forward(self, x):
        h = self.first(x).tanh()
        h *= 0.4 if "wrong" in sys.argv else 0.5  # the scale
        return self.second(h.t().t())


net, x = Net().to(sys.argv[1]), torch.randn(6, 8)
np.save("expected_x.npy", x.numpy())
y = net(x.to(sys.argv[1]))
torch.sigmoid(y)
np.save("expected_y.npy", y.detach().cpu().numpy())
print("result", y.detach().cpu().numpy().tobytes().hex())
