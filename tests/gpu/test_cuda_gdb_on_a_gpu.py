"""cuda-gdb on a real CUDA program: at stops in the host's code and inside a kernel."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from harness import PROGRAMS, PYTHONPATH, Debugger, assert_same_bits, dbgext, line_of, results
from tracing import outputs

from dbgext import open_run

MEMORIES = ("plain", "pooled", "managed")
INPUT = np.arange(1, 33, dtype=np.float32).reshape(4, 8)
# Nothing can be installed for cuda-gdb's Python, so it borrows this one's packages.
VARIABLES = {
    "DBGEXT_GDB": "cuda-gdb",
    "PYTHONPATH": os.pathsep.join([PYTHONPATH, *sys.path]),
}

pytestmark = pytest.mark.skipif(
    not (shutil.which("nvcc") and shutil.which("cuda-gdb")),
    reason="nvcc and cuda-gdb are not both on the path",
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    program = tmp_path_factory.mktemp("engine") / "engine"
    subprocess.run(
        ["nvcc", "-g", "-G", "-arch=native", PROGRAMS / "gpu_engine.cu", "-o", program], check=True
    )
    return program


@pytest.fixture
def cuda_gdb(tmp_path, monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    return Debugger("gdb", tmp_path)


def saved(folder, name):
    return np.fromfile(folder / f"{name}.bin", np.float32).reshape(4, 8)


def test_doctor_loads_dbgext_in_it():
    done = dbgext("doctor", env=VARIABLES)
    assert done.returncode == 0 and "cuda-gdb" in done.stdout, done.stdout


def test_a_stop_on_the_host_reads_each_kind_of_memory(cuda_gdb, engine, tmp_path):
    dumps = [f"tensor-dump {name} {name}.npy --shape 4,8" for name in MEMORIES]
    out = cuda_gdb.run(engine, ["fpe-trap on", "break launched", "run", *dumps, "continue"])
    assert results(out.text) == ["result cudaSuccess"], out
    assert "a GPU has no traps" in out
    for name in MEMORIES:
        assert_same_bits(tmp_path / f"{name}.npy", saved(tmp_path, name))


def test_at_traces_a_host_function_with_pointers_on_the_device(engine, tmp_path):
    flags = ["--at", "layer", "--out", "out", "--shape", "4,8"]
    done = dbgext("run", "-o", "run", *flags, "--", engine, cwd=tmp_path, env=VARIABLES)
    assert results(done.stdout) == ["result cudaSuccess"], done.stderr
    run = open_run(tmp_path / "run")
    assert run.complete and len(outputs(run)) == len(MEMORIES), run.gaps
    for record, name in zip(outputs(run), MEMORIES):
        assert_same_bits(run.load(record), saved(tmp_path, name))


def test_a_stop_in_a_kernel_reads_global_shared_and_local_memory(cuda_gdb, engine, tmp_path):
    np.save(tmp_path / "expected.npy", INPUT)
    stop = [f"break {line_of('gpu_engine.cu', 'in the kernel')}", "run", "cuda block 0 thread 2"]
    dumps = ["tensor-dump in in.npy --shape 4,8", "tensor-dump row row.npy", "tensor-dump multiples own.npy"]
    shown, compared = "tensor-print row", "tensor-diff in expected.npy"
    out = cuda_gdb.run(engine, [*stop, *dumps, shown, compared, "tensor-print", "delete", "continue"])
    assert all("wrote" in out[dump] for dump in dumps), out
    for name, expected in {"in": INPUT, "row": INPUT[0], "own": np.float32([3, 6, 9])}.items():
        assert_same_bits(tmp_path / f"{name}.npy", expected)
    assert "float32" in out[shown] and "same" in out[compared] and "multiples" in out["tensor-print"]
    assert results(out.text) == ["result cudaSuccess"]
