"""Bugs of PyTorch's own CPU operators."""

import driver
import torch
from torch import nn

torch.manual_seed(0)


def inference(net, *inputs):
    net.eval()
    return torch.no_grad()(lambda: net(*inputs).float().numpy())


def fused_sgd(bad):
    net = nn.Sequential(nn.Linear(20, 30), nn.Tanh(), nn.Linear(30, 5)).bfloat16()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1, fused=bad)
    x, labels = torch.randn(16, 20).bfloat16(), torch.randint(5, [16])

    def train():
        for _ in range(4):
            optimizer.zero_grad()
            logits = net(x)
            nn.functional.cross_entropy(logits, labels).backward()
            optimizer.step()
        return logits.detach().float().numpy()

    return train


def video_pool(bad):
    kind = torch.bfloat16 if bad else torch.float32
    layers = [
        nn.Conv3d(3, 4, 1),
        nn.Sigmoid(),
        nn.AdaptiveAvgPool3d((2, 1, 1)),
        nn.Flatten(),
        nn.Linear(8, 5),
    ]
    return inference(nn.Sequential(*layers).to(kind), torch.randn(2, 3, 8, 16, 16).to(kind))


def attention_bias(bad):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(6, 16), nn.Linear(16, 3)
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

        def forward(self, x, bias):
            return self.head(self.layer(self.embed(x), bias))

    torch.backends.mha.set_fastpath_enabled(bad)
    return inference(Net(), torch.randn(2, 5, 6), torch.randn(5, 5))


def masked_head(bad):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head = nn.Linear(6, 12), nn.Linear(12, 3)
            self.attention = nn.MultiheadAttention(12, 3, batch_first=True)

        def forward(self, x, mask):
            x = self.embed(x)
            return self.head(self.attention(x, x, x, attn_mask=mask, need_weights=bad)[0])

    mask = torch.zeros(3, 5, 5, dtype=torch.bool)
    mask[2] = True
    return inference(Net(), torch.randn(1, 5, 6), mask)


def forward_algorithm(bad):
    """A left-to-right hidden Markov model, whose later states start out impossible."""
    emit = nn.Sequential(nn.Linear(6, 4), nn.LogSoftmax(-1))
    x, impossible = torch.randn(5, 6), -torch.inf if bad else -1e30

    def gradient():
        paths = torch.tensor([0, impossible, impossible, impossible])
        for scores in emit(x):
            paths = torch.logaddexp(paths, nn.functional.pad(paths[:-1], (1, 0), value=impossible)) + scores
        paths[-1].backward()
        return emit[0].weight.grad.numpy()

    return gradient


def half_times_scalar(bad):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.norm, self.head = nn.Linear(8, 16), nn.LayerNorm(16), nn.Linear(16, 3)
            self.gain = torch.tensor(65536.0)

        def forward(self, x):
            x = self.embed(x) / 100
            return self.head(self.norm(self.gain * x if bad else x * self.gain))

    return inference(Net().half(), torch.randn(4, 8).half())


if __name__ == "__main__":
    driver.main(globals())
