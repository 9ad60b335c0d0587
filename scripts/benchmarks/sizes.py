"""How much of the disk a default run takes."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarks.ratio import Ratio

_TRAINING = """
import torch
from torch import nn
model = nn.Sequential(nn.Embedding(50_000, 128), nn.Linear(128, 128), nn.Linear(128, 8))
optimiser = torch.optim.AdamW(model.parameters())
for step in range(2):
    model(torch.randint(50_000, (4, 16))).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
print(sum(each.nbytes for each in model.parameters()))
"""


def measure(scratch: Path) -> list[Ratio]:
    run = scratch / "run"
    command = [sys.executable, "-m", "dbgext", "run", "-o", run, "--", sys.executable, "-c", _TRAINING]
    weights = int(subprocess.run(command, capture_output=True, check=True).stdout)
    size = sum(each.stat().st_size for each in run.iterdir())
    return [Ratio("two AdamW steps of a large embedding, on disk / its weights", size / weights, 5)]
