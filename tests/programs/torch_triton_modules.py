"""Runs Inductor's Triton kernels under the interpreter, and writes what each launch did to launches.json."""

import json
import sys
import types
from pathlib import Path

import interpreted_inductor  # noqa: F401
import torch
import triton
import triton.language as tl
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import Scheduler
from triton.backends.compiler import GPUTarget

# What a GPU would have: a graph in partitions, and users' kernels inside it.
config.triton.cudagraphs = True
Scheduler.should_partition = lambda self, node, **options: "a library call" if node.is_extern() else None
torch.utils._triton.has_triton = lambda: True
triton.runtime.driver.set_active(types.SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32)))


@triton.runtime.JITFunction
def scale(source, bias, target, factor, total):
    places = tl.arange(0, 64)
    values = tl.load(source + places) * factor
    tl.store(target + places, values)
    tl.atomic_add(total + places, values)


def model(x, weight, cache):
    h = (x @ weight).relu()  # the product
    y, total = torch.empty_like(h), h + 1  # the start of the total
    scale[(1,)](h, None, y, 2.5, total)  # the user's kernel
    cache[1:] = y[1:] * 2  # the cache
    pooled = torch.max_pool2d((total * x).exp()[None], 3, 1)  # the pool
    return pooled - pooled.sum()  # the result


launches, run = [], CachingAutotuner.run


def watched_run(self, *arguments, **options):
    caller = runner = sys._getframe(1)
    while not runner.f_code.co_filename.endswith("output_code.py"):
        runner = runner.f_back
    tensors = {place: given for place, given in enumerate(arguments) if torch.is_tensor(given)}
    before = {place: tensor.numpy().tobytes() for place, tensor in tensors.items()}
    run(self, *arguments, **options)
    launches.append(
        {
            "name": self.inductor_meta["kernel_name"],
            "file": caller.f_code.co_filename,
            "function": caller.f_code.co_name,
            "line": caller.f_lineno,
            "graph": runner.f_locals["self"].inductor_post_grad_graph_str,
            "tensors": list(tensors),
            "changed": [place for place in tensors if tensors[place].numpy().tobytes() != before[place]],
        }
    )


CachingAutotuner.run = watched_run
torch.manual_seed(0)
torch.compile(model, fullgraph=True)(*(torch.randn(8, 8) / 4 for _ in range(3)))
Path("launches.json").write_text(json.dumps(launches))
