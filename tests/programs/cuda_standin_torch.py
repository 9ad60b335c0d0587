"""Checks that PyTorch on the stand-in computes what the CPU does, without waiting, and in graphs too."""

import copy
import os

import torch
import torch.distributed as dist
import torch_cuda_standin as standin
from torch import nn


def raises(action):
    try:
        action()
    except RuntimeError as error:
        return str(error)
    return ""


def gradient(model, x):
    model(x).square().mean().backward()
    return model[0].weight.grad


torch.manual_seed(0)
on_cpu = nn.Sequential(nn.Conv1d(2, 4, 3), nn.TransformerEncoderLayer(4, 2, 8, dropout=0))
x = torch.randn(3, 2, 6)
model, given, side = copy.deepcopy(on_cpu).cuda(), x.cuda(), torch.cuda.Stream()

waits = standin.waits()
standin.close_gate()
computed = gradient(model, given)
standin.launch("scale_kernel", given, 2.0, given.numel())
assert standin.waits() == waits and not torch.cuda.current_stream().query()
with torch.cuda.stream(side):
    assert torch.equal(given.cpu(), x)
standin.open_gates()
assert torch.equal(computed.cpu(), gradient(on_cpu, x)) and torch.equal(given.cpu(), 2 * x)

graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    result = model(given)
for factor in (3, 4):
    given.copy_(factor * x)
    graph.replay()
    assert torch.equal(result.cpu(), on_cpu(factor * x))

os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
gathered, waits = torch.zeros_like(given), standin.waits()
standin.close_gate()
work = dist.all_gather_into_tensor(gathered, given, async_op=True)
assert work.wait() and not work.is_completed() and standin.waits() == waits
standin.open_gates()
assert torch.equal(gathered.cpu(), 4 * x)

assert torch.equal((given.to("cuda:1") + 1).cpu(), 4 * x + 1)
standin.close_gate()
beyond = given[torch.full([1], 3, device="cuda")]
standin.open_gates()
assert "CUDA_ERROR_ASSERT" in raises(beyond.cpu)
print("result kept")
