"""Ten times the usual size: a 4 GiB tensor, 100,000 operators and 32 threads. Needs 9 GiB of disk."""

from __future__ import annotations

import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.diff import run_dbgext
from benchmarks.dump import HERE, build_subject, in_debugger
from benchmarks.ratio import Ratio
from benchmarks.trace import recording

from dbgext import open_run
from dbgext.cli.debuggers import NAMES, load_command

_SIDE = 32768
_OPERATORS = 100_000


def _dump(name: str, scratch: Path) -> list[Ratio]:
    python, execute = (
        ("python", "gdb.execute") if name == "gdb" else ("script", "lldb.debugger.HandleCommand")
    )
    call = f"import sys; sys.path.append('{HERE}'); import dump_inside; dump_inside.large({execute}, {_SIDE})"
    commands = [load_command(name), "b checkpoint", "run", f"{python} {call}"]
    printed = in_debugger(name, commands, [str(build_subject(scratch)), "dump", str(_SIDE)], scratch)
    write, dump, mebibytes = map(float, re.findall(r"^measured (.*)", printed, re.MULTILINE)[0].split())
    return [
        Ratio(f"{name}: dump of 4 GiB / the program's write()", dump / write, 1.5, detail=f"{dump:.1f} s"),
        Ratio(f"{name}: its extra memory", mebibytes, 32, unit="MiB"),
    ]


def _long_run(scratch: Path) -> list[Ratio]:
    """With values, so each record has its file."""
    taken = {}
    for count in (_OPERATORS // 10, _OPERATORS):
        folder = scratch / f"long{count}"
        program = [sys.executable, str(HERE / "small_ops.py"), str(count)]
        start = time.perf_counter()
        command = [sys.executable, "-m", "dbgext", "run", "-o", str(folder), "--", *program]
        subprocess.run(command, cwd=scratch, check=True, capture_output=True)
        recorded = time.perf_counter() - start
        taken[count] = {
            "run": (recorded, 0.0),
            "show": run_dbgext(0, "show", folder),
            "diff": run_dbgext(0, "diff", folder, folder),
            "diff --html": run_dbgext(0, "diff", folder, folder, "--html", scratch / "report.html"),
        }
    return [
        Ratio(
            f"{command}: time for each operator, 100,000 / 10,000",
            seconds / taken[_OPERATORS // 10][command][0] / 10,
            1.5,
            detail=f"{seconds:.1f} s" + (f", {mebibytes:.0f} MiB" if mebibytes else ""),
        )
        for command, (seconds, mebibytes) in taken[_OPERATORS].items()
    ]


def _threads(name: str, scratch: Path) -> list[Ratio]:
    def each(kind: str, threads: int) -> float:
        command = [*recording(name), sys.executable, str(HERE / "threaded_ops.py"), kind, str(threads)]
        seconds = float(subprocess.run(command, cwd=scratch, check=True, capture_output=True).stdout)
        run = open_run(scratch / "run")
        if not run.complete or len(run) < 640:
            raise RuntimeError(f"the run has {len(run)} records, and lacks {run.gaps}")
        return seconds

    alone = each("pool", 1)
    return [
        Ratio(
            f"{name}: an operator with 32 threads {where} / with one",
            taken / alone,
            None,
            detail=f"{taken * 1e3:.1f} ms",
        )
        for where, taken in (("in its pool", each("pool", 32)), ("of the program", each("own", 32)))
    ]


def measure(scratch: Path) -> list[Ratio]:
    ratios = [ratio for part in (_dump, _threads) for name in NAMES for ratio in part(name, scratch)]
    return ratios + _long_run(scratch)
