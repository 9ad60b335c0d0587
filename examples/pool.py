"""Averages the tokens of each document in bfloat16, for trying docs/check.md. Needs torch."""

import torch

torch.manual_seed(0)
embed = torch.nn.Linear(8, 16).bfloat16()
document = torch.tensor([0] * 1000 + [1] * 20)
with torch.no_grad():
    tokens = embed(torch.randn(len(document), 8).bfloat16()).sigmoid()
    means = tokens.new_zeros(2, 16).index_reduce_(0, document, tokens, "mean", include_self=False)
    lengths = torch.randn(4, 100) + 500
    variance = lengths.square().mean(1) - lengths.mean(1).square()
print(means.mean(1), variance)
