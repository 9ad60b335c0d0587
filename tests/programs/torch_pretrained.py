"""As users run a pretrained model: built unseeded, then loaded. `library` is an installed package."""

import sys

import torch

sys.path.insert(0, "site-packages")
from library import Net

model = Net().to(torch.float32)
if "loaded" in sys.argv:
    model.load_state_dict({name: torch.full_like(each, 0.1) for name, each in model.state_dict().items()})
loss = model(torch.ones(2, 3, 8)).sum()  # the user's call
loss.backward()
