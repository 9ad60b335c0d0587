"""Programs that cost little alone, and could cost a recorder much."""

import math
import resource
import sys

import eager_only  # noqa: F401
import numpy as np
import torch


def growing_shapes():
    """Prints by how many MiB the process grew, and how many it allocated in all."""
    caches, row = [torch.ones(1, 1024) for _ in range(4)], torch.ones(1, 1024)
    before, allocated = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 0
    for _ in range(400):
        for layer, cache in enumerate(caches):
            caches[layer] = torch.cat([cache, row * 2])
            allocated += cache.nbytes
    print("result", (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) >> 10, allocated >> 20)


def broadcasts():
    row = torch.arange(1e6)
    row[3] = -math.inf
    square = row[None].expand(len(row), -1)
    row[::2] += 1  # the view now has several producers
    print("result", square[5, :3].sum().item(), square.t()[4, 0].item())
    print("result", torch.empty(len(row)).expand(square.shape).shape)
    foreign = np.lib.stride_tricks.as_strided(np.ones(len(row)), square.shape, (0, 8))
    print("result", torch.from_numpy(foreign)[7, 7].item())


def other_vast_views():
    row = torch.arange(1e6)
    print("result", row.unfold(0, 500_000, 1)[2, 3].item(), row.expand(1 << 30, -1)[2, 3].item())


for name in sys.argv[1:]:
    globals()[name]()
