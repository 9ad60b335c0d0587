"""torch_cuda_ranks.py cpu|cuda: one of two ranks that train with DDP, over gloo or the stand-in for NCCL."""

import os
import sys

import torch
import torch_cuda_standin as standin
from torch import distributed, nn

device, rank = sys.argv[1], int(os.environ["RANK"])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
backend = "nccl" if device == "cuda" else "gloo"
distributed.init_process_group(backend, f"file://{os.getcwd()}/{backend}", rank=rank, world_size=2)
torch.manual_seed(0)
net = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(8, 40), nn.Tanh(), nn.Linear(40, 4)).to(device)
)
optimiser, batches = torch.optim.SGD(net.parameters(), 0.1), torch.randn(3, 2, 6, 8).to(device)
for batch in batches:
    waits = standin.waits(this_thread=True)
    loss = net(batch[rank]).square().mean()
    loss.backward()
    optimiser.step()
    optimiser.zero_grad()
    total, both = loss.detach().clone(), torch.empty(2, device=device)
    distributed.all_reduce(total)
    work = distributed.all_gather_into_tensor(both, loss.detach().view(1), async_op=True)
    both.view(2, 1)
    work.wait()
waits = standin.waits(this_thread=True) - waits
numbers = waits, total.item(), *both.tolist()
if rank == 0:
    print("result", *numbers)
distributed.destroy_process_group()
