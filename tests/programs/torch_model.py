"""Trains a small network for two steps. With `hooks`, it saves what each module gave, for comparison."""

import hashlib
import sys

import eager_only  # noqa: F401
import numpy as np
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        return x + self.act(self.norm(self.conv(x)))  # the residual sum


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 5)

    def forward(self, x, scale):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3))) * scale


torch.manual_seed(0)
net, loss_of, expected = Net(), nn.CrossEntropyLoss(), {}
optimiser = torch.optim.SGD(net.parameters(), 0.1, foreach=True)
if "hooks" in sys.argv:
    for name, module in net.named_modules():
        if not list(module.children()):
            module.register_forward_hook(
                lambda _, __, out, name=name: expected.update({f"{step} {name}": out.detach().numpy().copy()})
            )
digest = hashlib.sha256()
for step in range(2):
    image = torch.from_numpy(np.random.default_rng(step).normal(size=(2, 3, 8, 8)).astype("f4"))
    loss = loss_of(net(image, scale=torch.ones(5)), torch.tensor([1, 3]))
    optimiser.zero_grad()
    loss.backward()  # the backward pass
    optimiser.step()
    expected[f"{step} input"] = image.numpy()
    expected[f"{step} gradient"] = net.stem.weight.grad.numpy().copy()
    expected[f"{step} weight"] = net.stem.weight.detach().numpy().copy()
    digest.update(expected[f"{step} weight"])
if "hooks" in sys.argv:
    np.savez("expected.npz", **expected)
print("result", digest.hexdigest())
if "mistake" in sys.argv:
    try:
        torch.matmul(torch.ones([2, 3]), torch.ones([5, 2]))
    except Exception as error:
        print("caught", str(error).splitlines()[0])
