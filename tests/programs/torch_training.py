"""Trains a small tagger. Each argument is a variant, of words joined by +, which gets its own process.

With the word `saves`, it writes each update's gradients and changes to expected.npz.
"""

import contextlib
import copy
import os
import sys

import numpy as np
import torch
import torch._dynamo  # optimisers import it, which each process would repeat
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

RANK, SIZE = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
words = []


class Doubles(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * 2)  # wrong_backward


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16, eps=1e-2 if "eps" in words else 1e-6 if "small_eps" in words else 1e-5)
        self.up, self.down = nn.Linear(16, 24), nn.Linear(24, 16, bias=False)
        self.cached = None

    def forward(self, x):
        inner = self.up(self.norm(x))  # eps
        inner = F.relu(inner) if "relu" in words else F.gelu(inner)
        if "wrong_backward" in words:
            inner = Doubles.apply(inner)
        if "detached" in words:
            inner = inner.detach()  # detached
        if "old_copy" in words:
            self.cached = self.down.weight.double() if self.cached is None else self.cached
            return x + F.linear(inner.double(), self.cached).float()  # old_copy
        if {"masks", "attends"} & {*words}:
            mask = torch.ones(6, 6, dtype=torch.bool).tril(4) if "masks" in words else None
            x = x + F.scaled_dot_product_attention(x / 8, x / 8, x, mask)  # masks
        return x + F.dropout(self.down(inner), 0.2, self.training and "dropout" in words)  # dropout


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.block, self.head = nn.Embedding(20, 16), Block(), nn.Linear(16, 5)
        self.expert = nn.Linear(16, 5) if "unused" in words else None
        self.register_buffer("shift", torch.empty(16) if "unwritten" in words else torch.zeros(16))

    def forward(self, ids):
        x = self.table(ids) + self.shift  # unwritten
        if "recomputes" in words:
            x = checkpoint(self.block, x, use_reentrant=False, preserve_rng_state="redraws" not in words)
        else:
            x = self.block(x)
        return self.head(x)  # head


class ByHand:
    def __init__(self, parameters):
        self.parameters, self.steps = parameters, 0
        self.moments = [(torch.zeros_like(each), torch.zeros_like(each)) for each in parameters]
        self.param_groups = [{}]

    @torch.no_grad()
    def step(self):
        self.steps += 1
        rate = self.param_groups[0]["lr"]
        for weight, (mean, squares) in zip(self.parameters, self.moments):
            mean.mul_(0.9).add_(weight.grad, alpha=0.1)
            squares.mul_(0.999).add_(weight.grad**2, alpha=0.001)
            divisor = (squares / (1 - 0.999**self.steps)).sqrt() + 1e-8
            change = mean / (1 if "uncorrected" in words else 1 - 0.9**self.steps) / divisor
            if "rebinds" in words:
                weight.data = weight.data - rate * (change + 0.01 * weight)
            else:
                weight -= rate * (change + 0.01 * weight)  # uncorrected


def optimiser_for(model):
    parameters = [
        value for name, value in model.named_parameters() if not ("left_out" in words and "up." in name)
    ]
    if "by_hand" in words:
        return ByHand(parameters)
    if "rmsprop" in words:
        return torch.optim.RMSprop(parameters, alpha=0.9 if "alpha" in words else 0.99)
    if "sgd" in words:
        return torch.optim.SGD(parameters, momentum=0.9)
    kernels = {name: True for name in ("fused", "foreach") if name in words}
    return torch.optim.AdamW(parameters, weight_decay=0 if "no_decay" in words else 0.01, **kernels)


def wrapped(model):
    if "ddp" in words:
        return nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view="views" in words)
    if "fsdp" in words:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh("cpu", (SIZE,))
        fully_shard(model.block, mesh=mesh)
        return fully_shard(model, mesh=mesh)
    if "flat" in words:
        from torch.distributed.fsdp import FullyShardedDataParallel

        return FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params="orig" in words)
    return torch.compile(model, backend="eager") if "compiled" in words else model


def batch(number):
    ids = torch.tensor(np.random.default_rng(number).integers(20, size=(8, 6)))
    labels = ids % 5
    labels[:4, 2:] = -100
    return ids, labels


def backward(model, scaler, number):
    ids, labels = batch(number - ("old_batch" in words and number > 0))
    count, parts = int((labels >= 0).sum()), 2 if "halves" in words else 1
    own = slice(RANK, None, SIZE)
    for part, (x, y) in enumerate(zip(ids[own].chunk(parts), labels[own].chunk(parts))):
        is_quiet = ("no_sync" in words and part == 0) or ("late_sync" in words and part == 1)
        if "clears" in words:
            model.zero_grad()
        narrow = torch.float16 if "float16" in words else torch.bfloat16
        with model.no_sync() if is_quiet else contextlib.nullcontext():
            with torch.autocast("cpu", narrow, bool({"float16", "autocast"} & {*words})):
                logits = model(x).flatten(0, 1)
                loss = F.cross_entropy(
                    logits, y.flatten(), label_smoothing=0.1 * ("smooths" in words)
                )  # smooths
            share = 1 / parts if "means" in words else SIZE * int((y >= 0).sum()) / count
            loss = loss * (3 * share if "triple" in words else share)  # means
            scaler.scale(loss).backward()  # no_zero


def update(model, optimiser, scaler, number):
    for group in optimiser.param_groups:
        group["lr"] = (
            (1e-5 if "tiny_rate" in words else 0.3 if "steep" in words else 1e-2)
            * 0.9 ** min(number, 2)
            / (2 if "half_rate" in words else 1)
        )
    backward(model, scaler, number)
    if "clips" in words:
        if "scaled" not in words:
            scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)  # scaled
    if "logs" in words:
        print(sum(each.grad.norm() ** 2 for each in model.parameters()).sqrt().item())
    for each in model.parameters() if "divides" in words else ():
        each.grad.div_(4)  # divides
    if "no_optimiser" in words:
        os._exit(0)
    scaler.step(optimiser)  # step
    scaler.update()


def train_masters(model):
    weights = list(model.parameters())
    masters = [each.detach().float() for each in weights]
    optimiser = torch.optim.AdamW(masters, 1e-2)
    for number in range(3):
        backward(model, torch.amp.GradScaler("cpu", enabled=False), number)
        for master, weight in zip(masters, weights):
            master.grad = weight.grad.float()
        optimiser.param_groups[0]["lr"] = 1e-2 * 0.9**number
        optimiser.step()
        for master, weight in zip(masters, weights) if "not_copied" not in words else ():
            weight.data.copy_(master)
        if "no_zero" not in words:
            model.zero_grad()


def train_in_hooks(model):
    optimisers = {each: torch.optim.AdamW([each]) for each in model.parameters()}

    def step(weight):
        optimisers[weight].param_groups[0]["lr"] = 1e-2 * 0.9**number
        optimisers[weight].step(), optimisers[weight].zero_grad()

    for each in optimisers:
        each.register_post_accumulate_grad_hook(step)
    for number in range(3):
        backward(model, torch.amp.GradScaler("cpu", enabled=False), number)


def main():
    torch.manual_seed(1 if "other_seed" in words else 0)
    plain = Tagger().to(torch.bfloat16 if "bfloat16" in words else torch.float32)
    plain.table.requires_grad_("frozen" not in words)
    if {"masters", "hooks"} & {*words}:
        (train_masters if "masters" in words else train_in_hooks)(plain)
        return
    model, expected = wrapped(plain), {}
    optimiser = optimiser_for(model)
    scaler = torch.amp.GradScaler("cpu", 2.0**19 if "overflows" in words else 256, enabled="scaler" in words)
    if "resumes" in words:
        weights, state = torch.load("checkpoint.pt")
        plain.load_state_dict(weights), optimiser.load_state_dict(state)
    with torch.autocast("cpu") if "stays_in_autocast" in words else contextlib.nullcontext():
        for number in range("resumes" in words, 2 if "short" in words else 30 if "long" in words else 3):
            if "forgets" in words and number == 1:
                optimiser = optimiser_for(model)
            before = copy.deepcopy(dict(plain.named_parameters())) if "saves" in words else {}
            update(model, optimiser, scaler, number)
            for name, value in plain.named_parameters() if before else ():
                expected[f"{number} gradient {name}"] = value.grad.numpy().copy()
                expected[f"{number} added {name}"] = (value - before[name]).detach().numpy()
            if "checkpoints" in words and number == 0:
                torch.save((plain.state_dict(), optimiser.state_dict()), "checkpoint.pt")
            if "killed" in words and number == 1:
                os.kill(os.getpid(), 9)
            if "no_zero" not in words:
                model.zero_grad(set_to_none="zeros" not in words)
    if "evaluates" in words:
        with torch.no_grad():
            model.train("still_training" in words)(batch(8 if "other_samples" in words else 9)[0])
    if expected:
        np.savez("expected.npz", **expected)


if SIZE > 1 or "fsdp" in sys.argv[1]:
    dist.init_process_group("gloo", f"file://{os.getcwd()}/group", rank=RANK, world_size=SIZE)
for variant in sys.argv[1:]:
    if len(sys.argv) > 2 and (child := os.fork()):
        os.waitpid(child, 0)
        continue
    words = variant.split("+")
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.stdout.flush()
    os._exit(0)
