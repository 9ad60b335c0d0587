"""Hand-written engines: several --at, lines, inlined calls, and names of templates."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, assert_same_bits, clang, dbgext, line_of, need_program
from tracing import outputs, record

from dbgext import open_run

EXAMPLE = ROOT / "examples/transformer"
AFTER_ADD = line_of("inlined.cc", "after add_one")


def firsts(run):
    return [(each.name, run.load(each).ravel()[0]) for each in run]


def trace(debugger, program, flags):
    return record(debugger.folder, [program], *flags.split(), debugger=debugger.name)[0]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_functions_lines_and_inlined_calls_in_one_run(debugger, build, level):
    flags = "--in x --shape 4 --out x --shape 4 --at add_one --at advance --out cursor --shape n "
    flags += f"--at {AFTER_ADD} --out x --shape 4 --at scale --in in --shape n --out out --shape n"
    run = trace(debugger, build("inlined.cc", level), flags)
    expected = []
    for n in (1, 2, 3):
        expected += [("add_one:in0", n - 1), ("add_one", n), (AFTER_ADD, n), ("scale:in0", n), ("scale", n)]
    expected += [("scale:in0", 3), ("scale", 3), ("advance", 13), ("add_one:in0", 13), ("add_one", 14)]
    assert run.complete, run.gaps
    assert firsts(run) == expected
    assert all(len(set(run.load(each))) == 1 and each.depth == 0 for each in run)
    assert run.info["filters"]["at"] == ["add_one", "advance", AFTER_ADD, "scale"]
    assert outputs(run)[0].source.endswith(line_of("inlined.cc", "add_one(x, 4)"))


def test_arguments_and_edges(debugger, build):
    flags = "--at add_one --out data --shape 4 --at scale --in in --shape n --out out --shape n"
    run = trace(debugger, build("inlined.cc", "-O0"), flags)
    added, scaled = list(run.graph.operators)[4:6]
    assert scaled.arguments == {"n": 4, "factor": 0.1, "is_last": True, "mode": "kFused"}
    assert [(each.parameter, each.producer) for each in scaled.inputs] == [("in", added.outputs[0])]


def test_what_the_optimiser_has_hidden_is_said(debugger, build):
    flags = "--at bump --in data --shape 1 --out data --shape 1 --at look --out data --shape n"
    flags += " --at misspelt --out x"
    run = trace(debugger, build("inlined.cc", "-O2"), flags)
    assert {each.op for each in run} == {"look"}
    assert any("bump was inlined" in gap and "-fno-inline" in gap for gap in run.gaps)
    assert "the hook at misspelt never fired" in run.gaps


def test_debug_info_that_gives_every_call_the_first_row(debugger, build):
    run = trace(debugger, build("inlined_rows.cc", "-O2"), "--at softmax --in x --shape n --out y --shape n")
    values = [run.load(each) for each in run]
    assert run.complete and len({x.tobytes() for x in values[::2]}) == 3, run.gaps
    assert_same_bits(values[0], np.sin(np.arange(5.0) ** 2).astype("f4"))
    for x, y in zip(values[::2], values[1::2]):
        np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(), 1e-5)


def test_a_line_in_an_unrolled_loop_has_all_its_turns(debugger, build):
    program = build("inlined.cc", "-O2", "-funroll-loops", compiler=clang())
    run = trace(debugger, program, f"--at {AFTER_ADD} --out x --shape 4")
    assert [value for _, value in firsts(run)] == [1, 2, 3] and run.complete


def test_templates_and_globs(debugger, build, tmp_path):
    bare, register = build("inlined.cc", "-O1", "-g0"), "--out $rdi --shape 1 --dtype f32"
    both = [("phi::ConvKernel", 6), ("phi::PoolKernel", 12)]
    run = trace(debugger, bare, f"--at phi::ConvKernel --at PoolKernel {register} --step-at phi::Pool*")
    assert firsts(run)[:2] == both and len(run) == 3
    run = trace(debugger, build("inlined.cc", "-O0"), "--at *::*Kernel --out x --shape 1")
    assert firsts(run) == [*both, ("phi::ConvKernel", 1)]
    show = "tensor-print $rdi --shape 1 --dtype i32"
    commands = ["break-seq phi::ConvKernel x2", "fpe-trap on --during phi::*Kernel", "run", show, "continue"]
    out = debugger.run(bare, [*commands, "break-seq *Pool*", "run"])
    assert "reached `phi::ConvKernel x2`" in out.all("run")[0] and "max 0" in out[show]
    assert "never" not in out["continue"] and "reached `*Pool*`" in out.all("run")[1]


@pytest.fixture
def example(debugger, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(ROOT), "PATH": path}}
    options.update(check=True, timeout=TIMEOUT)
    subprocess.run([sys.executable, EXAMPLE / "reference.py"], **options)

    def traced(*flags):
        compiler = [need_program("cc"), "-O2", "-g", *flags]
        subprocess.run([*compiler, EXAMPLE / "engine.c", "-o", "engine", "-lm"], **options)
        subprocess.run([EXAMPLE / "trace.sh", "--debugger", debugger.name], **options)
        return open_run(tmp_path / "actual")

    return traced


def assert_as_in_numpy(run, folder):
    reference = open_run(folder / "reference")
    assert [(each.name, each.step) for each in outputs(run)] == [(each.name, each.step) for each in reference]
    for ours, theirs in zip(outputs(run), reference):
        np.testing.assert_allclose(run.load(ours), reference.load(theirs), atol=1e-5)


def test_the_transformer_against_numpy(example, tmp_path):
    run = example()
    assert run.complete, run.gaps
    assert_as_in_numpy(run, tmp_path)
    assert dbgext("diff", "actual", "reference", cwd=tmp_path).returncode == 0
    example("-DWRONG_ROPE")
    first = json.loads(dbgext("diff", "actual", "reference", "--json", cwd=tmp_path).stdout)["first"]
    assert (first["op"], first["step"]) == ("rope", 1)


def test_the_transformer_with_every_kernel_inlined_has_no_wrong_value(example, tmp_path):
    run = example("-DKERNEL=static inline __attribute__((always_inline))")
    assert_as_in_numpy(run, tmp_path)
    assert run.complete and len(outputs(run)) > 64, run.gaps
