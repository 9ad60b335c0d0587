"""What a recorder inside the process could get wrong. The first word names the case."""

import hashlib
import os
import resource
import signal
import sys
import time
from pathlib import Path

import eager_only  # noqa: F401
import numpy as np
import torch
from torch import nn

TYPES = "float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 bool complex64 float8_e4m3fn"


def types_and_strides():
    base = torch.randn(3, 70, 33) * 50
    for name in TYPES.split():
        x = base.to(getattr(torch, name))
        x.permute(2, 0, 1), x[:, 1::3, 2:], x[:1].expand(4, 70, 33), x[1, 2, 3], x[:0]
        x.view(66, 105).t(), x.transpose(1, 2)
    odd = torch.tensor([1e308, 1e308, -np.inf, np.nan, 5e-324, np.inf] * 400, dtype=torch.float64)
    odd.view(40, 60).t(), odd.half(), odd.bfloat16(), odd.float()[3::6]
    torch.tensor([])
    torch.tensor([2**63 - 1, -(2**63), 2**53 + 1]).flip(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(9, 8), nn.BatchNorm1d(8)
        self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
        self.register_buffer("cache", torch.zeros(16, 8))

    def forward(self, tokens, step):
        x = self.norm(self.embed(tokens))
        for layer in self.layers:
            x = x + layer(x).view(2, 2, 8).transpose(0, 1).reshape(4, 8).tanh() * 0.5
        self.cache[step] = x[0].detach()
        return x @ self.cache.t(), x.mean()


def steps(writes=False):
    """The same operators again and again, while things change where no operator shows it."""
    net, tokens, digest = Net(), np.arange(4), hashlib.sha256()
    optimiser, weight = torch.optim.Adam(net.parameters()), net.layers[0].weight.detach().numpy()
    for step in range(9):
        tokens[step % 4] = step
        if step == 2:
            torch.autograd._enable_record_function(False)
        if step == 4 and writes:
            weight[0, 0] = 3
        if step == 5:
            net.layers = nn.ModuleList(net.layers[::-1])
        given = torch.from_numpy(tokens), step
        if step % 3 == 0:
            scores, mean = net(*given)
        else:  # CPython takes another way for each; `generate` in transformers uses the first
            scores, mean = net.__call__(*given) if step % 3 == 1 else net.__call__(given[0], step)
        if step > 5:
            (scores.square().mean() + mean * torch.tensor(step + 0.5)).backward()
            optimiser.step()
        digest.update(scores.detach().numpy())
    print("result", digest.hexdigest())


def steps_with_a_write():
    steps(writes=True)


class Scaled(torch.Tensor):
    """Keeps its values in other tensors, as torchao's subclasses do."""

    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape)
        made.codes, made.scale = codes, scale
        return made

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments, named=None):
        return function(*(x.codes * x.scale if isinstance(x, cls) else x for x in arguments), **named or {})


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", Scaled(torch.arange(4), torch.tensor(0.5)))

    def forward(self, x):
        return Scaled(x * self.gain, x.scale)


def wrapped_and_packed():
    import safetensors.torch

    result = nn.Sequential(Scaling())(Scaled(torch.ones(4), torch.tensor(2.0)))
    torch.save(result, "wrapped.pt")
    print("result", result.codes.tolist())
    pairs = torch.tensor([[0x10, 0x32, 0x54], [0x76, 0xA9, 0xFE]], dtype=torch.uint8)
    pairs = pairs.view(torch.float4_e2m1fn_x2)
    pairs.t(), pairs[:, 1], pairs.narrow(1, 1, 2), torch.cat([pairs, pairs])
    safetensors.torch.save_file({"pairs": pairs}, "pairs.safetensors")


def nan_later():
    net = nn.Sequential(nn.Linear(4, 4), nn.Softplus())
    for step in range(8):
        net(torch.ones(4)).sub_(step // 6 * 100).log_().mul(2).nan_to_num()
    print("result finished")


def many(count=200):
    x = torch.ones(4096)
    for _ in range(count):
        x = x + 1
    print("result", x[0].item(), flush=True)


def crash():
    many()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.kill(os.getpid(), signal.SIGSEGV)


def close_descriptors():
    many()
    os.closerange(3, 1 << 12)
    many(3)
    os._exit(3)


def wait_for_a_file():
    many()
    while not Path("go").exists():
        time.sleep(0.01)
    many(50_000)


def children():
    import multiprocessing

    import torch._prims.rng_prims  # for the data loader's generator

    for count, method in ((3, "fork"), (5, "spawn")):
        child = multiprocessing.get_context(method).Process(target=many, args=[count])
        many(1)
        child.start()
        child.join()
    with multiprocessing.Pool(1) as pool:
        pool.apply(many, [7])
    list(torch.utils.data.DataLoader(torch.ones(4, 2), num_workers=1))


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for case in sys.argv[1:]:
        globals()[case]()
