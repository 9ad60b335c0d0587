"""The part of the dump benchmark that runs in a debugger's Python."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

from dbgext.support.procfs import status_field

ROUNDS = 7
VIEWS = {
    "contiguous": "--shape 8192,8192",
    "transposed": "--shape 8192,8192 --strides 1,8192",
    "every other column": "--shape 8192,8192 --slice :,::2",
    "nhwc": "--shape 4,64,512,512 --layout nhwc",
    "nChw8c": "--shape 4,64,512,512 --layout nChw8c",
}


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    taken = time.perf_counter() - start
    os.unlink("out.npy")
    return taken


def _dump(execute: Callable[[str], object], flags: str) -> tuple[float, int]:
    """Seconds, and KiB of extra memory."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status_field(os.getpid(), "VmRSS")
    seconds = timed(lambda: execute(f"tensor-dump data out.npy {flags}"))
    return seconds, status_field(os.getpid(), "VmHWM") - before


def large(execute: Callable[[str], object], side: int) -> None:
    import dbgext

    rounds = []
    for _ in range(ROUNDS):
        execute("continue")
        rounds.append((float(dbgext.read("write_seconds")), *_dump(execute, f"--shape {side},{side}")))
    writes, dumps, peaks = zip(*rounds)
    print("measured", min(writes), min(dumps), max(peaks) / 1024)


def measure(execute: Callable[[str], object], own_dump: str) -> None:
    import numpy as np

    import dbgext

    times: dict[str, list[float]] = {}
    peak_kib = 0
    for _ in range(ROUNDS):
        execute("continue")
        times.setdefault("write", []).append(float(dbgext.read("write_seconds")))
        for name, flags in VIEWS.items():
            seconds, kib = _dump(execute, flags)
            times.setdefault(name, []).append(seconds)
            peak_kib = max(peak_kib, kib)
    data = dbgext.read("data --shape 8192,8192")
    arrays = {
        "transposed": data.T,
        "every other column": data[:, ::2],
        "nhwc": data.reshape(4, 512, 512, 64).transpose(0, 3, 1, 2),
        "nChw8c": data.reshape(4, 8, 512, 512, 8).transpose(0, 1, 4, 2, 3),
    }
    for name, array in arrays.items():
        times[f"numpy {name}"] = [timed(lambda a=array: np.save("out.npy", a.copy())) for _ in range(ROUNDS)]
    for _ in range(3):
        execute("continue")  # or LLDB would answer from its cache
        times.setdefault("own", []).append(timed(lambda: execute(own_dump)))
    Path("result.json").write_text(json.dumps({"times": times, "peak_mib": peak_kib / 1024}))
