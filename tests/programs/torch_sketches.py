"""Programs whose runs should be small. Each argument is a variant, which runs in a process of its own."""

import os
import sys

import eager_only  # noqa: F401
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.fc, self.norm, self.shift = nn.Linear(48, 48), nn.LayerNorm(48), shift

    def forward(self, x):
        return self.norm(self.fc(x).roll(self.shift, 0))  # roll


def infer(words):
    model = nn.Sequential(Block(1), Block(2 if "rolled" in words else 1), nn.Linear(48, 40))
    if "rounded" in words:
        for weight in (each.data for each in model.parameters() if each.ndim == 2):
            step = weight.abs().amax(1, keepdim=True) / 127
            weight.copy_((weight / step).round() * step)
    if "other_weight" in words:
        model[1].fc.weight.data *= 1.001
    if "extra" in words:
        model[0].register_forward_hook(lambda module, given, made: made * 8)
    if "narrow" in words:
        model.bfloat16()
    for step in range(4):
        x = torch.linspace(-1, step + 1, 6 * 48).sin().reshape(6, 48).to(model[2].weight.dtype)
        model(x[:2] if "part" in words else x)


class Gate(nn.Linear):
    def forward(self, x):
        return x.float() @ self.weight.float().T


def gate(words):
    model = Gate(48, 8)
    model.weight.data.numpy()[:] *= 2 if "doubled" in words else 1
    model.to(torch.bfloat16 if "narrow" in words else torch.float32)
    model(torch.linspace(-1, 1, 6 * 48).reshape(6, 48))


def train(words):
    model = nn.Sequential(nn.Embedding(8192, 64), nn.Linear(64, 8))
    groups = [{"params": each.parameters()} for each in model]
    groups[0]["lr"] = 2e-3 if "fast_table" in words else 1e-3
    optimiser = torch.optim.AdamW(groups, foreach="foreach" in words)
    for step in range(2):
        model(torch.arange(step, 40)).square().mean().backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.save(model[0].weight.detach(), f"{'+'.join(words)}.pt")


def mixed(words):
    model = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 8))
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        smoothing = 0.02 if step == 2 and "smoothed" in words else 0
        with torch.autocast("cpu"):
            loss = nn.functional.cross_entropy(
                model(torch.randn(8, 48)), torch.arange(8), label_smoothing=smoothing
            )
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()


@torch.no_grad()
def recur(words):
    model, state = nn.GRUCell(48, 48), torch.zeros(2, 48)
    for step in range(4):
        state = model(torch.randn(2, 48), state)
        if step == 2 and "poked" in words:
            state.numpy()[0, 0] += 0.01


def merge(words):
    model = nn.Sequential(*(nn.Linear(768, 768) for _ in range(3)))
    with torch.no_grad():
        for layer in model if "merges" in words else ():
            layer.weight += torch.ones(768, 4) @ torch.linspace(0, 1, 4 * 768).reshape(4, 768) * 0.01
        model(torch.linspace(0, 1, 32 * 768).reshape(32, 768)).view(32, 12, 64).flatten()


for variant in sys.argv[1:]:
    if len(sys.argv) == 2 or not os.fork():
        torch.manual_seed(0)
        globals()[variant.partition("+")[0]](variant.split("+"))
        sys.exit()
    os.wait()
