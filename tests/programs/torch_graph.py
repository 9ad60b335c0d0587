"""Programs that know their own graph. Each case adds to expected.json what a recording must say."""

import json
import random
import sys
import threading

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ACTIONS = "zero new new slice slice slice t select alias add_ add_ add_ out copy_ free"
expected = {}


def begin(name):
    """Marks where a case starts."""
    torch.full((1,), float(len(expected)), dtype=torch.float16).lgamma_()
    expected[name] = []
    return expected[name]


def plain(value):
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, float) and not np.isfinite(value):
        return str(value)
    return (
        value
        if value is None or isinstance(value, (bool, int, float, str))
        else str(value).removeprefix("torch.")
    )


class Witness(TorchDispatchMode):
    """In inference mode, a dispatch mode is given the very operators that the program calls."""

    def __init__(self, calls, model):
        super().__init__()
        self.calls, self.made, self.alive = calls, {}, []
        self.names = {id(each): name for name, each in [*model.named_parameters(), *model.named_buffers()]}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is torch.ops.aten.detach.default:  # the mode's own, on a tensor that Python has seen
            self.alive.append(result := function(*args))
            self.made[id(result)] = self.made.get(id(args[0]))
            return result
        declared = function._schema.arguments
        given = {each.name: each.default_value for each in declared if each.has_default_value()}
        given.update(zip((each.name for each in declared), args), **kwargs or {})
        inputs, arguments = {}, {}
        for name, value in given.items():
            items = value if isinstance(value, (list, tuple)) else [value]
            if not any(isinstance(each, torch.Tensor) for each in items):
                arguments[name] = plain(value)
            for n, each in enumerate(items):
                if isinstance(each, torch.Tensor):
                    inputs[f"{name}[{n}]" if items is value else name] = self.names.get(
                        id(each), self.made.get(id(each))
                    )
        result = function(*args, **kwargs or {})
        for slot, each in enumerate(tree_leaves(result)):
            self.made[id(each)] = [len(self.calls), slot]
            self.alive.append(each)
        op = function.__name__.removesuffix(".default")
        self.calls.append({"op": op, "arguments": arguments, "inputs": inputs})
        return result


def real_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, rms_norm_eps=3e-5, **sizes)
    model, tokens = LlamaForCausalLM(config).eval(), torch.tensor([[3, 1, 4, 1, 5]])
    with torch.inference_mode():
        with Witness(calls := [], model):
            model(tokens)
        begin("real_model").extend(calls)
        np.save("logits.npy", model(tokens).logits.numpy())


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=(2, 1), padding=1, dilation=(1, 2), groups=2)
        self.norms = nn.ModuleList([nn.BatchNorm2d(4, eps=1e-3), nn.GroupNorm(2, 4, eps=0.25)])
        self.head, self.drop = nn.Linear(4, 3), nn.Dropout(0.25)

    def forward(self, x):
        x = self.conv(F.pad(x, (1, 2), value=-1.5))
        x = F.leaky_relu(self.norms[1](self.norms[0](x)), 0.125)
        x = F.interpolate(F.avg_pool2d(x, 2, divisor_override=3), scale_factor=(1.5, 2.0), mode="bilinear")
        x = torch.einsum("nchw->nwc", x[:, :, 1:, ::2].clamp(min=-0.5)).div(0.3, rounding_mode="floor")
        x = F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.7)
        logits = self.head(self.drop(F.gelu(x, approximate="tanh").std(1, correction=0)))
        return {"logits": logits, "more": (logits.to(torch.float64).roll(-1, 1), None)}


def layers():
    model, x = Layers().eval(), torch.randn(2, 2, 8, 8)
    with torch.inference_mode():
        with Witness(calls := [], model):
            model(x)
        begin("layers").extend(calls)
        model(x)


def training():
    begin("training")
    model, x = Layers(), torch.randn(2, 2, 8, 8)
    optimiser = torch.optim.SGD(model.head.parameters(), 0.1)
    model.norms.eval()
    for step in range(10):
        result = model(x + step)
        expected["training"].append([result["logits"].tolist(), result["more"][0].tolist()])
        if step == 4:
            result["logits"].sum().backward()
            optimiser.step()
    np.save("conv.npy", model.conv.weight.detach().numpy())
    print(result["logits"], f"{result['logits'].max():.2f}", file=sys.stderr)


class Tracked:
    """A tensor, beside a NumPy array with the same strides that says which call last wrote each element."""

    def __init__(self, tensor, writers, call):
        self.tensor, self.writers, self.call = tensor, writers, call


def random_program(rng, calls, length):
    live = []

    def called(op, inputs):
        # A tensor's own record stands for whatever was written before it.
        calls.append(
            [
                op,
                [
                    sorted({max(int(w), each.call) for w in each.writers.flat}, reverse=True)
                    for each in inputs
                ],
            ]
        )
        return len(calls) - 1

    def new(op, inputs, tensor):
        call = called(op, inputs)
        live.append(Tracked(tensor, np.full(tensor.shape, call), call))

    def view(op, source, tensor, writers):
        live.append(Tracked(tensor, writers, called(op, [source])))

    def wrote(op, inputs, target):
        target.call = called(op, inputs)
        target.writers[...] = target.call

    for _ in range(length):
        action = rng.choice(ACTIONS.split())
        a = rng.choice(live) if live else None
        others = [
            each
            for each in live
            if each.tensor.shape == a.tensor.shape and not np.may_share_memory(each.writers, a.writers)
        ]
        if action == "zero" or a is None:  # equal values everywhere, so that contents cannot give edges away
            new("zeros", [], torch.zeros(4, 4))
        elif action == "new":
            new("clone", [a], a.tensor.clone(memory_format=torch.contiguous_format))
        elif action == "slice":
            axis = rng.randrange(a.tensor.ndim)
            start, step = rng.randrange(a.tensor.shape[axis]), rng.choice((1, 2))
            part = torch.ops.aten.slice(a.tensor, axis, start, None, step)
            view("slice.Tensor", a, part, a.writers[(slice(None),) * axis + (slice(start, None, step),)])
        elif action == "t":
            view("t", a, a.tensor.t(), a.writers.T)
        elif action == "select" and a.tensor.ndim == 2:
            view("select.int", a, a.tensor.select(1, -1), a.writers[:, -1])
        elif action == "alias":
            view("detach", a, a.tensor.detach(), a.writers)
        elif action == "add_":
            a.tensor.mul_(2) if (doubles := rng.random() < 0.5) else a.tensor.add_(1)
            wrote("mul_.Tensor" if doubles else "add_.Tensor", [a], a)
        elif action == "out" and others:
            torch.neg((b := rng.choice(others)).tensor, out=a.tensor)
            wrote("neg.out", [b, a], a)
        elif action == "copy_" and others:
            a.tensor.copy_((b := rng.choice(others)).tensor)
            wrote("copy_", [a, b], a)
        elif action == "free" or len(live) > 8:
            live.remove(a)


def random_programs():
    calls = begin("random_programs")
    for seed in range(int(sys.argv[-1]) if sys.argv[-1].isdigit() else 12):
        random_program(random.Random(seed), calls, 60)


def odd_memory():
    @torch.library.custom_op("my::scale", mutates_args=("target",))
    def scale(target: torch.Tensor, factor: float, mode: str) -> torch.Tensor:
        target.mul_(factor)
        return torch.zeros(1)

    begin("odd_memory")
    x = torch.arange(4.0).exp()
    scale(x, 7.0, "twice")
    x.sin()
    x.numpy()[2] = 5
    x.cos()
    filled = torch.empty(4, 6)
    filled.numpy()[:] = 7
    filled[1:].erf()
    torch.ones(4, 6).resize_(6, 4).t()
    rows, picked = torch.empty(4, 2), torch.tensor([True, False, True, False])
    rows[picked] = torch.ones(2, 2)
    rows[~picked] = torch.zeros(2, 2)
    cache = torch.zeros(2, 4, 3)
    for position in range(3):
        cache[:, position] = x[:3].tan()
    cache[:, :2].atan()
    thread = threading.Thread(target=x.sqrt_)
    thread.start()
    thread.join()
    x.sinh()


torch.manual_seed(0)
torch.set_num_threads(1)
for case in sys.argv[1:]:
    if not case.isdigit():
        globals()[case]()
with open("expected.json", "w") as file:
    json.dump(expected, file)
