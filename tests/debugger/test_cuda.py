"""CUDA's pointers at stops in the host's code, against the stand-in for the driver, in every debugger."""

import cuda_standin
import numpy as np
import pytest
from harness import Debugger, assert_same_bits, dbgext, line_of, need_dependency, need_program, results
from tracing import bare, outputs

from dbgext import open_run

LAYER = ["--at", "layer", "--in", "in", "--shape", "count", "--out", "out", "--shape", "count"]
VALUES = np.arange(12, dtype=np.float32) / 2 - 1


@pytest.fixture(params=["gdb", "lldb", "cuda-gdb"])
def debugger(request, tmp_path, monkeypatch):
    if request.param == "cuda-gdb":
        monkeypatch.setenv("DBGEXT_GDB", str(need_dependency("cuda-gdb") / "bin/cuda-gdb"))
    return Debugger(request.param.removeprefix("cuda-"), tmp_path)


@pytest.fixture(scope="module")
def program(build):
    """It is optimised, so that registers of every kind hold values at its stops."""
    driver = cuda_standin.driver()
    return build("cuda_tensors.cc", "-O1", driver, f"-Wl,-rpath,{driver.parent}")


def traced(folder, program, mode, *flags, env=None):
    done = dbgext("run", "-o", "run", *flags, "--", program, mode, cwd=folder, env=env)
    return open_run(folder / "run"), done


def test_a_copy_waits_for_kernels_and_harms_nothing(debugger, program, tmp_path):
    copies = {
        "tensor-dump hidden doubled.npy --shape 3,4": "wrote",
        "tensor-dump input part.npy --shape 3,4 --slice 1:,::2": "wrote",
        "tensor-dump transposed transposed.npy": "wrote",
        "tensor-diff input expected_values.npy": "same",
    }
    refusals = {
        "tensor-print wild --shape 3": "neither the program's memory nor CUDA's",
        "tensor-print input --shape 13": "could not copy the tensor (error 1)",
        "tensor-load transposed transposed.npy": "is in CUDA memory",
        "print transposed": "is in CUDA memory",
    }
    if debugger.name == "lldb":
        refusals["target variable transposed"] = refusals.pop("print transposed")
    own, others = (f"tensor-dump hidden {name}.npy --shape 12" for name in ("own", "others"))
    stuck = "tensor-print input --shape 12"
    commands = ["fpe-trap on", "break checkpoint", "run", "break cuMemcpyAsync", *copies, *refusals]
    commands += ["continue", own, "continue", others, "continue", "python import os"]
    commands += ["python os.environ['DBGEXT_DEVICE_TIMEOUT'] = '0.5'", stuck, "continue"]
    out = debugger.run([program, "stops"], commands)
    for command, expected in copies.items():
        assert expected in out[command] and out[command].count("copied from the device by CUDA") == 1, out
    for command, expected in refusals.items():
        assert expected in out[command] and "copied from" not in out[command], out
    matrix = VALUES.reshape(3, 4)
    files = {"doubled": 2 * matrix, "part": matrix[1:, ::2], "transposed": 2 * matrix.T}
    for name, expected in {**files, "own": 3 * VALUES, "others": 3 * VALUES}.items():
        assert_same_bits(tmp_path / f"{name}.npy", expected.copy())
    assert "did not finish in 0.5 s" in out[stuck]
    # Its own variables and errno are as they were, both captures have held, and no context is kept.
    assert results(out.text) == ["result 77.25 0 0"]
    assert out["run"].count("a GPU has no traps") == 1 and "dbgext run --stop-on nan" in out["run"]


def test_a_driver_whose_free_does_not_wait(program, tmp_path):
    """Each copy checks that by the clock, so one of them may miss it on a busy machine."""
    refused, dump = "tensor-print hidden --shape 12", "tensor-dump hidden hidden.npy --shape 12"
    allow = "python import os; os.environ['DBGEXT_CUDA_SYNCHRONIZE'] = '1'"
    commands = ["break checkpoint", "run", *[refused] * 5, allow, dump]
    out = Debugger("gdb", tmp_path).run([program, "stops"], commands, env={"STANDIN_FREE_DOES_NOT_WAIT": "1"})
    assert any("does not wait" in each and "DBGEXT_CUDA_SYNCHRONIZE=1" in each for each in out.all(refused))
    assert_same_bits(tmp_path / "hidden.npy", 2 * VALUES)


def test_at_records_what_the_kernels_computed(debugger, program, tmp_path):
    flags = ["--debugger", debugger.name, "--inputs", "--step-at", "layer", *LAYER]
    run, done = traced(tmp_path, program, "layers", *flags, "--at", "described", "--out", "tensor")
    assert run.complete and results(done.stdout) == bare(tmp_path, program, "layers"), done.stderr
    part = 2 * VALUES[4:]
    expected = [VALUES, 2 * VALUES, part, 3 * part, 2 * VALUES.reshape(3, 4).T, 3 * part, 12 * part]
    assert [each.step for each in run] == [0, 0, 1, 1, 1, 2, 2]
    for record, values in zip(run, expected):
        assert_same_bits(run.load(record), values.copy())
    first, second, _, third = outputs(run)
    makers = [run.graph.maker(each.seq).inputs[0].producer for each in (first, second, third)]
    assert makers == [None, first.seq, second.seq]


def test_at_on_a_line_and_a_function_at_once(program, tmp_path):
    line = ["--at", line_of("cuda_tensors.cc", "sum += layer"), "--out", "hidden", "--shape", "12"]
    run, done = traced(tmp_path, program, "nan", "--stop-on", "nan", *LAYER, *line)
    assert [each.nan for each in outputs(run)][:3] == [0, 0, 8] and done.returncode == 66, done.stderr
    assert_same_bits(run.load(outputs(run)[1]), 2 * VALUES)


def test_at_records_no_call_that_is_only_captured(program, tmp_path):
    run, done = traced(tmp_path, program, "capture", *LAYER)
    assert not run.complete and ["was being captured" in each.error for each in run] == [True, True]
    assert results(done.stdout) == ["result 0 0 0"]


@pytest.mark.parametrize(("mode", "gaps"), [("helper", 0), ("worker", 1)])
def test_cuda_gdb_stays_out_of_forks_and_one_that_never_execs_is_a_gap(program, tmp_path, mode, gaps):
    chosen = {"DBGEXT_GDB": str(need_dependency("cuda-gdb") / "bin/cuda-gdb")}
    run, _ = traced(tmp_path, program, mode, *LAYER, env=chosen)
    assert (
        len(outputs(run)) == 3 and ["cannot attach to a fork" in each for each in run.gaps] == [True] * gaps
    )


def test_cuda_gdb_is_taken_where_it_is_the_only_debugger(program, tmp_path):
    (folder := tmp_path / "bin").mkdir()
    (folder / "cuda-gdb").symlink_to(need_dependency("cuda-gdb") / "bin/cuda-gdb")
    only = {"PATH": str(folder), "DBGEXT_GDB": "", "DBGEXT_LLDB": ""}
    done = dbgext("doctor", env=only)
    assert done.returncode == 0 and "NVIDIA (R) cuda-gdb" in done.stdout
    assert traced(tmp_path, program, "layers", "--max-ops", 1, *LAYER, env=only)[0].records
    assert "fpe-trap: off" in dbgext("cuda-gdb", "-batch", "-ex", "fpe-trap status", env=only).stdout
    (folder / "lldb").symlink_to(need_program("true"))
    assert "gdb is not installed" in dbgext("gdb", env=only).stderr
