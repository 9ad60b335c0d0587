"""Dumping 256 MiB, and loading the extension."""

from __future__ import annotations

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.dump_inside import VIEWS
from benchmarks.ratio import Ratio

from dbgext.cli.debuggers import find_debugger, load_command

HERE = Path(__file__).parent
_OWN = {
    "gdb": ("dump binary memory out.npy data data+8192*8192", "dump binary memory", 4),
    "lldb": ("memory read --force --binary -o out.npy -c 268435456 data", "memory read", 15),
}


def build_subject(scratch: Path) -> Path:
    subprocess.run(["g++", "-g", HERE / "subject.cc", "-o", scratch / "subject"], check=True)
    return scratch / "subject"


def in_debugger(name: str, commands: list[str], program: list[str], scratch: Path) -> str:
    start = ["-nx", "-batch"] if name == "gdb" else ["-x", "-b"]
    options = [word for command in commands for word in ("-ex" if name == "gdb" else "-o", command)]
    command = [
        find_debugger(name),
        *start,
        *options,
        *(["--args" if name == "gdb" else "--", *program] if program else []),
    ]
    return subprocess.run(command, cwd=scratch, check=True, capture_output=True, text=True).stdout


def _load_seconds(name: str, scratch: Path) -> float:
    python = "python" if name == "gdb" else "script"
    commands = [f"{python} import time; start = time.perf_counter()", load_command(name)]
    commands.append(f"{python} print('loaded', time.perf_counter() - start)")
    return statistics.median(float(in_debugger(name, commands, [], scratch).split()[-1]) for _ in range(5))


def measure(scratch: Path) -> list[Ratio]:
    subject, ratios = build_subject(scratch), []
    for name, (own_dump, own_name, factor) in _OWN.items():
        python, execute = (
            ("python", "gdb.execute") if name == "gdb" else ("script", "lldb.debugger.HandleCommand")
        )
        call = f"import sys; sys.path.append('{HERE}'); import dump_inside; "
        call += f"dump_inside.measure({execute}, '{own_dump}')"
        in_debugger(
            name,
            [load_command(name), "b checkpoint", "run", f"{python} {call}"],
            [str(subject), "dump"],
            scratch,
        )
        result = json.loads((scratch / "result.json").read_text())
        taken = {key: min(times) for key, times in result["times"].items()}
        dump = taken["contiguous"]
        ratios += [
            Ratio(
                f"{name}: contiguous dump / the program's write()",
                dump / taken["write"],
                1.5,
                detail=f"{dump:.3f} s",
            ),
            Ratio(f"{name}: {own_name} / contiguous dump", taken["own"] / dump, factor, at_most=False),
            *(
                Ratio(f"{name}: {view} dump / NumPy's copy and save", taken[view] / taken[f"numpy {view}"], 2)
                for view in list(VIEWS)[1:]
            ),
            Ratio(f"{name}: extra memory of any dump", result["peak_mib"], 32, unit="MiB"),
            Ratio(f"{name}: loading the extension", _load_seconds(name, scratch), 0.1, unit="s"),
        ]
    return ratios
