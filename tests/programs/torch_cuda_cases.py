"""torch_cuda_cases.py CASE+DEVICE[+WORD...]...: cases for the stand-in for CUDA.

A closed gate holds a stream up, so whatever the program gets done meanwhile, it has done without the GPU.
"""

import contextlib

import numpy as np
import torch
import torch_cuda_standin as standin
import variants
from torch import nn

case, device, *words = variants.words()
torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self, activation=nn.functional.gelu):
        super().__init__()
        self.first, self.norm, self.second = nn.Linear(8, 48), nn.LayerNorm(48), nn.Linear(48, 4)
        self.activation = activation

    def forward(self, x):
        h = self.activation(self.norm(self.first(x))).view(2, 3, 48)
        return self.second(h.transpose(0, 1))


@contextlib.contextmanager
def held_up():
    if device == "cpu":
        yield
        return
    waits = standin.waits()
    standin.close_gate()
    yield
    assert standin.waits() == waits, "the program has waited for the GPU"
    standin.open_gates()


def show(tensor):
    np.save("expected.npy", tensor.detach().cpu().numpy())


def train():
    net, batches = Net().to(device), torch.randn(3, 6, 8).to(device)
    optimiser = torch.optim.Adam(net.parameters(), foreach=True)
    with held_up():
        for batch in batches:
            scores = net(batch)
            scores.square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
    show(scores)


@torch.no_grad()
def nan():
    net, x = Net(lambda h: h.log()).to(device), torch.randn(6, 8).to(device)  # the logarithm
    with held_up():
        for _ in range(5):  # so its memory is used again
            scores = net(x)
    show(scores)


@torch.no_grad()
def streams():
    x, late, side = torch.randn(40, 40).cuda(), torch.zeros(40, 40).cuda(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        if "ungated" not in words:
            standin.close_gate()
        late.copy_(x)
    late[3].view(5, 8)  # this is no race
    if "race" not in words:
        torch.cuda.current_stream().wait_stream(side)
    total = x + late  # the reader
    if "race" in words:
        torch.cuda.current_stream().synchronize()
    standin.open_gates()
    show(total)


@torch.no_grad()
def prefetch():
    net, batch, side = Net().cuda(), torch.randn(6, 8).cuda(), torch.cuda.Stream()
    x = torch.zeros_like(batch)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        if "race" in words:
            standin.close_gate()
        x.copy_(batch)
    if "race" not in words:
        torch.cuda.current_stream().wait_stream(side)
    scores = net(x)
    torch.cuda.current_stream().synchronize()
    standin.open_gates()
    show(scores)


@torch.no_grad()
def graph():
    """Three replays are queued at once, so each has overwritten the one before when they are read."""
    net, batches = Net().to(device), torch.randn(4, 6, 8).to(device)
    x = batches[0].clone()
    for _ in range(3 if "warm" in words else 1):
        scores = net(x)
    if device == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            scores = net(x)
    if "reloaded" in words:
        net.second.weight.mul_(1.5)
    with held_up():
        for batch in batches[1:]:
            if "stale" not in words:
                x.copy_(batch)
            if device == "cuda":
                captured.replay()
            else:
                scores = net(x)
    show(scores)


@torch.no_grad()
def kernels():
    def activation(x):
        y = torch.empty_like(x)
        standin.launch("gelu_kernel", x, y, x.numel())
        standin.launch("scale_kernel", y, 1.0 if "wrong" in words else 0.5, y.numel())
        return y

    net = Net(activation if device == "cuda" else lambda x: nn.functional.gelu(x).mul_(0.5)).to(device)
    x = torch.randn(6, 8).to(device)
    with held_up():
        for _ in range(3):  # its fresh memory holds the result of the step before
            scores = net(x)
    if device == "cuda":
        with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
            scores = net(x)
        captured.replay()
    else:
        scores = net(x)
    show(scores)


@torch.no_grad()
def large_batches():
    """Neither a batch nor a cache would fit the buffer for copies."""
    cache = torch.zeros(1 << 21, device=device)
    net = Net(lambda h: h + cache.index_fill_(0, place, 1.0)[:48]).to(device)
    place, whole = torch.tensor([3]).to(device), torch.ones(1 << 21, device=device)
    net.register_forward_pre_hook(lambda _, given: given[0][:48].view(6, 8))
    net(whole * 2)
    with held_up():
        scores = net(whole * 3)
    show(scores)


def large_loss():
    """The loss saves its log-probabilities, which are too many to copy."""
    net, x = nn.Linear(8, 1 << 14).to(device), torch.randn(8, 8).to(device)
    loss = nn.functional.cross_entropy(net(x), torch.arange(8).to(device))
    loss.backward()
    show(loss)


@torch.no_grad()
def in_parts():
    """The model's result is written part by part, and returned before the GPU has done that."""

    def fill(module, given, scores):
        whole = torch.empty_like(scores)
        whole[:1], whole[1:] = scores[:1], scores[1:]
        return whole

    net, x = Net().cuda(), torch.randn(6, 8).cuda()
    net.register_forward_hook(fill)
    for _ in range(40):
        scores = net(x)
    show(scores)


@torch.no_grad()
def fault():
    net, x = Net().cuda(), torch.randn(6, 8).cuda()
    net(x).sum().item()
    standin.close_gate()
    standin.fault()
    net(x)
    standin.open_gates()


@torch.no_grad()
def odd_tensors():
    """The meter knows no complex numbers, and the second tensor does not fit the buffer for copies."""
    turned = torch.view_as_complex(torch.randn(5, 3, 2).cuda()) * 1j
    torch.zeros(2, 1 << 23).cuda()[:, :7].add(1)
    torch.empty(4, 3, device="cuda").index_fill_(0, torch.tensor([1]).cuda(), 2.0)[1].neg()
    x, pinned = torch.arange(40.0).cuda(), torch.zeros(40).pin_memory()
    with held_up():
        pinned.copy_(x, non_blocking=True)
        standin.copy(y := torch.empty_like(x), x)
        y.cos()
    show(turned)


globals()[case]()
