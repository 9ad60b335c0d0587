"""What recording from inside adds to the memory of a program that decodes many tokens with a KV cache."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.dump import HERE
from benchmarks.ratio import Ratio

from dbgext import open_run

_TOKENS = 2000
_MOST_MEBIBYTES = 100
_RECORDING = [sys.executable, *("-m", "dbgext", "run", "--recorder", "inprocess", "--overwrite", "-o", "run")]
# ru_maxrss would count the peak of the process that it was forked from.
_PROGRAM = f"""
import re, torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
torch.set_num_threads(1)
sizes = dict(vocab_size=1000, hidden_size=256, intermediate_size=512, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, eos_token_id=None, **sizes)).eval()
assert model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens={_TOKENS}).numel() == {_TOKENS} + 3
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _peak_mebibytes(prefix: list[str], scratch: Path) -> float:
    packages = [os.environ.get("PYTHONPATH"), str(HERE.parents[1] / ".deps/models/site-packages")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, packages))}
    command = [*prefix, sys.executable, "-c", _PROGRAM]
    return int(subprocess.check_output(command, cwd=scratch, env=environment)) / 1024


def measure(scratch: Path) -> Iterator[Ratio]:
    bare = _peak_mebibytes([], scratch)
    for name, flags in (("--stats-only", ["--stats-only"]), ("a default run", [])):
        recorded = _peak_mebibytes([*_RECORDING, *flags, "--"], scratch)
        assert open_run(scratch / "run").complete
        label = f"decoding {_TOKENS:,} tokens: memory that {name} adds"
        yield Ratio(label, recorded - bare, _MOST_MEBIBYTES, unit="MiB", detail=f"{bare:.0f} MiB bare")
