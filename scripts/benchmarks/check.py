"""What `dbgext check` costs on SmolLM2-135M."""

from __future__ import annotations

import os
import re
import resource
import subprocess
import sys
from pathlib import Path

from benchmarks.diff import run_dbgext
from benchmarks.dump import HERE
from benchmarks.ratio import Ratio

_ROOT = HERE.parents[1]


def _cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def _torch_mebibytes() -> float:
    program = "import torch; print(open('/proc/self/status').read())"
    status = subprocess.check_output([sys.executable, "-c", program], text=True)
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def measure(scratch: Path) -> list[Ratio]:
    run = scratch / "run"
    program = [sys.executable, HERE / "smollm2.py"]
    subprocess.run(
        [sys.executable, "-m", "dbgext", "run", "--inputs", "-o", run, "--", *program],
        env={**os.environ, "PYTHONPATH": f"{_ROOT}:{_ROOT}/.deps/models/site-packages"},
        check=True,
        capture_output=True,
    )
    before = _cpu_seconds()
    seconds, mebibytes = run_dbgext(0, "check", run)
    cpu, cores = _cpu_seconds() - before, len(os.sched_getaffinity(0))
    return [
        Ratio("check, SmolLM2-135M at 32 tokens, processor time", cpu, 20, unit="s"),
        Ratio("check, processor time / elapsed time", cpu / seconds, None, detail=f"on {cores} cores"),
        Ratio("check, peak memory beyond torch's own", mebibytes - _torch_mebibytes(), 2048, unit="MiB"),
    ]
