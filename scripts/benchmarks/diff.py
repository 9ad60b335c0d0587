"""`dbgext diff` beside the NumPy loop that it replaces, and how alignment scales."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from benchmarks.ratio import Ratio

from dbgext.runs.record import Record
from dbgext.runs.run import Run
from dbgext.verdict.options import Options
from dbgext.verdict.pairing.pair import pair_runs
from dbgext.verdict.side import Side

_SIDE_BYTES = 1 << 30
_REPEATS = 5

_NUMPY_LOOP = """
import pathlib, sys
import numpy as np
for file in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    actual, reference = np.load(file), np.load(pathlib.Path(sys.argv[2], file.name))
    error = np.abs(actual - reference)
    print(np.allclose(actual, reference), error.max(), (error / (np.abs(reference) + 1e-12)).max())
"""
# A child inherits its parent's ru_maxrss, so it reports its own high-water mark.
_DBGEXT = """
import re, sys
from dbgext.cli.main import main
status = main(sys.argv[1:])
print(status, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def _timed(program: str, *arguments: object) -> tuple[float, str]:
    # An installed package starts from bytecode, so the checkout may cache its own.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", program, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return time.perf_counter() - start, done.stdout


def _write_sides(folder: Path, files: int, factor: float) -> tuple[Path, Path]:
    """Activations, with rounding noise in nearly every element of the actual side."""
    rng = np.random.default_rng(0)
    block = rng.standard_normal(1 << 22, "f4")
    noisy = (block + 2e-7 * rng.standard_normal(block.size, "f4")) * np.float32(factor)
    blocks = _SIDE_BYTES // files // block.nbytes
    header = {"descr": "<f4", "fortran_order": False, "shape": (blocks, 64, 256, 256)}
    for side, values in (("actual", noisy), ("reference", block)):
        (folder / side).mkdir(parents=True)
        for number in range(files):
            with open(folder / side / f"{number}_conv.npy", "wb") as file:
                np.lib.format.write_array_header_1_0(file, header)
                for _ in range(blocks):
                    values.tofile(file)
    return folder / "actual", folder / "reference"


def run_dbgext(expected_status: int, *arguments: object) -> tuple[float, float]:
    """Seconds, and MiB of resident memory at most."""
    seconds, output = _timed(_DBGEXT, *arguments)
    status, kibibytes = map(int, output.splitlines()[-1].split())
    if status != expected_status:
        raise RuntimeError(f"dbgext exited with {status}:\n{output}")
    return seconds, kibibytes / 1024


def _speed(scratch: Path) -> Ratio:
    sides = _write_sides(scratch / "speed", 8, 1.0)
    times = [(_timed(_NUMPY_LOOP, *sides)[0], run_dbgext(0, "diff", *sides)[0]) for _ in range(_REPEATS)]
    loop, diff = map(min, zip(*times))
    shutil.rmtree(scratch / "speed")
    detail = f"{diff:.2f} s against {loop:.2f} s for 8 tensors of 128 MiB a side"
    return Ratio("diff, faster than np.load and np.allclose", loop / diff, 3, at_most=False, detail=detail)


def _memory(scratch: Path) -> Ratio:
    sides = _write_sides(scratch / "memory", 1, 1.5)
    seconds, mebibytes = run_dbgext(1, "diff", *sides, "--html", scratch / "memory" / "report.html")
    shutil.rmtree(scratch / "memory")
    detail = f"one wrong tensor of 1 GiB, diagnosed and plotted in {seconds:.0f} s"
    return Ratio("diff, peak memory", mebibytes, 256, unit="MiB", detail=detail)


def _no_values(record: Record) -> None:
    raise AssertionError("these runs have statistics only")


def _alignment_seconds(count: int) -> float:
    """The hard case: repeated names, one shape, and one side fused, with reorders."""
    rng = np.random.default_rng(0)
    fused: list[Record] = []
    plain: list[Record] = []

    def add(records: list[Record], op: str, low: float, high: float) -> None:
        low, high = np.array([low, high]) * rng.normal(1, 1e-6, 2)
        seq = len(records)
        records.append(Record(seq, op, op, shape=(8, 64), min=low, max=high, mean=high / 9, nan=0, call=seq))

    for low, high in rng.uniform(1, 9, (count // 2, 2)):
        add(plain, "conv2d", -low, high)
        add(plain, "relu", 0, high)
        add(fused, "fused_conv2d", 0, high)
        if low < 3:
            add(fused, "reorder", 0, high)
    ours, theirs = (Side(Run(Path(), records, _no_values)) for records in (fused, plain))
    start = time.perf_counter()
    links = pair_runs(ours, theirs, Options()).links
    seconds = time.perf_counter() - start
    right = sum((link.ours.op, link.theirs.op) == ("fused_conv2d", "relu") for link in links)
    if right != count // 2:
        raise RuntimeError(f"only {right} of {count // 2} fused operators were paired with their relu")
    return seconds


def _alignment() -> Ratio:
    small, large = _alignment_seconds(25_000), _alignment_seconds(100_000)
    detail = f"{large:.1f} s for 100,000 records, {small:.1f} s for 25,000"
    return Ratio("alignment, time per record at 4 times the length", large / small / 4, 1.5, detail=detail)


def measure(scratch: Path) -> list[Ratio]:
    return [_speed(scratch), _memory(scratch), _alignment()]
