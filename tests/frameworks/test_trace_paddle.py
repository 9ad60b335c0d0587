import os
import re
import sys

import numpy as np
import pytest
from harness import PROGRAMS, assert_same_bits, line_of, need_package
from tracing import bare, outputs, record, record_in_both, without_symbols

import dbgext

MODEL = [sys.executable, PROGRAMS / "paddle_model.py"]
LEGACY = {"FLAGS_enable_pir_api": "0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the model in both formats, and each layer's output as dygraph computes it."""
    need_package("paddle")
    path = tmp_path_factory.mktemp("paddle")
    for environment in (LEGACY, {}):
        bare(path, *MODEL, "export", env={**os.environ, **environment})
    return path


def test_dygraph(folder):
    untraced = bare(folder, *MODEL, "dygraph")
    run, printed = record_in_both(folder, [*MODEL, "dygraph"], "--inputs")
    assert printed == untraced
    for key, expected in np.load(folder / "expected.npz").items():
        step, name = int(key[0]), key[2:]
        fields = {"role": "input", "op": "input"} if name == "input" else {"scope": name, "slot": 0}
        found = outputs(run, step=step, **fields)[-1]
        assert_same_bits(run.load(found), expected)
        assert found.source.endswith(line_of("paddle_model.py", "the dygraph call"))
    (gradient,) = outputs(run, op="conv2d_grad", phase="backward")
    assert_same_bits(run.load(gradient), folder / "gradient.npy")
    assert [each.shape for each in outputs(run, op="matmul", role="input", step=1)] == [(1, 720), (720, 5)]


@pytest.mark.parametrize(
    ("environment", "flags", "layers"),
    [
        ({}, [], {"pd_op.batch_norm_": "norm", "pd_op.relu_": "relu", "pd_op.softmax_": "softmax"}),
        (
            {},
            ["onednn"],
            {"onednn_op.fused_conv2d": "relu", "onednn_op.fc": "fc", "onednn_op.softmax": "softmax"},
        ),
        (LEGACY, [], {"batch_norm": "norm", "relu": "relu", "softmax": "softmax"}),
        (LEGACY, ["onednn"], {"flatten_contiguous_range": "flatten", "softmax": "softmax"}),
    ],
    ids=["default", "default-onednn", "legacy", "legacy-onednn"],
)
def test_predictor(folder, environment, flags, layers):
    program = [*MODEL, "predict", *flags]
    # Each executor, and each kind of kernel, meets each debugger once.
    debugger = "lldb" if bool(environment) != bool(flags) else "gdb"
    run, printed = record(folder, program, "--hash", debugger=debugger, env=environment)
    assert run.complete, run.gaps
    assert printed == bare(folder, *program, env={**os.environ, **environment})
    expected = np.load(folder / "expected.npz")
    inputs = [each for operator in run.graph for each in operator.inputs]
    assert all(each.is_weight or each.producer is not None for each in inputs)
    assert "linear_0.b_0" in {each.name for each in inputs}
    assert {each.step for each in run} == {0, 1} and run.records[0].op == "input"
    for step in (0, 1):
        (image,) = outputs(run, step=step, role="input")
        assert_same_bits(run.load(image), expected[f"{step} input"])
        (result,) = (each for each in outputs(run, step=step) if each.seq in run.graph.step_outputs)
        np.testing.assert_allclose(run.load(result), expected[f"{step} softmax"], atol=1e-5)
        for op, layer in layers.items():
            (found,) = outputs(run, step=step, op=op, slot=0)
            np.testing.assert_allclose(run.load(found), expected[f"{step} {layer}"], atol=1e-5)
            assert found.source.endswith(line_of("paddle_model.py", "the predictor call"))


def test_gradient_sums_and_views_of_empty(folder):
    run, _ = record(folder, [*MODEL, "accumulate"])
    assert run.load(outputs(run, op="accumulate_grad")[-1]).tolist() == [6, 6]
    assert outputs(run, op="reshape")[0].uninitialized


def test_an_executor_with_threads_gives_comparable_runs(folder):
    first, second = (
        record(folder, [*MODEL, "train_in_parallel"], debugger=name)[0] for name in ("gdb", "lldb")
    )
    assert first.complete and len(outputs(first, op="pd_op.sgd_")) == 24, first.gaps
    assert dbgext.compare(first.path, second.path).same


def test_break_seq_knows_the_executor(debugger, folder):
    debugger.folder = folder
    commands = [
        *without_symbols(debugger),
        "break-seq executor then op:* x3",
        "go",
        "break-seq executor then op:softmax*",
        "continue",
        "break-seq op:full then throw",
        *["continue"] * 2,
    ]
    out = debugger.run([*MODEL, "predict", "mistake"], commands)
    assert re.search(r"in operator matmul, .*\n.*EnforceNotMet: (.+)\n(?s:.*)caught \1", out.text), out
    assert "reached `op:* x3` in operator pd_op.batch_norm_" in out and "in operator pd_op.softmax_" in out
