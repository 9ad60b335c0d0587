"""Ways of calling operators. Each case saves the tensors that a trace must hold, in order."""

import contextlib
import os
import sys
import threading
import time

import eager_only  # noqa: F401
import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

expected = {}


def expect(op, *tensors):
    expected.setdefault(op, []).extend(tensor.detach().numpy().copy() for tensor in tensors)


def shapes_of_results():
    x = torch.randn(4, 6)
    expect("max.dim", *x.max(1))
    expect("split.Tensor", *x.split(4, 1))
    expect("native_layer_norm", *torch.native_layer_norm(x, [6], None, None, 1e-5))
    expect("sort.values", *torch.sort(x, out=(torch.zeros(4, 6), torch.zeros(4, 6, dtype=torch.long))))
    expect("cat", torch.cat([x, x * 2]))
    expect("index.Tensor", x[:, torch.tensor([1, 3])])
    pair = [x.clone(), x.clone() + 1]
    torch._foreach_exp_(pair)
    expect("_foreach_exp_", *pair)
    expect("tanh", torch.ops.aten.tanh(x))
    expect("topk", *torch.ops.aten.topk(x, 2))
    if hasattr(torch.jit, "trace"):
        expect("sin", torch.jit.trace(torch.exp, x, check_trace=False)(x).sin())
    torch.ones(2, device="meta")
    assert x.sum().item() and not x.equal(x + 1)
    with contextlib.suppress(RuntimeError):
        x @ x
    expect("sigmoid", x.sigmoid())


def partly_written():
    rows = torch.empty(3, 64)
    for number in range(3):
        rows[number] = number
    expect("t", rows.t())


def checkpointed_and_scripted():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.block = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Softplus())

        def forward(self, x):
            return checkpoint(self.block, x, use_reentrant=True)

    net, x = Net(), torch.ones(3, requires_grad=True)
    net(x).sum().backward()
    if hasattr(torch.jit, "script"):
        scripted = torch.jit.script(net.block)
        scripted(x), scripted(x)


def threads():
    def work(function):
        x = torch.full((200, 200), 0.5)
        for _ in range(20):
            x = function(x @ x / 200)
            expect(function.__name__, x)

    workers = [threading.Thread(target=work, args=[function]) for function in (torch.cos, torch.erf)]
    for worker in workers:
        worker.start()
    work(torch.atan)
    for worker in workers:
        worker.join()


def ranks():
    rank, meeting = int(os.environ["RANK"]), f"file://{os.getcwd()}/group"
    torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
    x = torch.full((3,), rank + 1.0)
    expect("full", x)
    torch.distributed.all_reduce(x)
    expect("neg", -x)
    torch.distributed.destroy_process_group()


def serve():
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 3))
    x = torch.ones(3)
    print("ready", flush=True)
    while not os.path.exists("stop"):
        net(x)
        time.sleep(0.01)


torch.manual_seed(0)
for case in sys.argv[1:]:
    globals()[case]()
named = {f"{op} {number}": array for op, arrays in expected.items() for number, array in enumerate(arrays)}
np.savez(f"expected{os.environ.get('RANK', '')}.npz", **named)
