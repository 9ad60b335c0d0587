"""Runs the cases through the command line, and judges what it says."""

from __future__ import annotations

import json
import linecache
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from real_models.cases import Case, Model

DBGEXT = str(Path(sys.executable).with_name("dbgext"))
FINDING = 66


class Cost(NamedTuple):
    operators: int
    bare_seconds: float
    recording_seconds: float
    diff_seconds: float
    bytes: int


class Verdict(NamedTuple):
    about: str
    answer: str
    is_right: bool


class Done(NamedTuple):
    status: int
    output: str
    seconds: float


def _call(command: Sequence[str], allowed: Sequence[int], environment: Mapping[str, str] = {}) -> Done:
    start = time.perf_counter()
    done = subprocess.run(
        command, env={**os.environ, **environment}, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode not in allowed:
        sys.exit(f"{' '.join(command)} exited with {done.returncode}:\n{done.stderr[-4000:]}")
    return Done(done.returncode, done.stdout, time.perf_counter() - start)


def _record(run: Path, command: Sequence[str], environment: Mapping[str, str], *flags: str) -> Done:
    return _call(
        [DBGEXT, "run", "--overwrite", "-o", str(run), *flags, "--", *command], (0, FINDING), environment
    )


def _text_at(place: str | None) -> str:
    file, _, line = (place or ":0").rpartition(":")
    return linecache.getline(file, int(line))


def _hunt(case: Case, run: Path) -> Verdict:
    status = _record(run, case.command, case.environment, "--stats-only", "--stop-on", "nan", "--fpe").status
    shown = json.loads(_call([DBGEXT, "show", "--json", str(run)], (0,)).output)
    finding = shown["finding"]
    if not finding:
        return Verdict(case.about, "no finding", case.place is None and status == 0 and shown["complete"])
    is_right = fnmatchcase(finding["name"] or "", case.place or "") and finding["origin"] in case.causes
    return Verdict(case.about, f"`{finding['name']}`, {finding['origin']}", is_right and status == FINDING)


def _compare(case: Case, run: Path, reference: Path) -> Verdict:
    _record(run, case.command, case.environment)
    result = json.loads(_call([DBGEXT, "diff", "--json", str(run), str(reference)], (0, 1)).output)
    first = result["first"]
    if first:
        is_right = fnmatchcase(first["actual"], case.place or "") and first["cause"] in case.causes
        is_right = is_right and (case.line or "") in _text_at(first["called_from"] or first["source"])
        answer = f"`{first['actual']}`, {first['cause']}, {first['relative_l2'] or 0:.1g}"
        return Verdict(case.about, answer, is_right)
    if result["verdict"] != "same":
        return Verdict(case.about, result["incomplete"][0], False)
    worst = max(pair["relative_l2"] or 0 for pair in result["pairs"])
    # A variant that changed no bit would prove nothing.
    return Verdict(case.about, f"same, up to {worst:.1g}", case.place is None and worst > 0)


def measure(model: Model, folder: Path) -> Cost:
    """Records the reference, which `judge` needs."""
    run = folder / "reference"
    _call(model.reference, (0,))  # downloads, and fills the page cache
    bare = _call(model.reference, (0,))
    recorded = _record(run, model.reference, {})
    if recorded.output != bare.output:
        sys.exit(f"tracing changed what the program prints, from\n{bare.output}\nto\n{recorded.output}")
    shown = json.loads(_call([DBGEXT, "show", "--json", str(run)], (0,)).output)
    if not shown["complete"]:
        sys.exit(f"the reference is incomplete: {shown['gaps']}")
    compared = _call([DBGEXT, "diff", str(run), str(run)], (0,))
    operators = len({record["call"] for record in shown["tensors"] if "call" in record})
    size = sum(file.stat().st_size for file in run.iterdir())
    return Cost(operators, bare.seconds, recorded.seconds, compared.seconds, size)


def judge(cases: Sequence[Case], folder: Path, keep: bool) -> Iterator[Verdict]:
    for case in cases:
        run = folder / case.name
        yield _hunt(case, run) if case.is_nan else _compare(case, run, folder / case.against)
        if not keep and all(other.against != case.name for other in cases):
            shutil.rmtree(run)
