import os
import subprocess
import sys
import sysconfig
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
from harness import (
    DBGEXT,
    PROGRAMS,
    ROOT,
    TIMEOUT,
    assert_same_bits,
    dbgext,
    has_release,
    line_of,
    need_package,
    need_release,
)
from tracing import assert_same_run, bare, outputs, record, record_in_both, without_symbols

from dbgext import open_run

MODEL = [sys.executable, PROGRAMS / "torch_model.py"]
CASES = [sys.executable, PROGRAMS / "torch_cases.py"]


@pytest.fixture(autouse=True)
def torch():
    return need_package("torch")


def check_expected(run, path):
    with np.load(path) as expected:
        assert expected.files
        for key in expected.files:
            op, number = key.split()
            assert_same_bits(run.load(outputs(run, op=op)[int(number)]), expected[key])


def test_training(tmp_path):
    untraced = bare(tmp_path, *MODEL, "hooks")
    run, printed = record_in_both(tmp_path, MODEL, "--inputs")
    assert printed == untraced
    for key, expected in np.load(tmp_path / "expected.npz").items():
        step, name = int(key[0]), key[2:]
        found = {
            "input": lambda step: outputs(run, step=step, role="input", op="input")[0],
            "gradient": lambda step: outputs(run, step=step, op="convolution_backward", slot=1)[-1],
            "weight": lambda step: outputs(run, step=step, op="_foreach_add_.List")[0],
        }.get(name, lambda step, name=name: outputs(run, step=step, scope=name, slot=0)[-1])(step)
        assert_same_bits(run.load(found), expected)
    assert [each.name for each in outputs(run, role="input", op="input")] == ["input", "scale"] * 2
    assert outputs(run, name="blocks.1/add.Tensor")[0].source.endswith(
        line_of("torch_model.py", "the residual sum")
    )
    gradient = outputs(run, op="convolution_backward")[0]
    assert (gradient.phase, gradient.scope) == ("backward", "ConvolutionBackward0")
    assert gradient.source.endswith(line_of("torch_model.py", "the backward pass"))
    assert outputs(run, op="relu_", role="input")[0].min < 0 == outputs(run, op="relu_")[0].min
    assert run.records[0].phase == "setup" and run.records[0].file is None
    assert (
        run.info["environment"]["libraries"]["libtorch_cpu.so"]["version"]
        == version("torch").partition("+")[0]
    )


def test_deeper_operators_and_filters(tmp_path):
    run, _ = record(tmp_path, MODEL, "--depth", 1, "--op", "head", "--step", 1)
    assert [(each.op, each.depth, each.step) for each in outputs(run)] == [
        ("t", 1, 1),
        ("addmm", 1, 1),
        ("linear", 0, 1),
    ]


@pytest.mark.parametrize("debugger", ["gdb", "lldb"])
def test_every_kind_of_call_and_threads(tmp_path, debugger):
    run, _ = record(tmp_path, [*CASES, "shapes_of_results", "threads"], "--inputs", debugger=debugger)
    assert run.complete and run.info["operators_that_threw"] == 1, run.gaps
    check_expected(run, tmp_path / "expected.npz")
    assert len({outputs(run, op=op)[-1].thread for op in ("cos", "erf", "atan")}) == 3
    assert [each.shape for each in outputs(run, op="index.Tensor", role="input")] == [(4, 6), (2,)]


def test_partly_written_memory_checkpoints_and_scripted_modules(tmp_path):
    run, _ = record(tmp_path, [*CASES, "partly_written", "checkpointed_and_scripted"])
    check_expected(run, tmp_path / "expected.npz")
    assert run.complete and [each.uninitialized for each in outputs(run, op="select.int")] == [True] * 3
    assert [(each.step, each.phase, each.scope) for each in outputs(run, op="softplus")][:2] == [
        (0, "forward", "block.1"),
        (0, "backward", "block.1"),
    ]
    steps = [0, 1, 2] if has_release("torch", "<2.16") else [0]  # which has no TorchScript
    assert [each.step for each in outputs(run, op="input", role="input")] == steps


def test_libtorch_program(tmp_path, build, libtorch):
    program = build("libtorch_model.cc", *libtorch)
    run, printed = record_in_both(tmp_path, [program])
    assert_same_run(record(tmp_path, [program], "--hash", debugger=None)[0], run)
    assert printed == bare(tmp_path, program)
    (forward,) = outputs(run, op="tanh")
    assert_same_bits(run.load(forward), tmp_path / "expected_tanh.npy")
    assert forward.source.endswith(line_of("libtorch_model.cc", "the forward line"))
    assert_same_bits(run.load(outputs(run, phase="backward")[-1]), tmp_path / "expected_gradient.npy")


def test_stripped_python_without_a_compiler(tmp_path, torch):
    need_release("torch", "==2.13.0", "without a compiler, field offsets are known only for that release")
    python = Path(f"/usr/bin/python{sysconfig.get_python_version()}")
    if not python.exists():
        pytest.skip("the system's Python is not the version that torch is installed for")
    environment = {"PYTHONPATH": f"{ROOT}:{torch.parent}", "XDG_CACHE_HOME": str(tmp_path), "PATH": ""}
    environment["DBGEXT_GDB"] = "/usr/bin/gdb"
    run, _ = record(tmp_path, [python, MODEL[1]], "--op", "blocks.0/add", "--step", 0, env=environment)
    assert outputs(run)[0].source.endswith(line_of("torch_model.py", "the residual sum"))


def test_a_forked_pool_and_a_spawned_child_are_recorded_but_no_data_loaders_worker(tmp_path):
    job, printed = record(tmp_path, [sys.executable, PROGRAMS / "torch_children.py", 3])
    sums = [each.max for run in job.ranks.values() for each in outputs(run, op="sum")]
    assert [f"result {each}" for each in sums] == printed and len(job.ranks) == 3
    assert job.complete and "data loader" in job.ranks[0].info["notes"][0], job.gaps


def test_two_ranks_under_torchrun(tmp_path):
    # The ranks meet through files, since torchrun's default store would listen on every interface.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-conf=store_type=file", "--rdzv-endpoint=meeting", "--local-addr=127.0.0.1"]
    command = [*launcher, "--no-python", *DBGEXT, "run", "-o", "job", "--", *CASES, "ranks"]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    subprocess.run(command, cwd=tmp_path, check=True, timeout=TIMEOUT, env=environment)
    job = open_run(tmp_path / "job")
    assert list(job.ranks) == [0, 1]
    for rank, run in job.ranks.items():
        check_expected(run, tmp_path / f"expected{rank}.npz")


@pytest.mark.parametrize("debugger", ["gdb", "lldb"])
def test_attach(tmp_path, debugger):
    with subprocess.Popen([*CASES, "serve"], cwd=tmp_path, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            done = dbgext("run", "--debugger", debugger, "-o", tmp_path / "run", "--pid", server.pid)
        finally:
            (tmp_path / "stop").touch()
    assert (done.returncode, server.returncode) == (0, 0), done.stderr
    run = open_run(tmp_path / "run")
    whole_steps = [(step, name) for step in (1, 2, 3) for name in ("input", "0/linear", "1/tanh", "2/linear")]
    assert [(each.step, each.name) for each in run if each.step] == whole_steps and run.complete


def test_break_seq_and_traps_know_the_executor(debugger):
    commands = [*without_symbols(debugger), "break-seq executor then op:* x3", "go"]
    commands += ["break-seq op:blocks.1.act x2 then return", "continue", "tensor-print $rax"]
    out = debugger.run(MODEL, [*commands, "fpe-trap on divzero --during executor", "continue"])
    assert "reached `op:* x3` in operator add_.Tensor of blocks.0.norm" in out
    assert (
        "at::Tensor float32 [2, 4, 6, 6]" in out["tensor-print $rax"] and "min 0 " in out["tensor-print $rax"]
    )
    assert "result " in out.all("continue")[-1] and "never reached" not in out
