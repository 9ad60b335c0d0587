"""What recording sketches costs on a GPU. It needs only PyTorch, transformers and NumPy."""

from __future__ import annotations

import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.ratio import Ratio

from dbgext import open_run

_PROGRAM = [sys.executable, str(Path(__file__).with_name("gpu_work.py"))]
_RECORDING = [sys.executable, *("-m", "dbgext", "run", "--overwrite", "-o", "run", "--stats-only", "--")]
_STEPS = (("train", "a training step", 1.3), ("decode", "a decoded token", 1.5))
_LEAST_BANDWIDTH = 0.7
_MOST_SECONDS = 150  # of one program


def _medians(command: list[str], scratch: Path) -> dict[str, float]:
    """Return the times without the first third of the rounds, in which dbgext learns the program."""
    printed = subprocess.check_output(command, cwd=scratch, text=True, timeout=_MOST_SECONDS)
    rounds = json.loads(printed.splitlines()[-1])
    return {name: statistics.median(times[len(times) // 3 :]) for name, times in rounds.items()}


def _side_by_side(work: str, device: str, scratch: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Return the times without and with recording, which must have measured on the device."""
    bare, recorded = (_medians([*prefix, *_PROGRAM, work, device], scratch) for prefix in ([], _RECORDING))
    run = open_run(scratch / "run")
    assert run.complete, run.gaps
    assert not any("were copied" in note for note in run.info.get("notes", [])), run.info["notes"]
    assert any(each.sketch and (each.device or "cpu").startswith(device) for each in run)
    return bare, recorded


def ratios(device: str, scratch: Path) -> Iterator[Ratio]:
    """Yield the figures, which have targets only on a GPU."""
    is_gpu = device == "cuda"
    model = "a 1B Llama" if is_gpu else "a tiny Llama on the CPU"
    bare, recorded = _side_by_side("meter", device, scratch)
    for dtype in ("bfloat16", "float32"):
        added, total = recorded[f"{dtype} neg"] - bare[f"{dtype} neg"], bare[f"{dtype} sum"]
        share, detail = (
            total / added if added > 0 else math.nan,
            f"{added * 1e6:.0f} us against {total * 1e6:.0f}",
        )
        target = _LEAST_BANDWIDTH if is_gpu else None
        yield Ratio(
            f"{dtype}: the meter's bandwidth / torch.sum's", share, target, at_most=False, detail=detail
        )
    for work, name, most in _STEPS:
        alone, taken = (times["step"] for times in _side_by_side(work, device, scratch))
        detail = f"{taken * 1e3:.1f} ms against {alone * 1e3:.1f}"
        yield Ratio(
            f"{model}, {name}: --stats-only / bare", taken / alone, most if is_gpu else None, detail=detail
        )


def measure(scratch: Path) -> Iterator[Ratio]:
    return ratios("cuda", scratch)
