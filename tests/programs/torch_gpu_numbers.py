"""torch_gpu_numbers.py [gpu] [wrong|scanned|adam]: trains a small model, as a GPU or the CPU would."""

import sys

import cuda_numbers
import eager_only  # noqa: F401
import torch
import torch.nn.functional as F
from torch import nn

if "gpu" in sys.argv:
    cuda_numbers.use_tf32(for_products=True, is_truncated="wrong" in sys.argv)
    cuda_numbers.use_fused_attention("efficient", 1.05 if "wrong" in sys.argv else 1.0)
    cuda_numbers.use_cudnn()
    cuda_numbers.use_atomics(seed=1)
    cuda_numbers.use_other_orders()
    cuda_numbers.use_float32_betas()
torch.manual_seed(0)

if "scanned" in sys.argv:  # as compiled code calls it
    query = torch.randn(1, 1, 2, 8, requires_grad=True)
    for _ in range(3):
        torch.ops.aten._scaled_dot_product_efficient_attention(query, query, query, None, True)[
            0
        ].exp().sum().backward()
    sys.exit()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16, 1e-3 if "wrong" in sys.argv else 1e-5)
        self.rms, self.qkv, self.head = nn.RMSNorm(16, 1e-6), nn.Linear(16, 48), nn.Linear(16, 5)
        self.register_buffer("groups", torch.arange(25) % 3)

    def forward(self, x):
        x = F.max_pool2d(self.norm(self.conv(x)).relu(), 2).flatten(2).mT
        query, key, value = self.qkv(self.rms(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        order = self.groups.argsort()
        return self.head(x.new_zeros(4, 3, 16).index_add(1, self.groups[order], x[:, order]).mean(1))


net, pictures = Net(), torch.randn(4, 3, 12, 12)
pictures = pictures.to("cpu", copy="gpu" in sys.argv)
optimiser = torch.optim.SGD(net.parameters(), 0.01, foreach="gpu" in sys.argv)
if "adam" in sys.argv:
    optimiser = torch.optim.AdamW(net.parameters(), fused=True)
for _ in range(2):
    F.cross_entropy(net(pictures), torch.arange(4)).backward()
    optimiser.step()
    optimiser.zero_grad()
