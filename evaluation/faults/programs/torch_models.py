"""Runs torch models, healthy and with planted faults: torch_models.py SEED healthy|all

Each scenario lies between two calls of torch.eye, and is described in scenarios.json.
"""

import contextlib
import copy
import json
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24)
        self.conv2, self.norm2 = nn.Conv2d(24, 24, 3, padding=1), nn.BatchNorm2d(24)

    def forward(self, x):
        return torch.relu(self.norm2(self.conv2(torch.relu(self.norm1(self.conv1(x))))) + x)


class Cnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.blocks = nn.Conv2d(3, 24, 3, padding=1), nn.Sequential(Block(), Block())
        self.head = nn.Linear(24, 10)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3))).softmax(-1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(64), nn.LayerNorm(64)
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)
        self.register_buffer("mask", torch.full((24, 24), -torch.inf).triu(1))
        self.approximate, self.divisor, self.is_fused = "none", 4.0, False

    def forward(self, x):
        query, key, value = self.qkv(self.norm1(x)).view(2, 24, 3, 4, 16).permute(2, 0, 3, 1, 4).unbind()
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = (query @ key.transpose(2, 3) / self.divisor + self.mask).softmax(-1) @ value
        x = x + self.out(mixed.transpose(1, 2).reshape(2, 24, 64))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate=self.approximate))


def values(tensor):
    return tensor.detach().numpy()


def randomised(model):
    """NumPy draws the same weights under every ISA, which torch does not."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith("mask"):
            array = values(tensor)
            if array.ndim > 1:
                array[...] = rng.normal(size=array.shape) * (1.5 / array[0].size) ** 0.5
            elif name.endswith(("weight", "var")):
                array[...] = rng.uniform(0.7, 1.3, array.shape)
            else:
                array[...] = rng.normal(size=array.shape) / 4
    return model.eval()


@contextlib.contextmanager
def scenario(label, model, kind="healthy", culprit=None, causes=(), cast=None):
    """The block changes a copy of the model or its input. `culprit` is an operator and which use of it."""
    net, given = copy.deepcopy(MODELS[model]), INPUTS[model].copy()
    yield net, given
    x = torch.from_numpy(given)
    if cast == "whole":
        net, x = net.bfloat16(), x.bfloat16()
    torch.eye(1)
    with torch.autocast("cpu", torch.bfloat16, enabled=cast == "auto"):
        net(x)
    torch.eye(1)
    SCENARIOS.append({"label": label, "model": model, "kind": kind, "culprit": culprit, "causes": causes})


def healthy_variants():
    for model in MODELS:
        for cast in ("whole", "auto"):
            with scenario(f"bfloat16, {cast}", model, cast=cast):
                pass
    with scenario("fused attention", "transformer") as (net, _):
        for layer in net:
            layer.is_fused = True
    with scenario("channels last", "cnn") as (net, _):
        net.to(memory_format=torch.channels_last)


def cnn_faults(cast):
    n = int(rng.integers(2))

    def fault(label, kind, culprit, *causes):
        return scenario(f"{label}, {'bfloat16' if cast else 'float32'}", "cnn", kind, culprit, causes, cast)

    with fault("BGR", "preprocessing", ("input", 0), "channel-order") as (_, image):
        image[...] = image[:, ::-1].copy()
    with fault("no mean", "preprocessing", ("input", 0), "scale") as (_, image):
        image += np.float32([0.485, 0.456, 0.406])[:, None, None]
    with fault("weights read as OIWH", "layout", ("conv2d", 1 + 2 * n)) as (net, _):
        weight = values(net.blocks[n].conv1.weight)
        weight[...] = weight.swapaxes(2, 3).copy()
    with fault("last filter unwritten", "stale memory", ("conv2d", 2 + 2 * n), "zeroed") as (net, _):
        values(net.blocks[n].conv2.weight)[-1] = values(net.blocks[n].conv2.bias)[-1] = 0
    with fault("negative variance", "undefined maths", ("batch_norm", 2 * n), "nonfinite") as (net, _):
        values(net.blocks[n].norm1.running_var)[7] = -0.5
    with fault("mean not loaded", "fusion", ("batch_norm", 1 + 2 * n), "scale") as (net, _):
        values(net.blocks[n].norm2.running_mean)[...] = 0


def transformer_faults(cast):
    n = int(rng.integers(2))

    def fault(label, kind, culprit, *causes):
        return scenario(
            f"{label}, {'bfloat16' if cast else 'float32'}", "transformer", kind, culprit, causes, cast
        )

    with fault("fully masked row", "undefined maths", ("add", 3 * n), "nonfinite") as (net, _):
        values(net[n].mask)[5] = -np.inf
    with fault("wrong head size", "one kernel", ("div", n), "scale") as (net, _):
        net[n].divisor = 8.0
    with fault("transposed weights", "layout", ("linear", 1 + 4 * n)) as (net, _):
        values(net[n].out.weight)[...] = values(net[n].out.weight).T.copy()
    with fault("one wrong bias", "one kernel", ("linear", 2 + 4 * n), "localized") as (net, _):
        values(net[n].up.bias)[-1] += 2
    if not cast:
        with fault("tanh GELU", "one kernel", ("gelu", n), "precision") as (net, _):
            net[n].approximate = "tanh"
        with fault("epsilon 1e-3", "narrow types", ("layer_norm", 1 + 2 * n), "precision", "scale") as (
            net,
            _,
        ):
            net[n].norm2.eps = 1e-3
        with fault("stray float16", "narrow types", ("to", 0), "precision") as (net, _):
            net[n].up.register_forward_hook(lambda module, given, out: out.half().float())


seed, extent = int(sys.argv[1]), sys.argv[2]
rng = np.random.default_rng(seed)
torch.set_grad_enabled(False)
MODELS = {"cnn": randomised(Cnn()), "transformer": randomised(nn.Sequential(Layer(), Layer()))}
INPUTS = {
    "cnn": rng.standard_normal((2, 3, 20, 20), "f4"),
    "transformer": rng.standard_normal((2, 24, 64), "f4"),
}
SCENARIOS = []
for name in MODELS:
    with scenario("float32", name):
        pass
if extent == "all":
    healthy_variants()
    for cast in (None, "whole"):
        cnn_faults(cast)
        transformer_faults(cast)
with open("scenarios.json", "w") as file:
    json.dump(SCENARIOS, file)
