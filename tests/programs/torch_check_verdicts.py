"""A training step that draws random numbers, and a program with each kind of trouble."""

import sys

import eager_only  # noqa: F401
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
library = torch.library.Library("own", "DEF")
library.define("twice(Tensor x) -> Tensor")
library.impl("twice", lambda x: x * 2, "CPU")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(8, 2, 16, 0.2) for _ in range(2)))

    def forward(self, x):
        x = F.alpha_dropout(F.dropout1d(self.layers(x), 0.3), 0.1, training=True)
        x = torch.native_dropout(F.dropout(x.relu().clone(), 0.4, inplace=True), 0.2, True)[0]
        x = x + torch.from_numpy(x.detach().sin().numpy() * 2)  # no edge leads on from the sine
        torch.ops.own.twice(x.detach().exp())  # unused
        return x.mean(1).masked_fill(torch.arange(8) == 7, -torch.inf)


def training():
    net = Net()
    optimizer = torch.optim.AdamW(net.parameters(), foreach=True)
    logits = net(torch.randn(6, 5, 8))
    nn.CrossEntropyLoss()(logits, torch.randint(7, [6])).backward()
    optimizer.step()
    torch.multinomial(logits.softmax(1), 1)
    x, y = torch.randn(6, 8), torch.rand(6, 8)
    for loss in (F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits):
        loss(x, y)
    F.binary_cross_entropy(x.sigmoid(), y)
    F.kl_div(x, y, reduction="batchmean")
    F.ctc_loss(x.log_softmax(1), torch.tensor([1, 2]), (6,), (2,))


def trouble():
    large = torch.linspace(1, 100, 8).exp()  # overflows
    x = large - large  # makes NaN
    nn.Sequential(nn.Tanh(), nn.Linear(8, 3))(x)
    torch.ops.own.twice(torch.ones(2))  # custom
    sys.exit(3)


globals()[sys.argv[1]]()
print("result", sys.argv[1])
