"""Cases recorded from real torch, Paddle and oneDNN processes by `dbgext run`."""

import dataclasses
import importlib.util
import json
import platform
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import dbgext

from dbgext import RunWriter, open_run
from faults.case import Case

PROGRAMS = Path(__file__).parent / "programs"
HEALTHY = "healthy, real"
IS_X86 = platform.machine() == "x86_64"


def record(folder, label, *command, inputs=False, **environment):
    flags = ["--inputs"] * inputs
    done = dbgext("run", "-o", label, *flags, "--", *command, cwd=folder, env=environment)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return open_run(folder / label)


def _part(run, records):
    """Return the run with only some of its records, and their share of its graph."""
    steps, graph = {item.seq: item.step for item in records}, run.graph
    operators = [
        dataclasses.replace(operator, step=steps[operator.outputs[0]])
        for operator in graph
        if operator.outputs and operator.outputs[0] in steps
    ]
    outputs = [seq for seq in graph.step_outputs if seq in steps]
    results = [
        result._replace(step=steps[result.record]) for result in graph.results if result.record in steps
    ]
    return dataclasses.replace(run, records=records, graph=type(graph)(operators, outputs, results))


def _nth(run, pattern, number):
    """Tells the records of one use of an operator."""
    uses = list(dict.fromkeys((item.call, item.op) for item in run if re.search(pattern, item.op)))
    return lambda item: (item.call, item.op) == uses[number]


def _cases(runtime, scenarios, parts, references, pattern="{}"):
    assert len(parts) == len(scenarios)
    for scenario, part in zip(scenarios, parts):
        label, reference = (
            f"{runtime} {scenario['model']}, {scenario['label']}",
            references[scenario["model"]],
        )
        if scenario["culprit"]:
            op, number = scenario["culprit"]
            culprit = _nth(part, pattern.format(op), number)
            yield Case(label, f"real {runtime}", part, reference, culprit, tuple(scenario["causes"]))
        elif part is not reference:
            yield Case(label, HEALTHY, part, reference)


def _torch_scenarios(folder, label, seed, extent, **environment):
    """One process runs them all, since starting torch takes longer than they do."""
    run = record(folder, label, sys.executable, PROGRAMS / "torch_models.py", seed, extent, **environment)
    marks = [place for place, item in enumerate(run) if item.op.startswith("eye")]
    parts = [_part(run, run.records[start + 1 : stop]) for start, stop in zip(marks[::2], marks[1::2])]
    scenarios = json.loads((folder / "scenarios.json").read_text())
    settings = "".join(f", {name}={value}" for name, value in environment.items())
    return [{**scenario, "label": scenario["label"] + settings} for scenario in scenarios], parts


def torch_cases(folder, seed):
    """The reference has other kernels and another thread count, so every pair holds real rounding noise."""
    scenarios, parts = _torch_scenarios(
        folder,
        "reference",
        seed,
        "healthy",
        ATEN_CPU_CAPABILITY="default",
        ONEDNN_MAX_CPU_ISA="SSE41",
        OMP_NUM_THREADS="1",
    )
    references = {scenario["model"]: part for scenario, part in zip(scenarios, parts)}
    pattern = r"^{}(\.|$)"
    yield from _cases(
        "torch", *_torch_scenarios(folder, "all", seed, "all", OMP_NUM_THREADS="2"), references, pattern
    )


def paddle_cases(folder, seed):
    command = [sys.executable, PROGRAMS / "paddle_models.py", str(seed)]
    subprocess.run([*command, "save"], cwd=folder, check=True, capture_output=True)
    run = record(folder, "all", *command, "run")
    steps = sorted({item.step for item in run})
    parts = [
        _part(run, [dataclasses.replace(item, step=0) for item in run if item.step == step]) for step in steps
    ]
    scenarios = json.loads((folder / "scenarios.json").read_text())
    yield from _cases("Paddle", scenarios, parts, {"cnn": parts[0]})
    yield Case("Paddle cnn, plain against oneDNN", HEALTHY, parts[0], parts[1])
    if importlib.util.find_spec("torch"):
        twin = record(folder, "twin", sys.executable, PROGRAMS / "torch_twin.py", seed)
        scenarios = [{**scenario, "label": f"{scenario['label']}, against torch"} for scenario in scenarios]
        yield from _cases("Paddle", scenarios, parts, {"cnn": twin})


def onednn_cases(folder, seed, flags):
    program = folder / "convolutions"
    subprocess.run(["g++", "-O1", PROGRAMS / "onednn_convolutions.cc", "-o", program, *flags], check=True)
    old, new = (
        record(folder, isa, program, seed, "f32", inputs=True, ONEDNN_MAX_CPU_ISA=isa)
        for isa in ("SSE41", "AVX2")
    )
    yield Case("oneDNN float32, SSE41 against AVX2", HEALTHY, old, new)
    yield Case(
        "oneDNN float32, AVX2 against no cap", HEALTHY, new, record(folder, "uncapped", program, seed, "f32")
    )
    for mode in ("int7", "int8"):
        run = record(folder, mode, program, seed, mode, ONEDNN_MAX_CPU_ISA="AVX2")
        with RunWriter(folder / f"exact-{mode}") as exact:
            exact.add("sums", np.load(folder / "expected_sums.npy"))
        if mode == "int7":
            yield Case("oneDNN int8 without VNNI, 7-bit activations", HEALTHY, run, exact.path)
        elif IS_X86:
            culprit = _nth(run, "convolution", 0)
            yield Case("oneDNN int8 without VNNI", "real oneDNN", run, exact.path, culprit, ("saturation",))
