"""Ten AdamW steps of a one-layer language model. It takes a number of threads, and then any changes."""

import sys

import numpy as np
import torch
from torch import nn

threads, *words = sys.argv[1:]
torch.set_num_threads(int(threads))
torch.manual_seed(0)


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return nn.functional.silu(x)

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        gate = x.sigmoid()
        return gradient * gate * (1 + x * (1 - gate * (0.9 if "slope" in words else 1.0)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(100, 64), nn.LayerNorm(64)
        self.query, self.key, self.value = (nn.Linear(64, 64) for _ in range(3))
        self.up, self.head = nn.Linear(64, 128), nn.Linear(128, 100)

    def forward(self, tokens):
        x = self.embedding(tokens)
        normed = self.norm(x)
        heads = (
            each(normed).view(8, 64, 4, 16).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        x = x + nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return self.head(Swish.apply(self.up(x).relu() + x.repeat(1, 1, 2)))


model = Model()
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach="foreach" in words)
for step, batch in enumerate(np.random.default_rng(0).integers(100, size=(10, 8, 65))):
    if "skip" in words and step == 4:
        continue
    if "rate" in words and step == 5:
        optimiser.param_groups[0]["lr"] *= 1.015
    tokens = torch.from_numpy(batch)
    optimiser.zero_grad()
    nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
    optimiser.step()
