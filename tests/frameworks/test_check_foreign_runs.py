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
    slots = [{"slot": each.slot, "from": None, "record": each.seq} for each in given]
    if runtime != "onnxruntime":
        slots = [{**slot, "parameter": name} for slot, name in zip(slots, inputs)]
    line = {"call": seq, "op": op, "step": 0, "kind": kind, "arguments": arguments}
    Path("run/operators.jsonl").write_text(json.dumps({**line, "inputs": slots, "outputs": [seq]}) + "\n")
    info = json.loads(Path("run/run.json").read_text())
    info.update(runtimes=[runtime, "planted"], command=["touch", "marker"])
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


def test_a_huge_operator_is_sampled_and_a_large_one_skipped(shell, monkeypatch):
    monkeypatch.setattr("dbgext.replay.sample._MOST_MADE", 1 << 16)
    x = np.ones((32, 4098), "f4")
    y = x * 2
    y[5, -1] = 3
    write("SCALE", {"src0": x}, y, "ggml", s=2, b=0)
    result = shell.json("check", "run")
    assert result["first"]["index"] == [5, 4097] and 0.4 < result["sampled"][0]["share"] < 0.5
    status, text = shell("check", "run", "--memory", "1M")
    assert status == 2 and "raise --memory" in text
