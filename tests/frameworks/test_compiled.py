"""Kernels of torch.compile. The first recording compiles them, and the rest find a warm cache."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAMS, assert_same_bits, dbgext, line_of, need_package, need_program
from tracing import assert_same_run, bare, outputs, record

from dbgext import compare

PROGRAM = [sys.executable, PROGRAMS / "torch_compiled.py"]


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """Its variables. The second spares Inductor a trial compilation for each instruction set."""
    need_package("torch")
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(tmp_path_factory.mktemp("any.näme")),
        "TORCHINDUCTOR_VEC_ISA_OK": "1",
    }


@pytest.fixture(scope="module")
def recorded(cache, tmp_path_factory):
    def record_it(*words, debugger=None):
        return record(
            tmp_path_factory.mktemp("run"), [*PROGRAM, *words], "--inputs", debugger=debugger, env=cache
        )

    return record_it


@pytest.fixture(scope="module")
def compiled(recorded):
    return recorded("compile")


def test_each_kernel_is_an_operator(compiled, cache, tmp_path):
    run, printed = compiled
    assert run.complete and printed == bare(tmp_path, *PROGRAM, "compile", env={**os.environ, **cache})
    code = "".join(each.read_text() for each in Path(cache["TORCHINDUCTOR_CACHE_DIR"]).glob("*/c*.py"))
    generated = re.findall(r"^(cpp_\w+) = async_compile", code, re.MULTILINE)
    for step in range(2):
        kernels = [each for each in run.graph if each.kind == "compiled" and each.step == step]
        assert sorted(each.op for each in kernels) == sorted(generated) and len(generated) > 3
        assert all(given.producers or given.is_weight for each in kernels for given in each.inputs)
        expected = np.load(tmp_path / f"expected_{step}.npz")
        y = next(each for each in outputs(run, step=step) if each.seq in run.graph.step_outputs)
        assert_same_bits(run.load(y), expected["y"])
        assert y.source.endswith(line_of("torch_compiled.py", "the last layer"))
        gradients = [
            run.load(each) for each in outputs(run, step=step, phase="backward") if "cpp_" in each.op
        ]
        assert any(np.array_equal(each, expected["norm"]) for each in gradients)
    assert {"var_mean", "tanh", "mul"} <= set(kernels[0].arguments["fused"])
    assert all("torch_compiled.py:" in each.source for each in run)  # so none is the compiler's own


def test_a_debugger_writes_the_same_run(compiled, recorded):
    run, printed = recorded("compile", debugger="gdb")
    assert_same_run(run, compiled[0])
    assert printed == compiled[1]


def test_the_lines_are_this_programs_when_another_filled_the_cache(compiled, cache, tmp_path):
    (tmp_path / "moved.py").write_text("\n" + PROGRAM[1].read_text().partition("\nnet = ")[0])
    loop = "net = " + PROGRAM[1].read_text().partition("\nnet = ")[2]
    (tmp_path / "main.py").write_text(f"from moved import *\n{loop}")
    before = set(Path(cache["TORCHINDUCTOR_CACHE_DIR"]).glob("*/c*.py"))
    run, _ = record(tmp_path, [sys.executable, "main.py", "compile"], debugger=None, env=cache)
    assert before == set(Path(cache["TORCHINDUCTOR_CACHE_DIR"]).glob("*/c*.py"))
    ours, theirs = ([each.source for each in outputs(one) if "cpp_" in each.op] for one in (run, compiled[0]))
    expected = [
        re.sub(r".*:(\d+)", lambda at: f"{tmp_path}/moved.py:{int(at[1]) + 1}", each) for each in theirs
    ]
    assert ours == expected and len(set(ours)) > 2


def test_check_replays_the_library_calls(compiled):
    done = dbgext("check", compiled[0].path)
    assert done.returncode == 1 and done.stdout.startswith("inconclusive"), done.stdout
    assert "it is compiled code" in done.stdout
    assert "mm.out" not in done.stdout


def test_it_is_the_same_as_eager_until_a_gradient_is_wrong(compiled, recorded):
    eager = recorded("eager")[0]
    assert compare(compiled[0], eager).same
    first = compare(recorded("compile", "wrong")[0], eager).first
    assert re.match("cpp_fused.*_pow_.*tanh_backward", first.op) and first.measured_record.step == 0


@pytest.mark.parametrize("debugger", [None, "gdb"])
def test_only_a_debuggers_run_is_incomplete_once_tritons_driver_is_loaded(debugger, tmp_path):
    """A look-alike, since the real library is built only beside a GPU."""
    need_package("torch")
    compiler = [need_program("gcc"), "-shared", "-fPIC", "-o", tmp_path / "cuda_utils.so", "-xc", "-"]
    subprocess.run(compiler, input=b"void PyInit_cuda_utils(void) {}", check=True)
    program = "import ctypes, torch; x = torch.ones(2); ctypes.CDLL('./cuda_utils.so'); x + 1"
    run, _ = record(tmp_path, [sys.executable, "-c", program], debugger=debugger)
    assert list(map(str, run.gaps)) == ["the generated kernels of Triton cannot be seen"] * bool(debugger)
