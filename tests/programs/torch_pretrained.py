"""As users run a pretrained model: built unseeded, then loaded. `library` is an installed package."""

import sys

import torch

sys.path.insert(0, "site-packages")
from library import Net


class Double(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: x * 2)


model = Net().to(torch.float32)
model.load_state_dict({name: torch.full_like(each, 0.1) for name, each in model.state_dict().items()})
loss = Double.apply(model(torch.ones(2, 3, 8))).sum()  # the user's call
loss.backward()
