"""The cost of recording from inside the process, beside tools that need the program edited."""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from benchmarks.dump import HERE
from benchmarks.ratio import Ratio
from benchmarks.trace import small_ops

from dbgext import open_run

_DEPS = HERE.parents[1] / ".deps"
_RECORDING = [sys.executable, *("-m", "dbgext", "run", "--recorder", "inprocess", "--overwrite", "-o", "run")]
_STATISTICS = [*_RECORDING, "--stats-only", "--"]
_WATCH = [*_RECORDING, "--stop-on", "nan", "--stats-only", "--keep-last", "2", "--"]
_CASES = ((32, True, 1.25), (1, True, 1.5), (32, False, 1.6))  # tokens, whether a core is free, the target
_STEPS_WITH_VALUES = 6


def _printed(command: list[object], scratch: Path) -> list[str]:
    packages = [os.environ.get("PYTHONPATH"), _DEPS / "models/site-packages", _DEPS / "msprobe"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, filter(None, packages)))}
    words = list(map(str, command))
    return subprocess.check_output(words, cwd=scratch, env=environment, text=True).splitlines()


def _step(prefix: list[str], scratch: Path, tool: str, rounds: int, tokens: int) -> float:
    """Return the median time of a step from the third on."""
    lines = _printed([*prefix, sys.executable, HERE / "transformer_step.py", tool, rounds, tokens], scratch)
    (times,) = (line.split()[1:] for line in lines if line.startswith("seconds "))
    return statistics.median(map(float, times[2:]))


def _plain_write(run: Path, scratch: Path) -> float:
    """Of the files of a run's last step."""
    records = open_run(run).records
    contents = [
        (run / each.file).read_bytes() for each in records if each.file and each.step == records[-1].step
    ]
    shutil.rmtree(run)
    times = []
    for number in range(_STEPS_WITH_VALUES):
        (folder := scratch / "plain" / str(number)).mkdir(parents=True)
        start = time.perf_counter()
        for name, data in enumerate(contents):
            with open(f"{folder}/{name}", "wb", buffering=0) as file:
                file.write(data)
        times.append(time.perf_counter() - start)
    shutil.rmtree(scratch / "plain")
    return statistics.median(times)


def _ratio(name: str, taken: float, alone: float, target: float | None = None) -> Ratio:
    detail = f"{taken * 1e3:.0f} ms against {alone * 1e3:.0f}"
    return Ratio(f"SmolLM2, {name} / bare", taken / alone, target, detail=detail)


def _statistics(scratch: Path) -> Iterator[Ratio]:
    for tokens, has_a_free_core, target in _CASES:
        cores = [] if has_a_free_core else ["taskset", "-c", str(max(os.sched_getaffinity(0)))]
        alone, taken = (_step([*cores, *prefix], scratch, "bare", 20, tokens) for prefix in ([], _STATISTICS))
        name = f"{tokens} tokens{'' if has_a_free_core else ', no core free'}: --stats-only"
        yield _ratio(name, taken, alone, target)


def _other_tools(scratch: Path) -> Iterator[Ratio]:
    for tokens in (32, 1):
        alone = _step([], scratch, "bare", 20, tokens)
        for name, tool in (("DebugMode with hashes", "debugmode"), ("msprobe, statistics at L1", "msprobe")):
            yield _ratio(f"{tokens} tokens: {name}", _step([], scratch, tool, 5, tokens), alone)


def _values(scratch: Path) -> list[Ratio]:
    alone, saving = (
        _step(prefix, scratch, "bare", _STEPS_WITH_VALUES, 32)
        for prefix in ([], [*_RECORDING, "--budget", "none", "--"])
    )
    plain = _plain_write(scratch / "run", scratch)
    detail = f"{saving * 1e3:.0f} ms; the plain write takes {plain * 1e3:.0f}"
    return [
        Ratio(
            "SmolLM2: what saving values adds / a plain write", (saving - alone) / plain, 1.5, detail=detail
        )
    ]


def _training(scratch: Path) -> list[Ratio]:
    alone, watched = (_step(prefix, scratch, "training", 5, 512) for prefix in ([], _WATCH))
    label, detail = "SmolLM2, AdamW on 512 tokens: a watch with its updates / bare", f"{alone:.1f} s bare"
    updates = open_run(scratch / "run").updates
    assert updates and all(each.changes for each in updates[-1].parameters.values())
    return [Ratio(label, watched / alone, 1.3, detail=detail)]


def _small_operators(scratch: Path) -> list[Ratio]:
    alone, (times, memory) = small_ops([], scratch, 200_000)[0], small_ops(_STATISTICS, scratch, 1_000_000)
    added = (statistics.median(times) - statistics.median(alone)) * 1e6
    return [
        Ratio("what a small operator adds", added, 15, unit="us"),
        Ratio(
            "memory late / early in a million operators",
            memory[-1] / memory[1],
            1.1,
            detail=f"{memory[-1]:.0f} MiB",
        ),
    ]


def _write_model(path: Path) -> None:
    """SmolLM2-135M's shape, with random weights in Q8_0."""
    width, hidden, words, layers, kind = 576, 1536, 49152, 30, gguf.GGMLQuantizationType.Q8_0
    writer = gguf.GGUFWriter(path, "llama")
    sizes = {"context_length": 8192, "embedding_length": width, "block_count": layers, "vocab_size": words}
    for name, value in {**sizes, "feed_forward_length": hidden, "head_count": 9, "head_count_kv": 3}.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("no_vocab")
    block = {
        "attn_q": (width, width),
        "attn_k": (192, width),
        "attn_v": (192, width),
        "attn_output": (width, width),
    }
    block |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in block.items()}
    some = gguf.quants.quantize(np.random.default_rng(0).normal(0, 0.03, (997, 32)).astype("f4"), kind)
    for name, (rows, columns) in {"token_embd": (words, width), **shapes}.items():
        writer.add_tensor(f"{name}.weight", np.resize(some, (rows, columns // 32 * 34)), raw_dtype=kind)
    for name in ["output_norm", *(f"blk.{n}.{part}_norm" for n in range(layers) for part in ("attn", "ffn"))]:
        writer.add_tensor(f"{name}.weight", np.ones(width, "f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _llama(scratch: Path) -> list[Ratio]:
    root, program = _DEPS / "llama", scratch / "decode"
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lllama"]
    subprocess.run(["g++", "-O2", HERE / "llama_decode.cc", "-o", program, *flags], check=True)
    _write_model(scratch / "model.gguf")
    alone, recorded = (
        list(map(float, _printed([*prefix, program, "model.gguf", 520], scratch)))
        for prefix in ([], _STATISTICS)
    )
    usual = statistics.median(recorded), statistics.median(alone)
    return [
        Ratio(
            "llama.cpp: the median token / bare",
            usual[0] / usual[1],
            1.3,
            detail=f"{usual[1] * 1e3:.1f} ms bare",
        ),
        Ratio(
            "llama.cpp: all tokens after the first / bare",
            sum(recorded[1:]) / sum(alone[1:]),
            1.3,
            detail=f"the first takes {recorded[0]:.1f} s",
        ),
    ]


def measure(scratch: Path) -> Iterator[Ratio]:
    for part in (_small_operators, _llama, _statistics, _other_tools, _values, _training):
        yield from part(scratch)
