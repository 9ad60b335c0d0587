"""A folder of cases: records their runs, and lists those whose saved outputs bear them out.

cases.jsonl                    one line for each case
drops.json                     how many candidates were dropped, and why
ARCHITECTURE-SEED/plan.json    the cases that were chosen
ARCHITECTURE-SEED/NAME/        a recipe, inputs, weights or an export, outputs.npz, and the recording in run/
ARCHITECTURE-SEED-train/       the same for training, and the checkpoint that a resumed run starts from
"""

from __future__ import annotations

import collections
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from .ways import WAYS, distance, import_paths, is_exported, is_fault

CASES, DROPS, PLAN = "cases.jsonl", "drops.json", "plan.json"
CHECKPOINT = "checkpoint.pt"
_RUNS_OF_A_SERVER = 60


def plans(corpus: Path) -> dict[Path, dict[str, Any]]:
    return {path.parent: json.loads(path.read_text()) for path in sorted(corpus.glob(f"*/{PLAN}"))}


def _dbgext_run(corpus: Path, output: Path, flags: list[str], program: list[Any], way: str) -> None:
    shutil.rmtree(output, ignore_errors=True)
    command = [sys.executable, "-m", "dbgext", "run", "-o", output, *flags, "--", sys.executable, *program]
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(corpus / "inductor")}
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    environment["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], *import_paths(way)])
    with (corpus / "recording.log").open("a") as log:
        subprocess.run(command, cwd=corpus, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _keep(run: Path, folder: Path) -> None:
    """Put a new recording and its program's outputs in the place of the old ones."""
    shutil.rmtree(folder / "run", ignore_errors=True)
    (folder / "outputs.npz").unlink(missing_ok=True)
    if (folder / "saved.npz").exists():
        (folder / "saved.npz").rename(folder / "outputs.npz")
    run.rename(folder / "run")


def _record_recipes(corpus: Path, folders: list[Path], runtime: str) -> None:
    output, program = corpus / "recording", ["-m", f"{__package__}.in_torch", *folders]
    flags, way = (["--trace", "jax"], "jax") if runtime == "JAX" else ([], "again")
    _dbgext_run(corpus, output, ["--recorder", "inprocess", *flags], program, way)
    runs = [output / f"process_{number}" for number in range(len(folders))] if len(folders) > 1 else [output]
    if len(list(output.glob("**/run.json"))) != len(runs) or not all(map(Path.exists, runs)):
        sys.exit(f"{output} does not hold {len(runs)} runs; see {corpus / 'recording.log'}")
    for run, folder in zip(runs, folders):
        _keep(run, folder)
    shutil.rmtree(output, ignore_errors=True)


def record(corpus: Path, again: bool = False, ways: list[str] | None = None) -> None:
    """Record each run that the corpus lacks. With `again`, replace those of `ways`, or all."""
    waiting = {}
    for group, plan in plans(corpus).items():
        runs = {case["name"]: case["way"] for case in plan["cases"]}
        for name, way in {"reference": "reference", **runs}.items() if runs else ():
            if (again and (not ways or way in ways)) or not (group / name / "run").exists():
                waiting[group / name] = way
    in_torch = [folder for folder, way in waiting.items() if not is_exported(way) and way != "jax"]
    in_torch.sort(key=lambda folder: waiting[folder] == "compile")  # the slow ones last
    in_jax = [folder for folder, way in waiting.items() if way == "jax"]
    for runtime, folders in (("PyTorch", in_torch), ("JAX", in_jax)):
        for start in range(0, len(folders), _RUNS_OF_A_SERVER):
            print(f"recording {runtime}: {start} of {len(folders)} runs", flush=True)
            _record_recipes(corpus, folders[start : start + _RUNS_OF_A_SERVER], runtime)
            write_cases(corpus)  # what is recorded so far can be scored
    for folder in (folder for folder, way in waiting.items() if is_exported(way)):
        print(f"recording {folder.relative_to(corpus)}", flush=True)
        program = "in_openvino.py" if waiting[folder] == "openvino" else "in_onnxruntime.py"
        _dbgext_run(
            corpus, folder / "recording", [], [Path(__file__).with_name(program), folder], waiting[folder]
        )
        _keep(folder / "recording", folder)


def without_values(corpus: Path, run: str) -> str:
    """Return a copy of a run that is what --stats-only would have recorded."""
    copy = corpus / f"{run}-sketches"
    shutil.rmtree(copy, ignore_errors=True)
    copy.mkdir()
    for path in (corpus / run).glob("*.json*"):
        text = re.sub(r'"file": "\d[^"]*"', '"file": null', path.read_text())
        (copy / path.name).write_text(re.sub(r', "(file|values_in)": "[^"]*"', "", text))
    return f"{run}-sketches"


def _error(group: Path, case: dict[str, Any]) -> float | None:
    """Return how far a recorded program's outputs are from the reference's, or None if either failed."""
    paths = [group / name / "outputs.npz" for name in (case["name"], "reference")]
    if not all(map(Path.exists, paths)):
        return None
    return distance(*(dict(np.load(path)) for path in paths), case["way"], case["is_left_padded"])


def _why_dropped(case: dict[str, Any], error: float | None, twins_error: float | None) -> str | None:
    if error is None or twins_error is None:
        return "a program fails or is not recorded"
    if not twins_error <= WAYS[case["way"]].near:
        return "a recorded twin is not near the reference"
    if case["change"] and not is_fault(error, twins_error):
        return "a recorded change has a borderline effect"
    return None


def _truth(group: Path, case: dict[str, Any]) -> dict[str, Any] | None:
    """Return a case's truth. Under OpenVINO its nodes are those that fuse the first wrong layers."""
    if not case["truth"] or case["way"] != "openvino":
        return case["truth"]
    layers, wrong = json.loads((group / case["name"] / "layers.json").read_text()), {*case["truth"]["nodes"]}
    # OpenVINO lists a product with a bias only by its Add.
    lost = wrong - {layer for held in layers.values() for layer in held}
    wrong |= {layer.replace("/aten::linear/MatMul", "/aten::linear/Add") for layer in lost}
    return {**case["truth"], "nodes": [node for node, held in layers.items() if wrong & {node, *held}]}


def write_cases(corpus: Path) -> int:
    """Write cases.jsonl and drops.json, and return the number of cases."""
    lines, drops = [], collections.Counter()
    for group, plan in plans(corpus).items():
        drops.update(plan["drops"])
        errors = {case["name"]: _error(group, case) for case in plan["cases"]}
        for case in plan["cases"]:
            name, way = case["name"], case["way"]
            if reason := _why_dropped(case, errors[name], errors[way]):
                drops[reason] += 1
                continue
            fields = {
                "id": f"{group.name}/{name}",
                "architecture": plan["architecture"],
                "way": way,
                "actual": f"{group.name}/{name}/run",
                "reference": f"{group.name}/reference/run",
                "flags": WAYS[way].flags,
                "error": errors[name] if np.isfinite(errors[name]) else None,
                "twins_error": errors[way],
            }
            lines.append(
                json.dumps({**fields, "change": case["change"], "truth": _truth(group, case)}) + "\n"
            )
    (corpus / CASES).write_text("".join(lines))
    (corpus / DROPS).write_text(json.dumps(dict(drops.most_common()), indent=1) + "\n")
    return len(lines)
