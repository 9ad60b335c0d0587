"""Prints, as JSON, the seconds that each round of some work takes. The weights are random.

usage: gpu_work.py (train | decode | meter) (cuda | cpu)

On a GPU the model is a Llama of 1.1 billion weights. On the CPU everything is small.
"""

import json
import sys
import time
from collections.abc import Callable

import torch

work, device = sys.argv[1:]
is_gpu = device == "cuda"
CALLS = 10
Times = dict[str, list[float]]


def llama() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    words, width, hidden, layers = (32000, 2048, 5632, 22) if is_gpu else (256, 128, 256, 2)
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": hidden}
    config = LlamaConfig(num_hidden_layers=layers, num_attention_heads=32, num_key_value_heads=4, **sizes)
    torch.set_default_dtype(torch.bfloat16)
    with torch.device(device):
        return LlamaForCausalLM(config)


def on_the_clock(function: Callable[[], object]) -> float:
    """Return the time until the device has finished it."""
    wait = torch.cuda.synchronize if is_gpu else lambda: None
    wait()
    start = time.perf_counter()
    function()
    wait()
    return time.perf_counter() - start


def on_the_device(function: Callable[[], object]) -> float:
    """Return the time of one call, without the host's share."""
    if not is_gpu:
        return on_the_clock(function)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda._sleep(100_000_000)  # the host queues all the calls meanwhile
    start.record()
    for _ in range(CALLS):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / CALLS


def train() -> Times:
    model, tokens = llama(), torch.randint(256, (4, 2048) if is_gpu else (1, 16), device=device)
    optimiser = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    return {"step": [on_the_clock(step) for _ in range(20 if is_gpu else 6)]}


@torch.no_grad()
def decode() -> Times:
    model = llama().eval()
    last = model(torch.arange(32, device=device)[None], use_cache=True)

    def step() -> None:
        nonlocal last
        last = model(last.logits[:, -1:].argmax(-1), past_key_values=last.past_key_values, use_cache=True)

    return {"step": [on_the_clock(step) for _ in range(128 if is_gpu else 8)]}


class Timer(torch.nn.Module):
    """A module, so that its operators are recorded as a model's are."""

    def forward(self, x: torch.Tensor) -> tuple[float, float]:
        x.neg_()  # a step's first operator also has the model's input recorded
        return on_the_device(x.neg_), on_the_device(x.sum)


def meter() -> Times:
    times, timer = {}, Timer()
    for name in ("bfloat16", "float32"):
        dtype = getattr(torch, name)
        x = torch.randn((1 << 30 if is_gpu else 1 << 25) // dtype.itemsize, dtype=dtype, device=device)
        times[f"{name} neg"], times[f"{name} sum"] = map(list, zip(*(timer(x) for _ in range(8))))
    return times


torch.manual_seed(0)
print(json.dumps({"train": train, "decode": decode, "meter": meter}[work]()))
