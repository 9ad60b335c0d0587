"""One small model, changed in many ways. Each variant runs in a process of its own, in the order given.

A variant is some words joined by "+".
"""

import os
import sys

import eager_only  # noqa: F401
import torch
from torch import nn
from torch.nn import functional as F

WIDTH, TOKENS = 32, 10


class Net(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.words = words
        self.table, self.norm = nn.Embedding(50, WIDTH), nn.LayerNorm(WIDTH, 1e-4 if "eps" in words else 1e-5)
        self.qkv, self.up, self.down = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 64), nn.Linear(64, WIDTH)
        self.mean, self.spread = nn.Linear(WIDTH, 8), nn.Linear(WIDTH, 8)
        self.register_buffer(
            "gain", torch.empty(WIDTH) if "unwritten" in words else torch.linspace(1, 2, WIDTH)
        )

    def attention(self, x):
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        mask = None if "unmasked" in self.words else torch.ones(x.shape[1], x.shape[1]).tril().bool()
        q, scale = (q * 0.125, 1.0) if "prescaled" in self.words else (q, 0.125)
        return F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale)[:, 0]

    def forward(self, ids):
        words = self.words
        x = self.norm(self.table(ids)) * self.gain
        if "unused" in words:
            x.exp().sum()
        mixed = self.attention(x)
        x = x - mixed if "subtracts" in words else x + mixed  # the residual
        rows = x.view(*x.shape[:2], *((-1, 2) if "folded" in words else (2, -1)))
        x = x + 0.01 * rows.transpose(2, 3).reshape(x.shape)
        x = x + self.down(F.silu(self.up(x)))
        mean, spread = self.mean(x), self.spread(x)
        if "silent" in words:
            return None, None
        if "nan_row" in words:
            mean = F.pad(mean, (0, 0, 0, 1), value=torch.nan)
        return (
            (spread, mean) if "swapped" in words else (mean[:, :-2] if "cut" in words else mean, spread, [])
        )


def rough_silu(x):
    """A kernel whose error is 2%, and no common factor."""
    wide = x.float()
    return (wide * wide.sigmoid() * (1 + 0.028 * (wide * 997).sin())).to(x.dtype)


def changed_weights(net, words):
    weights = {name: each.detach().numpy().copy() for name, each in net.named_parameters()}
    for name, values in weights.items():
        if "int8" in words and values.ndim > 1:
            step = abs(values).max(1, keepdims=True) / 127
            values[:] = (values / step).round() * step
        if "shifted" in words and name == "down.weight":
            values[1:] = values[:-1].copy()
    return {name: torch.from_numpy(values) for name, values in weights.items()}


def main(words):
    torch.manual_seed(0)
    net = Net(words).eval()
    net.load_state_dict(changed_weights(net, words), strict=False)
    if "rough" in words:
        library = torch.library.Library("aten", "IMPL")
        library.impl("silu", rough_silu, "CPU")
    ids = [
        [7, 3, 18 if "token" in words else 19, 4, 41, 2, 30, 8, 11, 25][: 6 if "short" in words else TOKENS]
    ]
    net.to(torch.bfloat16 if "bfloat16" in words else torch.float32)
    ids += [ids[0][::-1]] if {"batch", "halves"} & {*words} else []
    means = [net(torch.tensor(part))[0] for part in ([ids[:1], ids[1:]] if "halves" in words else [ids])]
    mean = torch.cat(means[::-1] if "reversed" in words else means) if "halves" in words else means[0]
    if "scores" in words:
        print(mean.softmax(-1).tolist())
    if "dies" in words:
        os._exit(3)
    if "classes" in words:
        print((mean.argmin(-1) if "argmin" in words else mean.argmax(-1)).tolist())


for variant in sys.argv[1:]:
    if len(sys.argv) > 2 and (child := os.fork()):
        os.waitpid(child, 0)
        continue
    with torch.no_grad():
        main(variant.split("+"))
    os._exit(0)
