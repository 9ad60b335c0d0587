"""`healthy` trains small layers in three types. `faulty` calls operators that torch 2.13 gets wrong."""

import sys

import eager_only  # noqa: F401
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
torch.set_num_threads(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.mix, self.last = nn.Linear(16, 48), nn.RMSNorm(16)

    def forward(self, x, labels):
        x = F.max_pool2d(F.silu(self.norm(self.conv(x))), 2).flatten(2)
        query, key, value = self.mix(F.layer_norm(x, [16])).view(2, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        x = F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)
        x = torch.cat([F.gelu(self.last(x)), x[:, [1, 0]].clamp(max=float("inf"))], 1)
        return F.cross_entropy(x.mean(1), labels)


def healthy():
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        net = Net().to(dtype)
        net(torch.randn(2, 3, 8, 8).to(dtype), torch.tensor([3, 5])).backward()
    torch.optim.SGD(net.parameters(), 0.5, foreach=True).step()
    terms = torch.randn(4000)
    torch.cat([terms, -terms.flip(0)]).sum()
    F.layer_norm(torch.randn(4, 512) + 3000, [512])
    F.interpolate(torch.randn(1, 1, 30, 470), (22, 224), mode="bilinear", antialias=True)  # positions round
    F.interpolate(torch.randn(1, 1, 1, 45), (1, 129))  # float64 takes another pixel
    F.log_softmax(torch.tensor([7.0, 0.0], dtype=torch.bfloat16), 0)  # its sum is kept in bfloat16
    torch.add(torch.full([3], 0.1) == 0.1, 1, out=torch.empty(0))
    torch.tensor([-torch.inf, 1.0]).clamp(min=torch.finfo().min)  # the lowest float is still a limit
    x = torch.linspace(-6, 6, 4096, requires_grad=True)
    F.gelu(x, approximate="tanh").backward(torch.where(x < -4.5, 100.0, 1.0))  # large where the slope is 0
    F.dropout(F.dropout(terms, 0.5, training=False), 0.0)
    F.gelu(torch.linspace(-5, -2, 50000))  # x magnifies the error of 1 + erf(x)
    grid = torch.logspace(-4, -0.3, 1024).view(1, 16, 32, 2).bfloat16()  # adding 1 rounds the small ones away
    F.grid_sample(torch.arange(-4.0, 5).expand(1, 1, 9, 9).bfloat16(), grid, align_corners=True)
    F.embedding_bag(torch.tensor([1, 2, 0]), torch.randn(3, 4), torch.tensor([0, 2]), mode="sum")
    codes = torch.randint(-63, 64, (32, 32), dtype=torch.int8)
    torch._int_mm(codes, codes)
    torch._weight_int8pack_mm(torch.randn(2, 32), codes, torch.rand(32))


def faulty():
    x = torch.randn(1, 2, 8, 8).transpose(2, 3)
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(x, x, x)  # strides
    x = (torch.rand(1, 4, 32, 32) + 50).contiguous(memory_format=torch.channels_last)
    F.group_norm(x, 2)  # cancellation
    ones = torch.ones(2000, dtype=torch.bfloat16)
    ones.new_zeros(1).index_add_(0, torch.zeros(2000, dtype=torch.long), ones)  # accumulator
    x = torch.randn(4, 100) + 500
    x.square().mean(1) - x.mean(1).square()  # one-pass variance
    torch.quantize_per_tensor(
        torch.linspace(-1, 1, 9), 0.1, 128, torch.quint8
    ).relu()  # not that of its codes
    F.pdist(torch.randn(6, 5).div(3).requires_grad_(), float("inf")).sum().backward()  # needs its own type
    library = torch.library.Library("own", "DEF")
    library.define("twice(Tensor x) -> Tensor")
    library.impl("twice", lambda x: x * 2, "CPU")
    torch.ops.own.twice(x)


globals()[sys.argv[1]]()
print("result", sys.argv[1])
