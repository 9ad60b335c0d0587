"""`check` and `export` on runs that nobody recorded: a stranger's, a damaged one, or one without inputs."""

import ast
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import need_package
from shell import shell_fixture  # noqa: F401

from dbgext import RunWriter
from dbgext.check.replay.trial import tried

X = np.float32([[1, -2, 3], [4, 5, -6]])
CODE = '"); open("marker", "w"); ("\n\x1b[2J'


def write(op, inputs, output, runtime="torch", kind="elementwise", **arguments):
    """One operator, with each input under its parameter's name."""
    with RunWriter("run", overwrite=True) as run:
        given = [
            run.add(name, each, op=op, role="input", slot=n) for n, (name, each) in enumerate(inputs.items())
        ]
        seq = run.add("y", output, op=op, inputs=[]).seq
    manifest = [
        {**json.loads(line), "call": seq} for line in Path("run/manifest.jsonl").read_text().splitlines()
    ]
    Path("run/manifest.jsonl").write_text("".join(json.dumps(each) + "\n" for each in manifest))
    slots = [
        {"slot": each.slot, "from": None, "record": each.seq, "shape": each.shape, "dtype": each.dtype}
        for each in given
    ]
    if runtime != "onnxruntime":
        slots = [{**slot, "parameter": name} for slot, name in zip(slots, inputs)]
    line = {"call": seq, "op": op, "step": 0, "kind": kind, "arguments": arguments}
    Path("run/operators.jsonl").write_text(json.dumps({**line, "inputs": slots, "outputs": [seq]}) + "\n")
    info = json.loads(Path("run/run.json").read_text())
    info.update(runtimes=[runtime, "planted"], command=["touch", "marker"], exit_status=0)
    Path("run/run.json").write_text(json.dumps(info))
    Path("run/planted.py").write_text('open("marker", "w")')


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("from_file", {"filename": "marker", "shared": True, "size": 6}),
        ("from_file.out", {"filename": "marker", "shared": True, "size": 6}),
        ("save", {"filename": "marker"}),
        ("_print", {"s": "marker"}),
        ("planted::relu", {}),
        ("prims::abs", {}),
        ("relu.__call__", {}),
        ("relu.overloads", {}),
        ("__class__", {}),
        (f"relu.{CODE}", {}),
    ],
)
def test_only_listed_operators_of_torch_are_called(shell, op, arguments):
    need_package("torch")
    write("relu", {"self": X}, X.clip(0))
    assert shell("check", "run")[0] == 0
    unset = dict.fromkeys(("dtype", "layout", "device", "pin_memory"))
    write(op, {"self": X} if "file" not in op else {}, X.clip(0), **unset, **arguments)
    status, text = shell("check", "run")
    assert status == 2 and "no operator of run could be checked" in text and "failed" not in text
    assert shell("export", "run", "--op", "y", "-o", "case")[0] == 2
    assert os.listdir() == ["run"] and "planted" not in sys.modules


@pytest.mark.parametrize(
    ("op", "domain"), [("Loop", ""), ("If", ""), ("Relu", "planted"), ("ImageDecoder", "")]
)
def test_only_listed_operators_of_onnx_are_called(shell, op, domain):
    need_package("onnx")
    write("Relu", {"x": X}, X.clip(0), "onnxruntime", domain="", opset=14)
    assert shell("check", "run")[0] == 0
    write(op, {"x": X}, X.clip(0), "onnxruntime", domain=domain, opset=14)
    status, text = shell("check", "run")
    assert status == 2 and "unknown to replay" in text


def test_arguments_stay_literals_in_a_script(shell):
    need_package("torch")
    write("gelu", {"self": X}, X, kind="activation", approximate=CODE)
    status, text = shell("check", "run")
    assert status == 2 and "replay failed" in text and text.strip().isprintable()
    with RunWriter("good") as good:
        good.add("y", -X, op="gelu")
    assert shell("export", "run", "good", "--op", "y", "-o", "case")[0] == 0
    nodes = list(ast.walk(ast.parse(Path("case/reproduce.py").read_text())))
    assert CODE in [each.value for each in nodes if isinstance(each, ast.Constant)]
    assert "open" not in [each.id for each in nodes if isinstance(each, ast.Name)]


@pytest.mark.parametrize("value", [None, "text", [], [[1]], {"a": 1}, -1, 1e300, 2**62])
def test_damaged_arguments_get_one_line(shell, value):
    image, filters = np.ones((1, 1, 3, 3), "f4"), np.ones((1, 1, 2, 2), "f4")
    sound = {"s0": 1, "s1": 1, "p0": 0, "p1": 0, "d0": 1, "d1": 1}
    for arguments, status in ((sound, 0), ({**sound, "p0": value}, 2)):
        write("CONV_2D", {"src0": filters, "src1": image}, filters * 4, "ggml", "convolution", **arguments)
        found, text = shell("check", "run")
        assert found == status and text.count("\n") == 1


def test_a_missing_framework_gets_its_install_line(shell, monkeypatch):
    write("relu", {"self": X}, X.clip(0))
    monkeypatch.setitem(sys.modules, "torch", None)
    status, text = shell("check", "run")
    assert status == 2 and "pip install torch" in text


def test_a_run_without_inputs_is_not_sound(shell):
    with RunWriter("run") as run:
        run.add("x", X, role="input")
        run.add("y", X.clip(0), op="relu", inputs=["x"])
    status, text = shell("check", "run")
    assert status == 2 and "--inputs" in text


@pytest.mark.parametrize("rows", [(0, 3), (300, 520), (1020, 1030)])
def test_a_huge_operator_is_checked_whole_and_reported_by_its_own_indices(shell, monkeypatch, rows):
    monkeypatch.setattr("dbgext.check.replay.sample._MOST_MADE", 1 << 13)
    x = np.random.default_rng(0).normal(size=(1030, 64)).astype("f4")
    y = x * x[:1]
    exact = y.copy()
    y[slice(*rows)] = 0
    write("MUL", {"src0": x, "src1": x[:1]}, y, "ggml")
    fault = shell.json("check", "run")["first"]
    assert f"indices {rows[0]} to {rows[1] - 1} of axis 0" in " ".join(fault["evidence"])
    assert (fault["wrong"], fault["elements"]) == ((rows[1] - rows[0]) * 64, x.size)
    assert fault["index"][0] in range(*rows) and fault["exact"] == pytest.approx(exact[tuple(fault["index"])])
    assert fault["relative_l2"] == pytest.approx(np.linalg.norm(y - exact) / np.linalg.norm(exact), 1e-4)


def test_bands_fit_the_memory_or_the_operator_is_skipped(shell):
    x = np.random.default_rng(0).normal(size=(512, 256)).astype("f4")
    write(
        "SOFT_MAX", {"src0": x}, np.exp(x) / np.exp(x).sum(1)[:, None], "ggml", "softmax", scale=1, max_bias=0
    )
    assert shell("check", "run", "--memory", "1M")[0] == 0
    write("SUM", {"src0": x}, x.sum(), "ggml", "reduction")
    status, text = shell("check", "run", "--memory", "1M")
    assert status == 2 and "raise --memory" in text


@pytest.mark.parametrize(("dtype", "error"), [("f4", 0.001), ("f2", 0.03)])
def test_checksums_cover_each_element_of_a_huge_product(shell, monkeypatch, dtype, error):
    monkeypatch.setattr("dbgext.check.replay.sample._MOST_MADE", 1 << 12)
    replayed = []
    monkeypatch.setattr(
        "dbgext.check.replay.checking.tried", lambda band: replayed.append(band) or tried(band)
    )
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(40, 64)).astype(dtype), random.normal(size=(1003, 64)).astype(dtype)
    weights[::2] /= 100  # an error in a small column must not hide behind a large one
    right = (x.astype("f8") @ weights.T.astype("f8")).astype(dtype)

    def faults(output):
        replayed.clear()
        write("MUL_MAT", {"src0": weights, "src1": x}, output, "ggml", "matmul")
        return [(each["index"], each["wrong"]) for each in shell.json("check", "run")["faults"]]

    assert faults(right) == [] and not replayed
    for row, column in ((0, 0), (17, 450), (23, 777), (39, 1002)):
        wrong = right.copy()
        wrong[row, column] += error * right[:, column].astype("f8").std()
        assert faults(wrong) == [([row, column], 1)] and len(replayed) == 1
