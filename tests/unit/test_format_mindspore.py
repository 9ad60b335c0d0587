"""MindSpore dumps and `dbgext where`."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAMS, TIMEOUT, line_of
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import RunWriter, open_run

RANDOM = np.random.default_rng(0)
CONV = RANDOM.normal(size=(2, 19, 3, 5)).astype("f4")
SCOPES = ("Default/stem-Conv2d/Conv2D-op9", "Default/ReLU-op2", "Default/head/Mul-op2")
LIBRARY = "/opt/site-packages/mindspore/nn/layer/conv.py"
NEW_GRAPH = f"""subgraph @kernel_graph0() {{
  %0(x) = Conv2D(%para1_x, %para2_w)
      : (<Int64, NoShape>, <Ref[Tensor[Float32]], (19, 3, 2, 2)>) -> (<Tensor[Float32], (2, 19, 3, 5)>)
      # Fullname with scope: ({SCOPES[0]})
      # In file modèle.py:5~9, 4~16/    def construct(self, x):/
      # In file modèle.py:6, 12~25/        x = self.stem(x / 2)/
      # In file modèle.py:6, 12~19/        x = self.stem(x / 2)/<~~Shared by several nodes./
      # In file {LIBRARY}:373, 17~44/        return self.conv2d(x)/
  %1(y) = PrimFunc_ReLU(%0)
      # Fullname with scope: ({SCOPES[1]})
      # In file modèle.py:7, 12~25/        y = relu(x)/
  %2(z) = PrimFunc_Mul(%1, %1)
      # Fullname with scope: ({SCOPES[2]})
}}
# In file modèle.py:20~22, 4~16/    def other(self):/
"""
OLD_GRAPH = f"""subgraph @1() {{
  %0(x) = Conv2D(%para1_x, %para2_w)
      : ({SCOPES[0]})
      # In file {LIBRARY}(373)/        return self.conv2d(x)/
      # In file modèle.py(6)/        x = self.stem(x / 2)/
}}
"""


def outputs(factor=1):
    relu = np.maximum(CONV, 0) * factor
    return dict(zip(SCOPES, (CONV, relu, relu * relu)))


def npy_name(scope, time=1, tail="output.0.DefaultFormat.Float32"):
    return f"{scope.rpartition('/')[2].partition('-')[0]}.{scope.replace('/', '_')}.0.0.{time}.{tail}.npy"


def write_dump(root, factors=(1, 1), graph=NEW_GRAPH):
    """The times run backwards, as they may in an asynchronous dump."""
    rank = Path(root, "rank_0")
    for iteration, factor in zip((2, 10), factors):
        (folder := rank / f"Net/0/{iteration}").mkdir(parents=True)
        for time, (scope, values) in enumerate(outputs(factor).items()):
            np.save(folder / npy_name(scope, 9 - time), values)
    for name, text in (
        ("graphs/ms_output_trace_code_graph_0.ir", graph),
        ("execution_order/ms_execution_order_graph_0.csv", "\n".join(["Order", *SCOPES])),
    ):
        (rank / name).parent.mkdir()
        (rank / name).write_text(text)
        save_as_windows_would(rank / name)


def in_nc1hwc0(values):
    padded = np.pad(values, ((0, 0), (0, -values.shape[1] % 16), (0, 0), (0, 0)))
    return np.ascontiguousarray(
        padded.reshape(len(values), -1, 16, *values.shape[2:]).transpose(0, 1, 3, 4, 2)
    )


def test_diff_shows_the_source_of_the_first_wrong_operator(shell):
    write_dump("good")
    write_dump("bad", (1, 3))
    first = shell.json("diff", "bad", "good")["first"]
    assert (first["actual"], first["op"], first["step"], first["source"]) == (
        SCOPES[1],
        "ReLU",
        10,
        "modèle.py:7",
    )
    assert "> modèle.py:7\n      y = relu(x)" in shell("diff", "bad", "good")[1]


def test_raw_files_in_a_device_layout_compare_with_npy_files(shell):
    write_dump("new")
    (folder := Path("old/Net/device_0/iteration_1")).mkdir(parents=True)
    for scope, values in outputs().items():
        name = f"{scope.replace('/', '--')}_output_0_shape_2_2_3_5_16_kNumberTypeFloat32_NC1HWC0.bin"
        in_nc1hwc0(values).tofile(folder / name)
    result = shell.json("diff", "old", "new/rank_0/Net/0/2")
    assert result["verdict"] == "same" and [pair["shape"] for pair in result["pairs"]] == [[2, 19, 3, 5]] * 3
    (folder / "moments.fc_1.bias_output_0_shape_10_Float16_DefaultFormat.bin").write_bytes(bytes(18))
    (gap,) = open_run("old").gaps
    assert "moments.fc_1.bias" in gap and "has 18 bytes" in gap


def test_the_graph_gives_blocked_tensors_their_shapes(shell):
    write_dump("dump")
    folder, weights = Path("dump/rank_0/Net/0/2"), RANDOM.normal(size=(19, 3, 2, 2)).astype("f4")
    fractal = np.pad(weights, ((0, 13), (0, 13), (0, 0), (0, 0))).transpose(2, 3, 0, 1).reshape(4, 2, 16, 16)
    matrix = RANDOM.normal(size=(2, 32, 48)).astype("f4")
    for tail, stored, expected in (
        ("output.0.NC1HWC0", in_nc1hwc0(CONV), CONV),
        ("input.1.FracZ", fractal, weights),
        ("input.2.FRACTAL_NZ", matrix.reshape(2, 2, 16, 3, 16).transpose(0, 3, 1, 2, 4), matrix),
        ("input.3.2x32x48", matrix, matrix),
    ):
        np.save(path := folder / npy_name(SCOPES[0], tail=tail), np.ascontiguousarray(stored))
        run = open_run(path)
        np.testing.assert_array_equal(run.load(run.records[0]), expected)


def test_a_name_without_its_scope_is_found_in_the_graph(shell):
    write_dump("dump")
    path = Path("dump/rank_0/Net/0/2", npy_name(SCOPES[0], 9))
    path.rename(path.with_name("Conv2D.Conv2D-op9.0.0.9.output.0.DefaultFormat.npy"))
    first = open_run(path.parent).records[0]
    assert (first.name, first.source) == (SCOPES[0], "modèle.py:6")


def test_mapping_csv_restores_long_names(shell):
    np.save("1234.npy", CONV)
    Path("mapping.csv").write_text(f'"1234.npy";"{npy_name(SCOPES[0], tail="output.1.NCHW.bfloat16")}"\n')
    save_as_windows_would(Path("mapping.csv"))
    (record,) = open_run(".")
    assert (record.op, record.slot, record.dtype) == ("Conv2D", 1, "bfloat16")
    Path("trace_code_graph_7").write_text(NEW_GRAPH)
    assert "modèle.py:6" in shell("where", "1234.npy", "--graph-path", ".")[1]


@pytest.mark.parametrize("graph", [NEW_GRAPH, OLD_GRAPH])
def test_where_prints_the_stack_outermost_first(shell, graph):
    write_dump("dump", graph=graph)
    expected = [
        SCOPES[0],
        "> modèle.py:6",
        "      x = self.stem(x / 2)",
        f"  {LIBRARY}:373",
        "      return self.conv2d(x)",
    ]
    for words in (
        [f"dump/rank_0/Net/0/2/{npy_name(SCOPES[0], 9)}"],
        ["op9", "--graph-path", "dump"],
        ["Conv2D-op9", "--graph-path", "dump/rank_0/graphs"],
    ):
        status, out = shell("where", *words)
        assert (status, out.splitlines()) == (0, expected)


def test_where_lists_every_match_and_falls_back_on_the_name(shell):
    write_dump("dump")
    status, out = shell("where", "op2", "--graph-path", "dump")
    assert status == 0 and SCOPES[1] in out and f"{SCOPES[2]}\n  the graph gives it no source line" in out
    assert shell("where", "op99", "--graph-path", "dump")[0] == 1
    name = "Default--other--Conv2D-op9_output_0_shape_4_5_Float16_NCHW.bin"
    status, out = shell("where", name, "--graph-path", "dump")
    assert status == 1 and "Default > other > Conv2D-op9" in out and "Float16 [4, 5]" in out
    assert shell("where", "op9")[0] == 2


def test_where_on_a_recorded_run(shell):
    Path("model.py").write_text("import x\ny = conv(x)\n")
    with RunWriter("run") as run:
        run.add("conv1", CONV, op="conv", source="model.py:2")
    for words in ([f"run/{open_run('run').records[0].file}"], ["conv1", "--graph-path", "run"]):
        status, out = shell("where", *words)
        assert status == 0 and "> model.py:2\n      y = conv(x)" in out
    assert shell("where", "conv2", "--graph-path", "run")[0] == 1


@pytest.mark.skipif("DBGEXT_MINDSPORE" not in os.environ, reason="DBGEXT_MINDSPORE names no Python")
def test_real_dumps(shell):
    for folder, factor in (("good", "0.5"), ("bad", "0.6")):
        command = [os.environ["DBGEXT_MINDSPORE"], PROGRAMS / "mindspore_model.py", folder, factor]
        subprocess.run(command, check=True, capture_output=True, timeout=TIMEOUT)
    run = open_run("good").ranks[0]
    assert [record.op for record in run][:3] == ["Conv2D", "Mul", "Tanh"]
    np.testing.assert_array_equal(run.load(run.records[2]), np.load("good.npy"))
    first = shell.json("diff", "bad", "good")["first"]
    assert first["cause"] == "scale" and first["source"].endswith(line_of("mindspore_model.py", "ops.mul"))
    status, out = shell("where", run.path / run.records[0].file)
    assert status == 0 and f"> {PROGRAMS}/{line_of('mindspore_model.py', 'self.conv(x)')}" in out
