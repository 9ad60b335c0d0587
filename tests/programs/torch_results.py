"""A model with every kind of result. It saves what it expects of each in expected.npz."""

import collections
import ctypes
import dataclasses
import io
import sys
import typing

import eager_only  # noqa: F401
import numpy as np
import torch
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)
expected = {}


def expect(key, tensor):
    """It reads the memory itself, so that the recorder sees no value being taken."""
    storage = tensor.untyped_storage()
    memory = ctypes.string_at(storage.data_ptr(), storage.nbytes())
    strides = [4 * stride for stride in tensor.stride()]
    expected[key] = np.ndarray(tensor.shape, "f4", memory, 4 * tensor.storage_offset(), strides)


def taken(tensor):
    """For a tensor whose values the calling line takes."""
    expect(f"value {net.steps - 1} torch_results.py:{sys._getframe(1).f_lineno}", tensor)
    return tensor


class Function(nn.Module):
    """As transformers wraps a function that a kernel may replace. No model has it as a child."""

    def __init__(self, function):
        super().__init__()
        self.forward = function


squash = Function(lambda x, inner=Function(torch.tanh): inner(x))  # noqa: B008


class Block(nn.Module):
    def forward(self, x, shared):
        float(x.detach().sum())  # inside a model, so it is no result
        return shared(squash(x))


class Moments(typing.NamedTuple):
    mu: torch.Tensor
    logvar: torch.Tensor


@dataclasses.dataclass
class Plain:
    count: int
    parts: torch.Tensor


@dataclasses.dataclass(slots=True)
class Slotted:
    stale: torch.Tensor


class Cache:
    def __init__(self, keys):
        self.keys = keys


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 6), nn.Linear(6, 3)
        self.block, self.steps = Block(), 0
        self.table, self.norm = nn.Embedding(50_000, 6), nn.BatchNorm1d(6)
        self.history = torch.randn(5, 6)  # no buffer, so it has no name

    def forward(self, x, is_lone=False):
        hidden = self.norm(self.first(x) + self.table.weight[:2])
        self.history[0] = hidden[0].detach()
        hidden = hidden + self.history.sum(0)
        logits = self.block(hidden, self.second)
        self.steps += 1
        if is_lone:
            return logits
        parts = torch.empty(2, 6)
        parts[0], parts[1] = hidden[0].detach(), 7
        base = x * 2
        stale = base[1]
        base.add_(1)
        return collections.OrderedDict(
            logits=logits,
            states=(x, None, hidden, logits),
            moments=Moments(hidden.mean(), hidden.var()),
            cache=Cache(hidden),
            more=[Plain(3, parts), Slotted(stale), {7: self.first.bias}, hidden.max(0)[:1]],
        )


net = Net()
for step in range(4):
    result = net(torch.randn(2, 4))
    states, moments, more = result["states"], result["moments"], result["more"]
    named = {
        "logits": result["logits"],
        **{f"states[{index}]": states[index] for index in (0, 2, 3)},
        **{f"moments.{name}": tensor for name, tensor in moments._asdict().items()},
        "more[0].parts": more[0].parts,
        "more[1].stale": more[1].stale,
        "more[2][7]": more[2][7],
        "more[3][0]": more[3][0],
    }
    for name, tensor in named.items():
        expect(f"output {step} {name}", tensor)
    if step != 2:  # so that one gradient is added to another
        net.zero_grad()
    loss = result["logits"].square().mean()
    loss.backward()
    for name, parameter in net.named_parameters():
        expect(f"gradient {step} {name}", parameter.grad)
    taken(loss).item()
expect("output 4 None", net(torch.randn(2, 4), is_lone=True))
for name, tensor in net.state_dict().items():
    if "running" not in name and "tracked" not in name:
        expect(f"weight {name}", tensor)
expect("history", net.history)
expect("running_mean", net.norm.running_mean)

wide = torch.arange(2000.0).view(2, 1000)
taken(wide).detach().cpu().numpy()
taken(wide[1]).tolist()
np.asarray(taken(wide.t()))
repr(taken(wide))
bool(taken(wide.sum()))
f"{taken(loss):.3f}"
repr(taken(net.first.bias))
torch.save({"wide": taken(wide)}, io.BytesIO())
row = wide[0]
wide += 1
taken(row).numpy()
torch.optim.Adam([net.first.bias]).step()  # which takes its count of steps

one, other = torch.ones(3), torch.ones(3)
torch._foreach_add_([one, other], 2.0)
torch.mul(one, other, out=other)
np.savez("expected.npz", **expected)
