"""The model of decoder.cc. It runs as one `pass`, on a `growing` text, or with a `cache`."""

from pathlib import Path

import torch
import variants
from torch import nn
from torch.nn import functional

WIDTH, HEAD, TEXT = 32, 8, [7, 7, 21]


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(1 + 0.2 * torch.randn(WIDTH))

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5) * self.gain


def rotated(x, start):
    angles = torch.arange(start, start + x.shape[2])[:, None] * 100 ** (-torch.arange(0, HEAD, 2) / HEAD)
    low, high = x.chunk(2, -1)
    return torch.cat([low * angles.cos() - high * angles.sin(), high * angles.cos() + low * angles.sin()], -1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.query = Norm(), nn.Linear(WIDTH, WIDTH, False)
        self.key, self.value = (nn.Linear(WIDTH, 2 * HEAD, False) for _ in range(2))
        self.mix, self.second = nn.Linear(WIDTH, WIDTH, False), Norm()
        self.up, self.down = nn.Linear(WIDTH, 48), nn.Linear(48, WIDTH, False)
        self.cache = None

    def forward(self, x, start):
        normed, products = self.first(x), (self.query, self.key, self.value)
        query, key, value = (each(normed).unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in products)
        query, key = rotated(query, start), rotated(key, start)
        if start:
            key, value = (torch.cat(both, 2) for both in zip(self.cache, (key, value)))
        self.cache = key, value
        key, value = (each.repeat_interleave(2, 1) for each in self.cache)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=not start)
        x = x + self.mix(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.silu(self.up(self.second(x))))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(50, WIDTH), nn.ModuleList([Layer(), Layer()])
        self.norm, self.head = Norm(), nn.Linear(WIDTH, 50, False)
        nn.init.normal_(self.table.weight, std=0.1)

    def forward(self, tokens, start=0, keeps_all=False):
        x = self.table(tokens)
        for layer in self.layers:
            x = layer(x, start)
        return self.head(self.norm(x if keeps_all else x[:, -1:]))


(way,) = variants.words()
torch.manual_seed(0)
model = Decoder()
with torch.no_grad():
    Path("weights.bin").write_bytes(b"".join(each.numpy().tobytes() for each in model.parameters()))
    if way == "pass":
        model(torch.tensor([TEXT]), keeps_all=True)
    else:
        model(torch.tensor([TEXT[:2]]))
        model(torch.tensor([TEXT[2:]]), 2) if way == "cache" else model(torch.tensor([TEXT]))
