"""Each rank writes what its collectives gave to expectedRANK.npz. The ranks meet through a file."""

import os
import sys
import warnings

import eager_only  # noqa: F401
import numpy as np
import torch
import torch.distributed as dist
from torch import nn

RANK, SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
expected = {}
warnings.simplefilter("ignore", FutureWarning)


def expect(op, *tensors):
    for each in tensors:
        expected[f"{op} {len(expected)}"] = np.array(each.tolist(), np.float32)


def own(*shape):
    return torch.randn(2, *shape)[RANK].clone()


def collectives():
    x = own(4)
    dist.all_reduce(x, dist.ReduceOp.MAX)
    expect("c10d::allreduce_", x)
    work = dist.all_reduce(x := own(4), async_op=True)
    x.view(2, 2), own(3).cos()
    work.wait()
    expect("c10d::allreduce_", x)
    dist.all_reduce(x := own(4), async_op=True).get_future().wait()
    expect("c10d::allreduce_", x + 0)
    dist.broadcast(x := own(4), 1)
    expect("c10d::broadcast_", x)
    dist.all_gather(parts := [torch.empty(3), torch.empty(3)], own(3))
    expect("c10d::allgather_", *parts)
    dist.all_gather_into_tensor(x := torch.empty(6), own(3))
    expect("c10d::_allgather_base_", x)
    dist.reduce_scatter_tensor(x := torch.empty(3), own(6))
    expect("c10d::_reduce_scatter_base_", x)
    dist.all_to_all_single(x := torch.empty(4), own(4), [2, 2], [2, 2])
    expect("c10d::alltoall_base_", x)
    dist.barrier()
    for sender in (0, 1):
        (dist.send if sender == RANK else dist.recv)(x := own(2), 1 - RANK)
        expect("c10d::recv_", *[x] * (sender != RANK))
    functional = torch.ops._c10d_functional
    x = functional.wait_tensor(functional.all_reduce(own(4), "sum", dist.group.WORLD.group_name))
    expect("_c10d_functional::all_reduce", x)


def nan():
    x = torch.ones(3)
    for _ in range(3 * RANK):  # so it comes later in its own run than in the other rank's
        x = x + 1
    x = (x * (1 - 2 * RANK)).sqrt()
    dist.all_reduce(x)
    x.exp()


class Shard(nn.Module):
    """A linear layer that is split by its outputs (axis 0) or by its inputs (axis 1)."""

    def __init__(self, inputs, outputs, axis, fused=1):
        super().__init__()
        whole, self.axis, self.fault = nn.Linear(inputs, outputs), axis, None

        def own_part(values):
            return nn.Parameter(torch.cat([each.chunk(SIZE, axis)[RANK] for each in values.chunk(fused)]))

        self.weight, self.bias = own_part(whole.weight), whole.bias if axis else own_part(whole.bias)

    def forward(self, x):
        if SIZE == 1 or self.axis == 0:
            return nn.functional.linear(x, self.weight, self.bias)
        y = nn.functional.linear(x, self.weight)
        if self.fault != "missing":
            dist.all_reduce(y, dist.ReduceOp.AVG if self.fault == "average" else dist.ReduceOp.SUM)
        return y + self.bias


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = Shard(32, 96, 0, fused=3), Shard(32, 32, 1)
        self.norm, self.up, self.down = nn.LayerNorm(32), Shard(32, 48, 0), Shard(48, 32, 1)

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (-1, 8)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        x = x + self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(Block(), Block()), Shard(32, 20, 0)

    def forward(self, x):
        y = self.head(self.blocks(x))
        if SIZE > 1:
            dist.all_gather(parts := [torch.empty_like(y) for _ in range(SIZE)], y)
            y = torch.cat(parts, -1)
        return y.softmax(-1)


@torch.no_grad()
def models():
    """One step for each fault. A single process has none of them."""
    for fault in (None, "missing", "average", "column", "row", "shard"):
        torch.manual_seed(0)
        model = Model()
        block = model.blocks[1]
        block.out.fault = fault
        if RANK == 1 and fault in ("column", "row"):
            (block.up if fault == "column" else block.down).weight[3] *= 1.5
        if SIZE > 1 and fault == "shard":
            dist.broadcast(block.qkv.weight, 0), dist.broadcast(block.qkv.bias, 0)
        model(torch.randn(2, 5, 32))


if SIZE > 1:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=RANK, world_size=SIZE)
torch.manual_seed(0)
for case in sys.argv[1:]:
    globals()[case]()
np.savez(f"expected{RANK}.npz", **expected)
if SIZE > 1:
    dist.destroy_process_group()
