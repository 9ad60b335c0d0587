"""The cost of tracing a small operator, and of starting a recording."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.dump import HERE, build_subject, in_debugger
from benchmarks.ratio import Ratio

_OPERATORS = {"gdb": 100_000, "lldb": 10_000}
_JUST_CONTINUE = {
    "gdb": ["python type('Bare', (gdb.Breakpoint,), {'stop': lambda self: False})('checkpoint')"],
    "lldb": ["b checkpoint", "breakpoint command add -s python -o 'return False'"],
}


def recording(name: str) -> list[str]:
    return [sys.executable, *f"-m dbgext run --debugger {name} --stats-only --overwrite -o run --".split()]


def small_ops(prefix: list[str], scratch: Path, *arguments: object) -> list[list[float]]:
    command = [*prefix, sys.executable, str(HERE / "small_ops.py"), *map(str, arguments)]
    lines = subprocess.run(
        command, cwd=scratch, check=True, capture_output=True, text=True
    ).stdout.splitlines()
    return [list(column) for column in zip(*(map(float, line.split()) for line in lines))]


def _start_seconds(commands: list[list[str]], scratch: Path) -> list[float]:
    def once(command: list[str]) -> float:
        start = time.perf_counter()
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        return time.perf_counter() - start

    rounds = [[once(command) for command in commands] for _ in range(4)]
    return [statistics.median(times) for times in zip(*rounds[1:])]  # the first round warms the caches


def measure(scratch: Path) -> list[Ratio]:
    subject, ratios, stops = build_subject(scratch), [], {}
    for name, count in _OPERATORS.items():
        printed = in_debugger(name, [*_JUST_CONTINUE[name], "run"], [str(subject), "stops"], scratch)
        stops[name] = stop = statistics.median(map(float, re.findall(r"stop ([\d.e-]+)\s", printed)))
        times, memory = small_ops(recording(name), scratch, count)
        each, early, late = (statistics.median(part) for part in (times, times[1:4], times[-3:]))
        detail = f"{each * 1e3:.2f} ms against {stop * 1e3:.2f} ms"
        ratios += [
            Ratio(f"{name}: a small torch operator / a bare stop", each / stop, 4, detail=detail),
            Ratio(f"{name}: cost late / early in {count:,} operators", late / early, 1.2),
            Ratio(
                f"{name}: debugger's memory late / early",
                memory[-1] / memory[1],
                1.1,
                detail=f"{memory[-1]:.0f} MiB",
            ),
        ]
    hook = statistics.median(small_ops([], scratch, 20_000, "hook")[0])
    ratios.append(
        Ratio(
            "a TorchDispatchMode hook / a bare GDB stop",
            hook / stops["gdb"],
            None,
            detail=f"{hook * 1e3:.3f} ms",
        )
    )
    for framework in ("torch", "paddle"):
        script = [sys.executable, "-c", f"import {framework}"]
        prefixes = [
            [],
            recording("gdb"),
            recording("lldb"),
            ["gdb", "-nx", "-batch", "-ex", "run", "--args"],
        ]
        alone, default, lldb, plain = _start_seconds([[*prefix, *script] for prefix in prefixes], scratch)
        ratios += [
            Ratio(f"import {framework}: dbgext run / alone", default / alone, 1.5, detail=f"{default:.2f} s"),
            Ratio(f"import {framework}: dbgext run --debugger lldb / alone", lldb / alone, None),
            Ratio(f"import {framework}: plain GDB / alone", plain / alone, None),
        ]
    return ratios
