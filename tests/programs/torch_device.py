"""torch_device.py cpu|lazy|remote [wrong|nan|views]: trains a small model on a device that needs no GPU."""

import sys

import eager_only  # noqa: F401
import numpy as np
import torch
from torch import nn

device = sys.argv[1]
if device == "lazy":
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
elif device == "remote":
    import torch_backend  # noqa: F401
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8), nn.Linear(6, 5)

    def forward(self, x):
        h = self.first(x).transpose(1, 2)
        h = h * (0.4 if "wrong" in sys.argv else 0.5)  # the scale
        h = h.log() if "nan" in sys.argv else h.tanh()  # the activation
        y = self.second(h.mean(1))
        if "views" in sys.argv:
            y[:, 0] = 1
        return y


net = Net().to(device)
for step in range(2):
    x = torch.randn(3, 6, 4)
    y = net(x.to(device))
    torch.sigmoid(y.t()), +y
    if "views" in sys.argv:
        torch.view_as_complex(y.detach()[:, :2].contiguous()).conj()
    y.square().mean().backward()
    with torch.no_grad():
        for weight in net.parameters():
            weight.sub_(weight.grad, alpha=0.1)
    np.save(f"expected_x{step}.npy", x.numpy())
    np.save(f"expected_y{step}.npy", y := y.detach().cpu().numpy())
    print("result", y.tobytes().hex())
