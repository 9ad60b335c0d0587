"""A model that keeps its latest inputs. With --compile, PyTorch 2.13 shifts them wrongly."""

import sys

import torch
from torch import nn


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, history):
        history[1:] = history[:-1].clone()
        return self.head((self.embed(x) + history).tanh())


torch.manual_seed(0)
model = Smoother()
if "--compile" in sys.argv:
    model = torch.compile(model)
with torch.no_grad():
    print(f"{model(torch.randn(6, 16), torch.randn(6, 16)).sum().item():.4f}")
