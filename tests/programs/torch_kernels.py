"""torch_kernels.py WAY[+wrong]...: a model whose activation is computed past the dispatcher, on the CPU.

The ways are eager, ctypes, in_place, extension, numpy, kept_array, triton and autotuned. Those with C need
the library in $KERNELS, which is built from torch_kernels.cc.
"""

import ctypes
import os

import numpy as np
import torch
import variants
from torch import nn

way, *words = variants.words()
factor = 0.7 if "wrong" in words else 0.5
torch.manual_seed(0)
torch.set_grad_enabled(False)


def by_ctypes(x, y):
    addresses = [ctypes.c_void_p(each.data_ptr()) for each in (x, y)]  # the addresses
    ctypes.CDLL(os.environ["KERNELS"]).scale(*addresses, x.numel(), ctypes.c_float(factor))
    return y


def by_extension(x):
    function = ctypes.PyDLL(os.environ["KERNELS"]).scale_tensor
    y = torch.empty_like(x)
    function(ctypes.py_object(x), ctypes.py_object(y), ctypes.c_float(factor))  # the extension
    return y


def by_numpy(x):
    y = torch.empty_like(x)
    np.multiply(x.numpy(), np.float32(factor), out=y.numpy())  # the arrays
    return y


def by_a_kept_array(x):
    """One element of a large tensor changes, which a sample would miss."""
    table.sum()  # the last look
    table_array[300, 77] = factor
    return x * table[300, 77]  # the next look


def by_triton(x):
    import triton_kernels  # only now, with no operator between the import and the launch

    return triton_kernels.launch(way, x, torch.empty_like(x) if way == "triton" else x * 0.5, factor)


if way == "kept_array":
    table = torch.ones(512, 512)
    table_array = table.numpy()
WAYS = {
    "eager": lambda x: x * factor,
    "ctypes": lambda x: by_ctypes(x, torch.empty_like(x)),
    "in_place": lambda x: by_ctypes(x, x),
    "extension": by_extension,
    "numpy": by_numpy,
    "kept_array": by_a_kept_array,
    "triton": by_triton,
    "autotuned": by_triton,
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        self.scaled = WAYS[way](self.first(x))
        return self.second(self.scaled.tanh())


net, x = Net(), torch.randn(4, 16)
if "trained" in words:
    weight, optimiser = net.second.weight.detach().numpy(), torch.optim.SGD(net.parameters(), 0.1)
for step in range(3 * ("trained" in words)):
    with torch.enable_grad():
        net(x).square().mean().backward()
    optimiser.step()
    optimiser.zero_grad()
    if step == 1 and "wrong_weight" in words:
        weight[0] = 0
for _ in range(3):
    print("result", net(x).numpy().tobytes().hex())
np.save("expected.npy", net.scaled.numpy())
