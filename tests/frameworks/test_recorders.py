"""The recorder inside the process writes the same run as the debugger's, and leaves the program alone."""

import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import DBGEXT, PROGRAMS, PYTHONPATH, TIMEOUT, cold_cache, dbgext, need_package, results
from tracing import assert_same_run, bare, outputs, record, with_both

from dbgext import open_run
from dbgext.capture.sources.shim import build as build_module
from dbgext.capture.sources.shim.shims import Shim, shims
from dbgext.capture.sources.shim.survey import Survey
from dbgext.runs.gaps import GapCode
from dbgext.support.errors import DbgextError
from dbgext.support.procfs import descendants_of, parent_of

CASES = [sys.executable, PROGRAMS / "torch_recorders.py"]
GRAPH = [sys.executable, PROGRAMS / "torch_graph.py"]
CALLS = [sys.executable, PROGRAMS / "torch_cases.py"]


@pytest.fixture(autouse=True)
def torch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", PYTHONPATH)
    return need_package("torch")


def start(*words, **options):
    command = [*DBGEXT, "run", "-o", "run", *map(str, words)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def codes(run):
    return {gap.code for gap in run.gaps}


@pytest.mark.parametrize("flags", [["--stats-only"], [], ["--keep-last", 5]])
def test_every_type_and_repeated_steps(tmp_path, flags):
    cases = ["steps"] if "--keep-last" in flags else ["types_and_strides", "steps"]
    run, done = with_both([*CASES, *cases], *flags)
    results_of_steps = [(each.step, each.op) for each in run if each.seq in run.graph.step_outputs]
    steps = range(4 if "--keep-last" in flags else 0, 9)
    assert results_of_steps == [(step, op) for step in steps for op in ("matmul", "mean")]
    if "--stats-only" in flags:
        assert results(done.stdout) == bare(tmp_path, *CASES, "types_and_strides", "steps")


def test_inputs_hashes_and_a_budget_for_some_steps():
    flags = ["--inputs", "--hash", "--step=5:7", "--budget=20K"]
    run, done = with_both([*CASES, "steps"], *flags)
    assert run.records[0].file and not run.records[-1].file
    assert {each.step for each in run} == {5, 6} and len(results(done.stdout)) == 1


def test_weights_that_change_unseen(build, tmp_path):
    def weights(run):
        tables = (each.inputs[0] for each in run.graph if each.op == "embedding")
        return [f"result {each.name} {each.hash}" for each in tables]

    program = [sys.executable, PROGRAMS / "torch_weights.py"]
    for debugger in ("gdb", None):
        run, printed = record(tmp_path, program, "--stats-only", debugger=debugger)
        assert weights(run) == printed
    # Under a seccomp filter the kernel is not asked which pages were written.
    command = [build("no_ptrace.cc"), *DBGEXT, "run", "-o", "run", "--stats-only", "--", *program]
    subprocess.run(command, capture_output=True, timeout=TIMEOUT, check=True)
    assert weights(open_run("run")) == printed


def test_templates_notice_a_write_that_no_operator_made(tmp_path):
    program = [*CASES, "steps_with_a_write"]
    run, _ = record(tmp_path, program, debugger=None)
    (tmp_path / "slow").mkdir()
    assert_same_run(run, record(tmp_path / "slow", program, "--max-ops", 10**6, debugger=None)[0])
    assert [(each.step, each.scope) for each in outputs(run, op="write")] == [(4, "layers.0")]


def test_wrapper_subclasses_and_float4():
    need_package("safetensors")
    run, done = with_both([*CASES, "wrapped_and_packed"], "--inputs")
    assert [each.name for each in run if each.op == "input"] == ["input.codes", "input.scale"]
    assert {x.name for each in run.graph for x in each.inputs} == {None, "0.gain.codes", "0.gain.scale"}
    codes, scale = (each for each in run.graph.results if each.kind == "output")
    assert (codes.name, scale.name) == ("codes", "scale")
    assert [f"result {run.load(run.records[codes.record]).tolist()}"] == results(done.stdout)
    values = np.array([[0, 0.5, 1, 1.5, 2, 3], [4, 6, -0.5, -1, -4, -6]])
    expected = [values, values.T, values[:, 2:4], values[:, 2:], np.tile(values, (2, 1))]
    packed = outputs(run, dtype="float4_e2m1fn")
    assert [run.load(each).tolist() for each in packed[:5]] == [each.tolist() for each in expected]
    assert open_run("pairs.safetensors").load("pairs").tolist() == values.tolist()


def test_a_shim_is_compiled_once_whatever_becomes_of_it(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "shim.cc").touch()
    monkeypatch.setattr(build_module, "sources_of", lambda runtime: tmp_path)
    monkeypatch.setitem(shims(), "own", Shim("libown.so", lambda library: [], None, "own"))

    def refuse(shim):
        raise DbgextError("it failed its check")

    for source, cause in (("nonsense", "does not compile"), ("int fine;", "failed its check")):
        (tmp_path / "shim.cc").write_text(source)
        said = []
        for _ in range(2):
            with pytest.raises(DbgextError, match=cause):
                build_module.build_shim("own", Path(sys.executable), tmp_path, refuse, said.append)
        assert len(said) == 1


def test_every_kind_of_call():
    with_both([*CALLS, "shapes_of_results", "partly_written", "checkpointed_and_scripted"])


def test_random_views_and_writes_under_a_filter():
    flags = ["--stats-only", "--op", "full,zeros,clone,t,slice,select,detach,add_,copy_", "--max-ops", 400]
    assert len(with_both([*GRAPH, "random_programs"], *flags)[0].graph.operators) == 400


def test_templates_write_what_the_recorder_would():
    """With --max-ops there are none. Many of these views and writes in place are repeats."""
    for name, flags in (("templates", []), ("recorder", ["--max-ops", 10**6])):
        dbgext("run", "-o", name, "--stats-only", *flags, "--", *GRAPH, "random_programs", 50)
    assert_same_run(run := open_run("templates"), open_run("recorder"))
    assert run.complete and len(run) > 2000


def test_a_nan_in_a_long_job():
    flags = ["--stop-on", "nan", "--stats-only", "--keep-last", 2]
    run, done = with_both([*CASES, "steps", "nan_later"], *flags, status=66)
    assert (run.info["finding"]["op"], run.info["finding"]["step"]) == ("log_", 15)
    assert "erased by nan_to_num" in done.stderr and "result finished" not in done.stdout
    assert run.load(next(each for each in run if each.role == "input" and each.file)).max() < -99
    weights = [each for operator in run.graph for each in operator.inputs if each.name]
    assert weights and not any(each.hash for each in weights)


def test_replacing_outputs(tmp_path):
    program = [sys.executable, PROGRAMS / "torch_faults.py"]
    _, healthy = record(tmp_path, program, debugger=None)
    (tmp_path / "inprocess").rename("good")
    run, done = with_both([*program, "faulty"], "--replace-from", "good")
    assert results(done.stdout) == healthy and any(each.replaced for each in run)


def test_children_of_a_script_without_ptrace(tmp_path, build):
    (tmp_path / "run.sh").write_text(f"{CASES[0]} {CASES[1]} children\nexit 7\n")
    command = [build("no_ptrace.cc"), *DBGEXT, "run", "-o", "run", "--", "bash", "run.sh"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    job = open_run("run")
    assert done.returncode == 7 and job.complete, done.stderr
    assert [outputs(part, op="add.Tensor")[-1].max for part in job.ranks.values()] == [2, 4, 6, 8]
    assert job.ranks[0].info["notes"] == ["data loader workers left unrecorded: 1"]


def test_a_crash_keeps_all_that_came_before():
    done = dbgext("run", "-o", "run", "--", *CASES, "crash")
    run = open_run("run")
    assert done.returncode == -signal.SIGSEGV and codes(run) == {GapCode.UNFINISHED}
    assert run.load(outputs(run, op="add.Tensor")[-1]).tolist() == [201] * 4096


def test_a_program_that_closes_every_descriptor():
    done = dbgext("run", "-o", "run", "--stats-only", "--", *CASES, "close_descriptors")
    assert (done.returncode, results(done.stdout)[-1]) == (3, "result 4.0")
    (gap,) = open_run("run").gaps
    assert "closed dbgext's socket" in gap


def test_a_writer_that_is_killed(tmp_path):
    with start("--stats-only", "--", *CASES, "wait_for_a_file") as process:
        process.stdout.readline()
        (writer,) = (each for each in descendants_of(process.pid) if parent_of(each) != process.pid)
        os.kill(writer, signal.SIGKILL)
        (tmp_path / "go").touch()
        printed, said = process.communicate()
    assert (printed, process.returncode) == ("result 50001.0\n", 125)
    assert said.count("killed by signal 9") == 1 and not open_run("run").complete


def test_a_full_disk(tmp_path):
    with start("--", *CASES, "wait_for_a_file") as process:
        process.stdout.readline()
        for pid in descendants_of(process.pid):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
        (tmp_path / "go").touch()
        assert (process.stdout.read(), process.wait()) == ("result 50001.0\n", 0)
    run = open_run("run")
    assert codes(run) == {GapCode.NO_SPACE} and 200 < len(run) < 1000


def test_the_program_outlives_dbgext(tmp_path):
    with start("--stats-only", "--", *CASES, "wait_for_a_file") as process:
        assert process.stdout.readline() == "result 201.0\n"
        process.kill()
        deadline = time.monotonic() + TIMEOUT
        while "dbgext was killed" not in (tmp_path / "run/run.json").read_text():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        (tmp_path / "go").touch()
        assert process.stdout.read() == "result 50001.0\n"
    assert len(outputs(open_run("run"), op="add.Tensor")) == 200


def test_another_runtime_is_a_gap():
    need_package("ncnn")
    code = "import ncnn, torch; torch.ones(1)"
    dbgext("run", "--recorder", "inprocess", "-o", "run", "--", sys.executable, "-c", code)
    (gap,) = open_run("run").gaps
    assert "loaded ncnn" in gap


def test_children_with_an_empty_environment():
    """One runs operators. The other is ldconfig, as when PyPI's torch is imported."""
    code = """
import ctypes.util, subprocess, sys
ctypes.util.find_library("m")
subprocess.run([sys.executable, "-c", "import torch; torch.ones(3).cumsum(0)"], env={})
"""
    run, _ = with_both([sys.executable, "-c", code])
    assert run.load(outputs(run, op="cumsum")[0]).tolist() == [1, 2, 3]


def test_a_child_that_ignores_the_preloaded_library_is_a_gap(tmp_path):
    if os.getuid():
        pytest.skip("only root can give a file away")
    shutil.copy("/bin/true", "other")
    os.chown("other", 65534, -1)
    os.chmod("other", 0o4755)
    dbgext("run", "--recorder", "inprocess", "-o", "run", "--", "sh", "-c", "./other; true")
    nothing_ran, unfollowed = open_run("run").gaps
    assert "nor did a child" in nothing_ran and "other is setuid" in unfollowed


def test_auto_says_why_it_takes_a_debugger(tmp_path):
    program = ["--", sys.executable, "-c", "exit(); import torch"]
    assert "debugger, since --fpe needs one" in dbgext("run", "--fpe", *program).stderr
    without = {**cold_cache(tmp_path / "cache"), "PATH": "", "DBGEXT_GDB": "/usr/bin/gdb"}
    assert "since no C++ compiler is installed" in dbgext("run", *program, env=without).stderr
    for flags, env in ((["--fpe"], None), ([], without)):
        refused = dbgext("run", "--recorder", "inprocess", *flags, *program, env=env)
        assert refused.returncode == 125 and "--recorder debugger" in refused.stderr


def test_auto_says_afterwards_that_it_did_not_foresee_the_runtime():
    done = dbgext("run", "--", sys.executable, "-c", "__import__('tor' + 'ch').ones(1)")
    assert "files do not show that it uses torch; --recorder inprocess" in done.stderr


def test_a_model_file_after_m_is_no_python_module(tmp_path):
    (tmp_path / "llama.py").write_text("import torch")
    (tmp_path / "llama.gguf").touch()
    assert not Survey(["true", "-m", "llama.gguf"]).runtimes
    assert Survey([sys.executable, "-m", "llama"]).runtimes == {"torch"}


def test_the_survey_follows_scripts_and_imports(tmp_path):
    for name, text in {
        "app/__main__.py": "from . import model",
        "app/model.py": "import os, torch.nn as nn",
        "export.py": "import app.model\nif True: from onnxruntime import InferenceSession",
        "run.sh": f'# python export.py\nX=1 "{sys.executable}" -m app "$@"',
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert Survey(["bash", "run.sh"]).runtimes == {"torch"}
    assert Survey(["bash", "run.sh"]).libraries["torch"].name == "libtorch_cpu.so"
    assert Survey([sys.executable, "export.py"]).runtimes == {"torch", "onnxruntime"}
    assert Survey([sys.executable, "-c", "import json"]).runtimes == set()
    assert not Survey(["env", "-i", "LD_PRELOAD=x.so", "bash", "run.sh"]).obstacle
