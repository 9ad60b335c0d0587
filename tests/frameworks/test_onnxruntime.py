"""ONNX Runtime: the stripped wheel, and conda-forge's library under a C++ program."""

import json
import shutil
import sys

import numpy as np
import pytest
from adapters import corrupting
from harness import (
    PROGRAMS,
    assert_same_bits,
    dbgext,
    has_release,
    line_of,
    linking,
    need_dependency,
    need_package,
)
from onnx_files import assert_graph_is_the_file, tensor_name
from tracing import bare, outputs, record, record_in_both

from dbgext import open_run

MODEL = [sys.executable, PROGRAMS / "onnx_model.py"]
RUN_ONCE = """import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.optimized_model_filepath = "optimised.onnx"
onnxruntime.InferenceSession(sys.argv[1], options).run(None, {"x": numpy.load("x.npy")})"""
GIVES_BACK = """import numpy, onnx.parser, onnxruntime
model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
g (float[2] x) => (float[2] y, float[2] folded, float[2] x)
<float[2] w = {3, 4}> { y = Relu(x) folded = Neg(w) }''')
session = onnxruntime.InferenceSession(model.SerializeToString())
numpy.save("expected.npy", session.run(["folded", "y", "x"], {"x": numpy.float32([-1, 2])}))"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder with the models, and every tensor as the unoptimised graph gives it."""
    need_package("onnx"), need_package("onnxruntime")
    folder = tmp_path_factory.mktemp("onnx")
    bare(folder, sys.executable, PROGRAMS / "onnx_graphs.py")
    bare(folder, *MODEL, "all.onnx", "save")
    return folder


def tensor_of(each):
    """The optimiser renames what it moves to the NCHWc layout."""
    if each.op == "input" or not each.layout.startswith("nChw"):
        return each.extra.get("tensor", each.name)
    return each.name.removesuffix("_nchwc") if each.name.endswith("_nchwc") else f"{each.name}_out"


def test_trace(tmp_path, models):
    program = [*MODEL, models / "model.onnx"]
    run, printed = record_in_both(tmp_path, program, "--depth", 1)
    assert printed == bare(tmp_path, *program)
    assert run.graph.operators == open_run(tmp_path / "lldb").graph.operators
    tolerance = 2e-3 if has_release("onnxruntime", ">=1.32") else 1e-2
    for step in (0, 1):
        expected = np.load(models / f"expected_{step}.npz")
        found = {tensor_of(each): each for each in run if each.step == step and not each.depth}
        assert set(expected) - set(found) == {"stem_out", "folded_out"}  # fused, and folded while loading
        for name in set(expected) & set(found):
            actual = run.load(found[name])
            assert (actual.shape, actual.dtype) == (expected[name].shape, expected[name].dtype), name
            # Blocked kernels round differently, and normalising four close values magnifies that.
            np.testing.assert_allclose(actual, expected[name], atol=tolerance, rtol=tolerance, err_msg=name)
        inner = [each for each in outputs(run, step=step, depth=1) if each.name != "go_on"]
        assert [each.name for each in inner] == [["then", "else"][step], "sine", "sine", "sine"]
        assert_same_bits(run.load(inner[0]), run.load(found["choose_out"]))
        assert_graph_is_the_file(run, tmp_path / "optimised.onnx", step)
        sources = [run.graph.maker(each).inputs[0].producer for each in inner]
        assert sources == [each.seq for each in (found["first"], found["choose_out"], *inner[1:3])]
    blocked = {name for name, each in found.items() if each.layout.startswith("nChw")}
    assert blocked >= {"relu_out", "gate_out", "broadcast_out", "join_out", "pool_out"}
    assert (found["deviation"].name, found["deviation"].slot, found["narrow"].name) == ("norm:2", 2, "narrow")
    assert found["values"].source.endswith(line_of("onnx_model.py", "the run"))


def test_packed_weights_and_attributes(tmp_path, models):
    run, _ = record_in_both(tmp_path, [*MODEL, models / "packed.onnx"], "--inputs")
    assert_graph_is_the_file(run, tmp_path / "optimised.onnx", step=1)
    assert run.graph.operators == open_run(tmp_path / "lldb").graph.operators
    saved = {tensor_name(each): each for each in run if each.role == "input"}
    for name in ("wide_w", "narrow_w", "integer_w", "lstm_w", "lstm_r"):
        assert_same_bits(run.load(saved[name]), np.load(models / "packed.npz")[name])
    assert {each.op: each.rounds_to for each in run if each.rounds_to} == {"DynamicQuantizeMatMul": "int8"}


def test_outputs_that_no_node_makes(tmp_path, models):
    run, _ = record(tmp_path, [sys.executable, "-c", GIVES_BACK])
    expected = np.load(tmp_path / "expected.npy")
    found = sorted(run.graph.results, key=lambda each: each.place)
    assert run.complete and [each.name for each in found] == [None, "y", "x"]
    assert_same_bits(np.stack([run.load(run.records[each.record]) for each in found]), expected)


def test_an_edge_from_a_node_that_is_left_out_is_null(tmp_path, models):
    run, _ = record(tmp_path, [*MODEL, models / "packed.onnx"], "--op", "MatMul", "--op", "*Gemm")
    sources = [each.inputs[0].producers for each in run.graph]
    assert sources == [(), run.graph.operators[0].outputs, (), run.graph.operators[2].outputs]


def test_every_output_is_exact(tmp_path, models):
    run, _ = record(tmp_path, [*MODEL, models / "all.onnx", "save"])
    expected = np.load(tmp_path / "expected_1.npz")
    found = {tensor_of(each): each for each in run if each.step == 1}
    assert run.complete and set(found) == set(expected)
    for name, each in found.items():
        assert_same_bits(run.load(each), expected[name])
    assert any("--depth 1" in note for note in run.info["notes"])


def test_inputs_and_a_failing_node(tmp_path, models):
    run, printed = record(tmp_path, [*MODEL, models / "model.onnx", "fail"], "--inputs")
    assert run.complete and printed[0] == "result failed" and run.info["operators_that_threw"] == 1
    assert not outputs(run, step=0, op="TopK") and len(outputs(run, step=2, op="TopK")) == 2
    weights = np.load(models / "weights.npz")
    for node, name in (("relu", "stem"), ("wide", "wide"), ("depthwise", "depthwise")):
        outputs_, inputs = weights[f"{name}_w"].shape[:2]
        assert_same_bits(run.load(f"{node}_out_nchwc:in1")[:outputs_, :inputs].copy(), weights[f"{name}_w"])
    assert_same_bits(run.load("wide_out_nchwc:in0"), run.load("relu_out_nchwc"))


def test_stop_on_nan_in_parallel_mode(tmp_path, models):
    command = ["run", "-o", "run", "--stop-on", "nan", "--", *MODEL, models / "model.onnx", "parallel", "nan"]
    done = dbgext(*command, cwd=tmp_path)
    assert done.returncode == 66, done.stderr
    finding = open_run(tmp_path / "run").info["finding"]
    assert (finding["op"], finding["step"]) == ("Sqrt", 1)


def test_sequences_and_strings_are_unreadable(tmp_path, models):
    run, _ = record(tmp_path, [*MODEL, models / "odd.onnx"])
    errors = {each.name: each.error for each in outputs(run, step=0)}
    assert not run.complete and errors["pick"] is None
    assert "a sequence" in errors["pieces"] and "strings" in errors["text"]


def test_values_of_the_wheel(debugger, build, tmp_path):
    need_package("onnxruntime")
    library = build("ncnn_lookalike.cc", "-shared", "-fPIC", "-g0")  # for its empty function
    names = ["float32", "float16", "int64", "uint8"]
    commands = [
        "break inspect",
        "run",
        "tensor-print $rdi",
        "tensor-print $rsi",
        "tensor-print $sp --as onnxruntime",
    ]
    for name in names:
        commands += [f"tensor-dump $rdi --as onnxruntime {name}.npy", "continue"]
    out = debugger.run([sys.executable, PROGRAMS / "wrapped_tensors.py", "onnxruntime", library], commands)
    for name in names:
        assert_same_bits(tmp_path / f"{name}.npy", tmp_path / f"expected_{name}.npy")
    assert all("OrtValue float32 [2, 3, 4]" in out[f"tensor-print ${each}"] for each in ("rdi", "rsi"))
    assert "not a live tensor of ONNX Runtime 1." in out["tensor-print $sp --as onnxruntime"]


def test_a_program_with_debug_info(debugger, build, models, tmp_path):
    root = need_dependency("onnxruntime")
    headers = f"-I{root}/include/onnxruntime/core/session"
    program = build("onnxruntime_values.cc", headers, *linking(root / "lib", "onnxruntime"))
    names = ["rank7", "constant", "raw", "tensor", "half"]
    commands = ["tensor-trace -o run", "break-seq executor then op:top", "run"]
    commands += [f"break {line_of('onnxruntime_values.cc', 'the values')}", "continue"]
    commands += [f"tensor-dump {name} {name}.npy" for name in names]
    commands += ["tensor-print strings", "tensor-print null", corrupting("rank7", "half"), "continue"]
    out = debugger.run([program, models / "model.onnx"], commands)
    for name in names:
        assert (tmp_path / f"{name}.npy").exists(), out
        assert_same_bits(tmp_path / f"{name}.npy", tmp_path / f"expected_{name}.npy")
    assert (
        "survived" in out
        and "strings" in out["tensor-print strings"]
        and "no memory yet" in out["tensor-print null"]
    )
    line = line_of("onnxruntime_values.cc", "the run")
    assert "in operator TopK of top" in out["run"] and line in out["run"]
    run = open_run(tmp_path / "run")
    assert run.complete and run.find("relu_out_nchwc").shape == (2, 20, 9, 11)
    arguments = {each.op: each.arguments for each in run.graph}
    assert arguments["MaxPool"]["kernel_shape"] == [2, 2] and arguments["MaxPool"]["auto_pad"] == "NOTSET"
    assert arguments["TopK"] == {"axis": -1, "largest": 1, "sorted": 1, "domain": "", "opset": 11}
    assert_same_bits(run.load("narrow"), tmp_path / "expected_half.npy")


def test_torch_against_its_export(tmp_path):
    need_package("torch"), need_package("onnx"), need_package("onnxruntime")
    script = [sys.executable, PROGRAMS / "torch_export.py"]
    bare(tmp_path, *script, "export")
    record(tmp_path, script)[0].path.rename(tmp_path / "torch")

    def diff(model):
        run, _ = record(tmp_path, [sys.executable, "-c", RUN_ONCE, model])
        assert run.complete
        assert_graph_is_the_file(run, tmp_path / "optimised.onnx")
        return json.loads(dbgext("diff", "gdb", "torch", "--json", cwd=tmp_path).stdout)

    same = diff("model.onnx")
    assert same["verdict"] == "same" and len(same["pairs"]) >= 18
    # The first is blocked, and the second runs in another order than in torch.
    for module, node in (("expand", "/expand/Conv"), ("key", "/key/MatMul")):
        first = diff(f"wrong_{module}.onnx")["first"]
        assert first["actual"].startswith(node) and first["reference"].startswith(module), first


def test_an_unsupported_build_is_refused(tmp_path, build):
    library = shutil.copy(
        build("ncnn_lookalike.cc", "-shared", "-fPIC"), tmp_path / "libonnxruntime.so.1.9.0"
    )
    done = dbgext("run", "--", "env", f"LD_PRELOAD={library}", "true", cwd=tmp_path)
    assert done.returncode == 125 and "ONNX Runtime 1.9.0 cannot be traced" in done.stderr
