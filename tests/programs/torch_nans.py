"""Each function makes a NaN or an Inf in its own way, or is healthy code that merely looks as if it did."""

import sys

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
x = torch.rand(4, 16) + 1


def log():
    return torch.log(-x)  # the logarithm


def sqrt():
    x[:, 13:] = -1
    return torch.sqrt(x)  # the root


def division():
    x[2, 5] = 0
    return x.clone() / x  # the division


def masked_row():
    mask = torch.zeros(4, 16, dtype=torch.bool)
    mask[2] = True
    scores = x.masked_fill(mask, -torch.inf)  # the mask
    return scores.softmax(-1)  # the softmax


def overflow():
    large = (x * 20000).half()
    doubled = large * 2  # the overflow
    return doubled.t() * 0  # the product


def backward():
    zeros = torch.zeros(3, requires_grad=True)
    (zeros.sqrt() * 0).sum().backward()  # the backward call


def bad_input():
    layer, image = nn.Linear(16, 2), x.clone()
    image.numpy()[1, 3] = np.nan
    return layer(image)  # the call with a bad input


def bad_weights():
    layer = nn.Linear(16, 2)
    layer.weight.detach().numpy()[1, 3] = np.nan
    return layer(x)  # the call with bad weights


def erased():
    return torch.nan_to_num(torch.log(-x) + 1)  # the erasure


def healthy():
    garbage = torch.empty(3, 4096)
    garbage.numpy()[:] = np.nan
    garbage[0] = 1
    garbage.view(-1)
    (x + torch.full((4, 16), -torch.inf).triu(1)).softmax(-1)
    torch.sigmoid(x * 1e4), torch.sigmoid(x * -1e4), nn.functional.softplus(x * 1e4)
    nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())(torch.rand(1, 3, 9, 9)).sum().backward()
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    nn.TransformerEncoderLayer(16, 2, 32).eval()(x[:, None], causal)


globals()[sys.argv[1]]()
print("result finished")
