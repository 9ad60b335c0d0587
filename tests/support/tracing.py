"""Recording real programs."""

import base64
import itertools
import json
import math
import subprocess

import numpy as np
from harness import TIMEOUT, dbgext, need_debugger, results

from dbgext import open_run


def bare(folder, *program, env=None):
    done = subprocess.run(
        list(map(str, program)), cwd=folder, capture_output=True, text=True, timeout=TIMEOUT, env=env
    )
    assert done.returncode == 0, done.stderr
    return results(done.stdout)


def without_symbols(debugger):
    """Reading the symbols of a large framework is most of a session's time, and no step needs them."""
    if debugger.name == "gdb":
        return ["starti", "set auto-solib-add off", "alias go=continue"]
    return ["settings set target.preload-symbols false", "command alias go run"]


def record(folder, program, *flags, debugger="gdb", env=None):
    """The run, and the results that the program printed. With no debugger, it is recorded from inside."""
    if debugger:
        need_debugger(debugger)
    choice, name = (
        ["--debugger", debugger] if debugger else ["--recorder", "inprocess"],
        debugger or "inprocess",
    )
    done = dbgext("run", *choice, "-o", name, "--overwrite", *flags, "--", *program, cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return open_run(folder / name), results(done.stdout)


def record_variants(folder, program, variants, *flags, env=None):
    """Return for each variant its run and its expected.npy. The program uses programs/variants.py."""
    done = dbgext("run", "-o", "all", *flags, "--", *program, *variants.split(), cwd=folder, env=env)
    assert done.returncode == 0, done.stderr
    return {
        name: (open_run(folder / "all" / f"process_{number}"), folder / name / "expected.npy")
        for number, name in enumerate(variants.split())
    }


def record_in_both(folder, program, *flags, env=None):
    """Both debuggers must give the same complete manifest, hashes included, and the same results."""
    (run, printed), (other, other_printed) = (
        record(folder, program, "--hash", *flags, debugger=name, env=env) for name in ("gdb", "lldb")
    )
    assert run.complete, run.gaps
    assert [{**each.to_json(), "thread": 0} for each in run] == [
        {**each.to_json(), "thread": 0} for each in other
    ]
    assert printed == other_printed and other.complete
    return run, printed


def outputs(run, **fields):
    wanted = {"role": "output", **fields}
    return [each for each in run if all(getattr(each, key) == value for key, value in wanted.items())]


def _lines(run, name):
    path = run.path / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def assert_same_run(run, other):
    """Line by line and bit by bit, but for thread ids and the order in which float64 sums were taken."""
    assert (run.gaps, run.info.get("finding")) == (other.gaps, other.info.get("finding"))
    assert {each.name for each in run.path.glob("*.npy")} == {each.name for each in other.path.glob("*.npy")}
    for name in ("manifest.jsonl", "operators.jsonl", "steps.jsonl", "updates.jsonl"):
        for ours, theirs in itertools.zip_longest(_lines(run, name), _lines(other, name), fillvalue={}):
            if ours.get("mean") is not None and theirs.get("mean") is not None:
                scale = max(abs(ours["min"]), abs(ours["max"]))
                assert abs(ours.pop("mean") - theirs.pop("mean")) <= 1e-6 * scale, ours
            if "sketch" in ours and "sketch" in theirs:
                norm = ours.pop("norm")
                assert math.isclose(norm, theirs.pop("norm"), rel_tol=1e-12), ours
                if ours["sketch"] != theirs["sketch"]:
                    sums = [np.frombuffer(base64.b64decode(each.pop("sketch"))) for each in (ours, theirs)]
                    assert "float32" not in ours["dtype"] and np.allclose(*sums, 0, 1e-13 * norm), ours
            assert {**ours, "thread": 0} == {**theirs, "thread": 0}
            for file in filter(None, (each.get("file") for each in (ours, *ours.get("inputs", ())))):
                assert (run.path / file).read_bytes() == (other.path / file).read_bytes(), file


def with_both(program, *flags, status=0, gaps=frozenset(), env=None):
    """Both recorders must write the same run here. Gives the in-process one, and what that printed."""
    done = [
        dbgext("run", "--recorder", name, "-o", name, *flags, "--", *program, env=env)
        for name in ("inprocess", "debugger")
    ]
    assert [each.returncode for each in done] == [status, status], done[0].stderr
    assert results(done[0].stdout) == results(done[1].stdout)
    assert_same_run(run := open_run("inprocess"), open_run("debugger"))
    assert {gap.code for gap in run.gaps} == gaps and run.info["recorder"] == "inprocess", run.gaps
    return run, done[0]
