"""Prints the time of each step of SmolLM2-135M. The weights are random.

usage: transformer_step.py (bare | training | debugmode | msprobe) ROUNDS TOKENS
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
tool, rounds, length = sys.argv[1:]
torch.set_num_threads(1)
with torch.device("meta"):
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=30, tie_word_embeddings=True, **SIZES)
    model = LlamaForCausalLM(config).eval()
model.to_empty(device="cpu").tie_weights()
with torch.no_grad():
    some = torch.randn(576 * 64) * 0.03
    for weight in [*model.parameters(), *model.buffers()]:
        weight.view(-1, min(weight.numel(), len(some))).copy_(some[: weight.numel()])
if tool == "msprobe":
    from msprobe.pytorch import PrecisionDebugger

    settings = {"task": "statistics", "dump_path": "msprobe", "level": "L1", "statistics": {}}
    Path("msprobe.json").write_text(json.dumps(settings))
    probe = PrecisionDebugger(config_path="msprobe.json")


@contextlib.contextmanager
def watched() -> Iterator[None]:
    if tool == "debugmode":
        from torch.utils._debug_mode import DebugMode

        with DebugMode(), DebugMode.log_tensor_hashes():
            yield
    elif tool == "msprobe":
        probe.start(model)
        yield
        probe.stop()
        probe.step()
    else:
        yield


def train(tokens: torch.Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimiser.step()
    optimiser.zero_grad()


@torch.no_grad()
def infer(tokens: torch.Tensor) -> None:
    with watched():
        model(tokens, use_cache=False)


optimiser = torch.optim.AdamW(model.parameters(), 1e-5)
tokens, times = torch.arange(int(length))[None], []
for _ in range(int(rounds)):
    start = time.perf_counter()
    (train if tool == "training" else infer)(tokens)
    times.append(time.perf_counter() - start)
print("seconds", *times, flush=True)
