"""Each function makes a NaN or an Inf in its own way, or is healthy code that merely looks as if it did."""

import sys

import eager_only  # noqa: F401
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
    large = (x * 20000).half()  # the large values
    doubled = large * 2  # the overflow
    return doubled.t() * 0  # the product


def sudden_overflow():
    scaled = x.half() * 1000 * 1000  # the scaling
    return nn.functional.layer_norm(scaled.t() + 1, [4])  # the norm


def beside_an_overflow():
    values = torch.tensor([100.0, 0.0]).exp() - 2
    return values.sqrt()  # the root of -1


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


def selected_away():
    weight = nn.Parameter(x - 1.5)
    root = weight.sqrt()  # the hidden root
    print(root)
    chosen = torch.where(weight > 0, root, 0)  # the selection
    for _ in range(40):
        chosen = chosen * 1.01
    chosen.sum().backward()
    assert weight.grad.isnan().any()


def hidden_infinity():
    weight = nn.Parameter(torch.tensor([0.0, 1.0]))
    logarithm = weight.log()  # the hidden logarithm
    torch.where(weight > 0, logarithm, 0).sum().backward()
    assert weight.grad.isnan().any()


def printed():
    logarithm = torch.log(x - 1.5)  # the printed logarithm
    print(logarithm, logarithm.isnan().any(), torch.zeros_like(logarithm))


def one_after_another():
    for _ in range(2):
        half = (x * 1e5).half()  # the cast
        half.float() * 0
    scores = torch.tensor([[1e4, 1e4], [-1e4, 1]]).half() + torch.tensor([0, -torch.inf]).half()
    scores[0] * 1e3  # upwards beside a mask
    scores[1] * 1e3  # downwards beside a mask
    torch.baddbmm(scores[None], *torch.full((2, 1, 2, 2), 300).half())  # in a product beside a mask
    table = torch.full((3,), torch.nan)  # the placeholder
    table[0] = 0
    table / table  # beside a placeholder
    table.sum()  # the spreading
    torch.div(torch.zeros(3), torch.zeros(3), out=torch.full((3,), torch.nan))  # over a placeholder


def placeholders():
    scores = torch.full((3,), torch.nan)
    scores[0] = x.sum().item()
    scores[1] = float("nan")
    print(scores, (scores.half().float() * 2).nanmean())
    padded = nn.functional.pad(x, (0, 1), value=torch.nan).masked_fill(x.new_ones(17).bool(), torch.nan)
    torch.stack([padded, torch.ones(4, 17) * torch.nan]).nan_to_num().sum()
    (x - x.new_full((16,), -torch.inf)).clamp(max=1)


def scaled_training():
    model, scaler = nn.Sequential(nn.Linear(16, 4), nn.Linear(4, 2)), torch.amp.GradScaler("cpu", 2.0**16)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().mean() * 2
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
    assert 2**12 < scaler.get_scale() < 2**16  # some steps were skipped, and some taken


def expected():
    placeholders()
    log().sum()
    division().sum()
    scaled_training()
    backward()


def healthy():
    torch._C._set_deterministic_algorithms(True)  # then `empty` fills its memory with NaN
    garbage = torch.empty(3, 4096)
    torch._C._set_deterministic_algorithms(False)
    garbage[0] = 1
    garbage.view(-1)
    (x + torch.full((4, 16), -torch.inf).triu(1)).softmax(-1)
    torch.sigmoid(x * 1e4), torch.sigmoid(x * -1e4), nn.functional.softplus(x * 1e4)
    nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())(torch.rand(1, 3, 9, 9)).sum().backward()
    causal = nn.Transformer.generate_square_subsequent_mask(4)
    nn.TransformerEncoderLayer(16, 2, 32).eval()(x[:, None], causal)


globals()[sys.argv[1]]()
print("result finished")
