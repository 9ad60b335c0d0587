"""ncnn's stripped wheel."""

import shutil
import sys

import numpy as np
import pytest
from adapters import corrupting
from harness import PROGRAMS, assert_same_bits, dbgext, has_release, line_of, need_package, need_release
from tracing import bare, outputs, record, record_in_both

from dbgext import open_run

MODEL = [sys.executable, PROGRAMS / "ncnn_model.py"]


@pytest.fixture(autouse=True)
def _installed():
    need_package("ncnn")


def check_blobs(run, folder):
    for step in (0, 1):
        expected = np.load(folder / f"expected_{step}.npz")
        found = {each.extra["tensor"]: each for each in outputs(run, step=step, depth=0)}
        found["x"] = outputs(run, step=step, op="input", role="input")[0]
        assert set(found) == set(expected)
        for blob, each in found.items():
            assert_same_bits(run.load(each), expected[blob])


def check_graph(run, folder):
    """Against the net's own files."""
    layers = {line.split()[1]: line.split() for line in (folder / "net.param").read_text().splitlines()[3:]}
    records, named = {each.seq: each for each in run}, {}
    for operator in (each for each in run.graph if each.outputs):  # an inner layer may be given an empty Mat
        made = records[operator.outputs[0]]
        if made.depth == 0:
            named[made.name], (_, _, count, _, *words) = operator, layers[made.name]
            sources = [records[each.producer] for each in operator.inputs if not each.is_weight]
            assert [each.extra.get("tensor", each.name) for each in sources] == words[: int(count)]
            assert {each.step for each in sources} == {operator.step}
    assert [(records[seq].step, records[seq].name) for seq in sorted(run.graph.step_outputs)] == [
        (0, "soft"),
        (1, "soft"),
    ]
    assert [(each.name, each.place) for each in run.graph.results] == [(layers["soft"][5], 0)] * 2
    kinds = {"conv": "convolution", "fork": "view", "dense": "matmul", "soft": "softmax", "custom": "other"}
    assert {name: named[name].kind for name in kinds} == kinds
    wanted = {"num_output": 48, "kernel_w": 3, "stride_h": 1, "pad_bottom": 1, "weight_data_size": 1296}
    assert wanted.items() <= named["conv"].arguments.items()
    assert named["dense"].arguments["weight_data_size"] == 13440 and named["relu"].arguments == {"slope": 0}
    bias = next(each for each in named["conv"].inputs if each.parameter == "bias_data")
    stored = np.fromfile(folder / "net.bin", "f4")[1 + 1296 :][:48]
    assert (bias.name, bias.min, bias.max) == ("conv.bias_data", stored.min(), stored.max())


def test_trace(tmp_path):
    # In older releases, a net's results in bf16 depend on what it has computed before.
    storage, dtype = ("bf16", "bfloat16") if has_release("ncnn", ">=1.0.20260526") else ("fp32", "float32")
    untraced = bare(tmp_path, *MODEL, storage, "save")
    run, printed = record_in_both(tmp_path, [*MODEL, storage])
    assert printed == untraced
    check_blobs(run, tmp_path)
    check_graph(run, tmp_path)
    first = {each.name: each for each in outputs(run, step=0)}
    assert [first[name].op for name in ("conv", "slice:2", "custom")] == ["Convolution", "Slice", "Doubling"]
    assert (first["relu"].dtype, first["custom"].dtype) == (dtype, "float32")
    assert first["slice:1"].layout == "pack4"
    assert first["conv"].source.endswith(line_of("ncnn_model.py", "the run"))


@pytest.mark.parametrize(("storage", "flags"), [("fp16", ["--inputs"]), ("batch", ["--depth", 1])])
def test_other_storage(tmp_path, storage, flags):
    since = {"fp16": "1.0.20260526", "batch": "1.0.20261020"}[storage]
    need_release("ncnn", f">={since}", f"the layers of older ones do not take {storage} storage")
    untraced = bare(tmp_path, *MODEL, storage, "save")
    run, printed = record(tmp_path, [*MODEL, storage], *flags)
    assert run.complete and printed == untraced
    check_blobs(run, tmp_path)
    check_graph(run, tmp_path)
    expected = np.load(tmp_path / "expected_0.npz")
    if storage == "fp16":
        assert_same_bits(run.load("relu:in0"), expected["wide"])  # before it was overwritten in place
        assert_same_bits(run.load("widen:in0"), expected["flat_half"])
    else:
        padded = outputs(run, step=0, depth=1, scope="conv", op="Padding")
        for sample, each in zip(expected["x"], padded, strict=True):
            assert_same_bits(run.load(each), np.pad(sample, ((0, 0), (1, 1), (1, 1))))


def test_stop_on_nan(tmp_path):
    done = dbgext("run", "-o", "run", "--stop-on", "nan", "--", *MODEL, "fp32", "nan", cwd=tmp_path)
    assert done.returncode == 66, done.stderr
    assert open_run(tmp_path / "run").info["finding"]["op"] == "UnaryOp"


@pytest.mark.parametrize("operand", ["mat", "$rdi --as ncnn"])
def test_mats(debugger, build, tmp_path, operand):
    need_release("ncnn", ">=1.0.20261020", "the look-alike Mat has a batch")
    library = build("ncnn_lookalike.cc", "-shared", "-fPIC", *([] if operand == "mat" else ["-g0"]))
    names = ["plain", "line", "rows", "volume", "f16", "bf16", "batch"]
    commands = ["break inspect", "run", "tensor-print $sp --as ncnn", "tensor-print $rsi"]
    for name in names:
        commands += [f"tensor-print {operand}"] if name == "f16" else []
        commands += [corrupting(operand)] if name == "volume" else []
        dtype = f" --dtype {name}" if "16" in name else ""
        commands += [f"tensor-dump {operand}{dtype} {name}.npy", "continue"]
    out = debugger.run([sys.executable, PROGRAMS / "wrapped_tensors.py", "ncnn", library], commands)
    for name in names:
        assert (tmp_path / f"{name}.npy").exists(), out
        assert_same_bits(tmp_path / f"{name}.npy", tmp_path / f"expected_{name}.npy")
    assert "survived" in out
    assert "add --dtype f16 or --dtype bf16" in out[f"tensor-print {operand}"]
    assert "ncnn::Mat float32 [3, 5, 7]" in out["tensor-print $rsi"]
    assert "is not a live Mat of ncnn 1.0.20" in out["tensor-print $sp --as ncnn"]


def test_break_seq(debugger):
    out = debugger.run([*MODEL, "fp32"], ["break-seq executor x2 then op:gate", "run"])
    assert "in operator Sigmoid of gate" in out and out.text.count("result ") <= 1


def test_an_unsupported_build_is_refused(tmp_path, build):
    library = shutil.copy(
        build("ncnn_lookalike.cc", "-shared", "-fPIC"), tmp_path / "libncnn.so.1.0.20200101"
    )
    done = dbgext("run", "--", "env", f"LD_PRELOAD={library}", "true", cwd=tmp_path)
    assert done.returncode == 125 and "ncnn 1.0.20200101 cannot be traced" in done.stderr
