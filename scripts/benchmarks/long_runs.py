"""`dbgext diff` of long runs, beside the time that parsing their lines takes."""

from __future__ import annotations

import json
import shutil
import time
from pathlib import Path

import numpy as np
from benchmarks.diff import run_dbgext
from benchmarks.ratio import Ratio

from dbgext import RunWriter

_OPERATORS = (("linear", "matmul"), ("tanh", "activation"), ("add", "elementwise"))
_FILES = ("manifest.jsonl", "operators.jsonl", "steps.jsonl")
_STEP = 100  # records


def _write(folder: Path, count: int, working: str, wrong_step: int = -1, stats_only: bool = False) -> Path:
    """Write steps of small operators. Two working types differ by rounding in nearly every tensor."""
    rng = np.random.default_rng(0)
    weight = (rng.standard_normal((16, 16)) / 4).astype("f4")
    with RunWriter(folder, stats_only=stats_only) as run:
        for step in range(count // _STEP):
            values = rng.standard_normal((4, 16), "f4")
            record = run.add("input", values, op="input", role="input", step=step)
            for number in range(_STEP - 1):
                (op, kind), wide = _OPERATORS[number % 3], values.astype(working)
                values = {"linear": wide @ weight, "tanh": np.tanh(wide), "add": wide + 0.1}[op].astype("f4")
                values *= 1.01 if (step, number) == (wrong_step, 91) else 1
                options = {"op": op, "kind": kind, "step": step, "is_step_output": number == _STEP - 2}
                record = run.add(f"layer{number // 3}/{op}", values, inputs=[record], **options)
    return folder


def _moved(value: object, key: str, offset: int) -> object:
    """Return a part of a line as it would be so many records later."""
    if isinstance(value, dict):
        return {name: _moved(each, name, offset) for name, each in value.items()}
    if isinstance(value, list) and key != "shape":
        return [_moved(each, key, offset) for each in value]
    is_a_seq = key in ("seq", "call", "from", "outputs", "record") and value is not None
    return value + offset if is_a_seq else value + offset // _STEP if key == "step" else value


def _repeat(run: Path, times: int) -> Path:
    """Make a run without values so many times as long. Writing it anew would take minutes."""
    info = json.loads((run / "run.json").read_text())
    for name in _FILES:
        lines = list(map(json.loads, (run / name).read_text().splitlines()))
        with open(run / name, "a") as file:
            for offset in range(info["records"], times * info["records"], info["records"]):
                file.writelines(json.dumps(_moved(each, "", offset)) + "\n" for each in lines)
    info.update({key: times * info[key] for key in ("records", "operator_lines", "step_lines")})
    (run / "run.json").write_text(json.dumps(info))
    return run


def _parsing_seconds(*runs: Path) -> float:
    start = time.perf_counter()
    for path in (run / name for run in runs for name in _FILES):
        with open(path) as lines:
            for line in lines:
                json.loads(line)
    return time.perf_counter() - start


def _diff(name: str, status: int, runs: tuple[Path, Path], most_mebibytes: int) -> list[Ratio]:
    rounds = [(_parsing_seconds(*runs), *run_dbgext(status, "diff", *runs)) for _ in range(2)]
    parsing, seconds, mebibytes = map(min, zip(*rounds))
    detail = f"{seconds:.1f} s against {parsing:.1f} s"
    return [
        Ratio(f"diff of {name} / json.loads of their lines", seconds / parsing, 3, detail=detail),
        Ratio(f"diff of {name}, peak memory", mebibytes, most_mebibytes, unit="MiB"),
    ]


def measure(scratch: Path) -> list[Ratio]:
    folder = scratch / "long"
    reference = _write(folder / "reference", 100_000, "f8")
    healthy, wrong = _write(folder / "healthy", 100_000, "f4"), _write(folder / "wrong", 100_000, "f4", 990)
    ratios = _diff("100,000 records that differ by rounding", 0, (healthy, reference), 300)
    ratios += _diff("100,000 records with one late fault", 1, (wrong, reference), 300)
    one, other = (_repeat(_write(folder / each, 20_000, each, stats_only=True), 50) for each in ("f4", "f8"))
    ratios += _diff("a million records that differ by rounding", 0, (one, other), 500)
    shutil.rmtree(folder)
    return ratios
