"""A seeded sample of torch's own operator tests, forward and backward."""

from __future__ import annotations

import collections
import subprocess
import sys
from pathlib import Path

from replay.driver import checked

PROGRAM = Path(__file__).parent / "programs/opinfo.py"


def report(folder: Path, seed: int, samples: int) -> None:
    calls = folder / "calls.pt"
    subprocess.run([sys.executable, PROGRAM, calls, str(seed), str(samples)], check=True)
    result = checked(folder / "run", [sys.executable, PROGRAM, calls])
    faults = result["faults"] + result["remarks"]
    print(f"{len(faults)} alarms in {result['checked']:,} operators ({len(faults) / result['checked']:.2%})")
    groups = collections.defaultdict(list)
    for fault in faults:
        groups[fault["op"], fault["dtype"]].append(fault)
    print("| Operator | Type | Alarms | Causes | Largest relative L2 |", "|---|---|--:|---|--:|", sep="\n")
    for (op, dtype), alike in sorted(groups.items()):
        causes = ", ".join(sorted({each["cause"] for each in alike}))
        largest = max(each["relative_l2"] or 0 for each in alike)
        print(f"| `{op}` | {dtype} | {len(alike)} | {causes} | {largest:.1g} |")
    for skip in result["skips"]:
        print(f"skipped {skip['count']:,}: {skip['why']} ({', '.join(list(skip['ops'])[:8])})")
