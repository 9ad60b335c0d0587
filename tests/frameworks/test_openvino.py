"""OpenVINO: the fused nodes of the wheel's CPU plugin, under Python and C++."""

import json
import shutil
import sys
from typing import NamedTuple

import numpy as np
import pytest
from adapters import check_refusals, corrupting, dump_all, prints
from harness import PROGRAMS, PYTHONPATH, assert_same_bits, dbgext, line_of, need_dependency, need_package
from tracing import bare, outputs, record
from vocabulary import survey

from dbgext import open_run

MODELS = [sys.executable, PROGRAMS / "openvino_models.py"]
CASES = (
    "static dynamic narrow automatic stateful compressed idle branching layouts assorted cached "
    "asynchronous threads"
)
IN_ANY_ORDER = ("asynchronous", "threads")
TYPES = {"f32": "float32", "bf16": "bfloat16", "f16": "float16", "i32": "int32"}


def at(run, seq):
    return next(each for each in run if each.seq == seq)


class Recorded(NamedTuple):
    run: object
    arrays: dict  # from the program, without dbgext
    executed: list  # for each step, its case and the nodes of OpenVINO's runtime model

    def steps(self, *cases):
        return [step for step, (case, _) in enumerate(self.executed) if case in cases]

    def find(self, step, name):
        return outputs(self.run, step=step, name=name)[0]

    def fed(self, step):
        return [self.run.load(each) for each in self.run if (each.step, each.op) == (step, "input")]

    def operators(self, step):
        return {at(self.run, each.outputs[0]).name: each for each in self.run.graph if each.step == step}


@pytest.fixture(scope="module")
def wheel():
    return need_dependency("openvino") / "site-packages"


@pytest.fixture(scope="module")
def env(wheel):
    return {"PYTHONPATH": f"{PYTHONPATH}:{wheel}"}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, env):
    folder = tmp_path_factory.mktemp("openvino")
    bare(folder, *MODELS, "bare", *CASES.split(), env=env)
    run, _ = record(folder, [*MODELS, "traced", *CASES.split()], "--inputs", env=env)
    assert run.complete, run.gaps
    executed = json.loads((folder / "bare/executed.json").read_text())
    return Recorded(run, dict(np.load(folder / "bare/arrays.npz")), executed)


def results_of(run, step):
    lines = map(json.loads, (run.path / "steps.jsonl").read_text().splitlines())
    found = [each for line in lines if line["step"] == step for each in line["results"]]
    return sorted(found, key=lambda each: each["place"])


def assert_results_are_the_outputs(recorded):
    run, arrays = recorded.run, recorded.arrays
    for name, expected in np.load(run.path.parent / "traced/arrays.npz").items():
        assert_same_bits(expected, arrays[name])
    for step, (case, _) in enumerate(recorded.executed):
        turns = recorded.steps(case) if case in IN_ANY_ORDER else [step]
        (ours,) = (each for each in turns if np.array_equal(recorded.fed(each)[0], arrays[f"{step}.input0"]))
        results = results_of(run, ours)
        assert [f"{step}.output{each['place']}" for each in results] == [
            name for name in arrays if name.startswith(f"{step}.output")
        ]
        for each in results:
            assert_same_bits(run.load(at(run, each["record"])), arrays[f"{step}.output{each['place']}"])
        if case != "threads":
            line = line_of("openvino_models.py", f"the {'a' * (case == 'asynchronous')}synchronous line")
            assert all(each.source.endswith(line) for each in outputs(run, step=step) if each.op != "result")
    assert [each["name"] for each in results_of(run, 0)] == ["scores", "flat"]


def assert_nodes_are_the_runtime_models(recorded):
    """Names that OpenVINO generates count its nodes, so they hold only in the recorded process."""
    executed = json.loads((recorded.run.path.parent / "traced/executed.json").read_text())
    for step in recorded.steps("static", "dynamic", "narrow", "layouts"):
        nodes, ours = executed[step][1], outputs(recorded.run, step=step, slot=0)
        computing = {
            name for name, each in nodes.items() if each["layerType"] not in ("Input", "Output", "Const")
        }
        left_out = computing - {each.name for each in ours}
        read = {given.name for each in recorded.operators(step).values() for given in each.inputs}
        assert all(name.startswith(tuple(filter(None, read))) for name in left_out), (
            left_out
        )  # weights' reorders
        for each in ours:
            assert ",".join(each.extra.get("layers", ())) == nodes[each.name]["originalLayersNames"].rstrip(
                ","
            )
            assert each.dtype == TYPES[nodes[each.name]["outputPrecisions"].split(",")[0]]
    assert recorded.find(0, "stem").extra["layers"] == ["stem", "stem.biased", "stem.relu"]
    assert recorded.find(1, "__module.block.norm/aten::layer_norm/MVN").scope == "block.norm"


def assert_layouts_are_undone(recorded):
    run, arrays = recorded.run, recorded.arrays
    windows = np.lib.stride_tricks.sliding_window_view
    (step,) = recorded.steps("layouts")
    operators = recorded.operators(step)
    for name in ("conv", "square"):
        x = windows(np.pad(recorded.fed(step)[0], [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
        exact = np.einsum("nchwij,ocij->nohw", x, arrays[f"{name}.weight"]) + arrays[f"{name}.bias"]
        np.testing.assert_allclose(run.load(recorded.find(step, name)), exact, atol=1e-4)
    (merged,) = (each for each in operators.values() if each.arguments.get("also_fused") == ["Transpose"])
    np.testing.assert_allclose(run.load(at(run, merged.outputs[0]))[0], exact.reshape(36, 36).T, atol=1e-4)
    blocked = [at(run, operators["regions"].inputs[0].producer), recorded.find(step, "regions")]
    for number, each in enumerate(blocked):
        assert each.layout.startswith("aBcd")
        assert_same_bits(run.load(each), arrays[f"{step}.output{number}"])
    (step,) = recorded.steps("compressed")
    for name, expected in (("eight", arrays["eight"]), ("four", arrays["four"]), ("half", arrays["half"].T)):
        weight = recorded.operators(step)[f"by_{name}"].inputs[1]
        assert weight.name == name and np.array_equal(run.load(at(run, weight.record)), expected)


def assert_variables_have_edges(recorded):
    first, second, after_reset = (recorded.operators(each)["before"] for each in recorded.steps("stateful"))
    assert first.inputs[0].is_weight and after_reset.inputs[0].is_weight
    written = at(recorded.run, second.inputs[0].producer)
    assert written.step == first.step
    assert_same_bits(recorded.run.load(written), recorded.arrays[f"{first.step}.input0"])
    for step in recorded.steps("cached"):  # the cache's own outputs have a shape, but no values
        assert [each.shape[2:] for each in recorded.operators(step)["y"].inputs[:3]] == [
            recorded.fed(step)[0].shape[2:]
        ] * 3
        assert not outputs(recorded.run, step=step, op="ReadValue")


def assert_nodes_replay(recorded):
    mismatches, functions, _ = survey(recorded.run)
    assert not mismatches and functions.keys() >= {
        "convolution",
        "matmul",
        "layer_norm",
        "softmax",
        "pooling",
    }
    (step,) = recorded.steps("assorted")
    assert [each.function for each in recorded.operators(step).values() if each.op == "Interpolate"] == [
        "resize"
    ] * 12
    summed = recorded.operators(0)["left"]
    assert summed.normalized["activation"] == "clamp"
    assert recorded.operators(0)["wide"].normalized["activation"] == "silu"
    assert [each.role for each in summed.inputs] == ["input", "weight", "bias", "residual"]
    assert [each.name for each in summed.inputs[1:3]] == ["left.weight", "left.bias"]
    assert summed.inputs[3].producer == recorded.find(0, "right").seq
    text = dbgext("check", recorded.run.path).stdout
    assert text.startswith("inconclusive: 5 operators"), text
    assert "(ScaledDotProductAttentionWithKVCache x2, If, ROIPooling)" in text and "also_fused" in text


def test_a_python_program(recorded):
    """One test, so that no other worker makes the recording again."""
    assert_results_are_the_outputs(recorded)
    assert_nodes_are_the_runtime_models(recorded)
    assert_layouts_are_undone(recorded)
    assert_variables_have_edges(recorded)
    assert_nodes_replay(recorded)


def test_the_debuggers_agree_but_for_a_planted_fault(tmp_path, env):
    record(tmp_path, [*MODELS, "expected", "static"], env=env)
    record(tmp_path, [*MODELS, "expected", "wrong_eps"], debugger="lldb", env=env)
    first = json.loads(dbgext("diff", "lldb", "gdb", "--json", cwd=tmp_path).stdout)["first"]
    assert (first["op"], first["step"], first["reason"]["name"]) == ("MVN", 1, "eps")


def test_a_quantised_model_is_blamed_only_for_its_clipping(tmp_path, env):
    for case in ("unquantised", "quantised"):
        dbgext("run", "-o", case, "--", *MODELS, "out", case, cwd=tmp_path, env=env)
    report = json.loads(dbgext("quant", "unquantised", "quantised", "--json", cwd=tmp_path).stdout)
    found = [
        (each["name"].partition("_")[0], one["kind"])
        for each in report["tensors"]
        for one in each["findings"]
    ]
    assert found == [("x.codes", "clipping")]


def test_a_nan_is_placed(tmp_path, env):
    done = dbgext("run", "-o", "run", "--stop-on", "nan", "--", *MODELS, "out", "nan", cwd=tmp_path, env=env)
    run = open_run(tmp_path / "run")
    assert (done.returncode, run.info["finding"]["origin"]) == (66, "made"), done.stderr
    assert "it fuses the layers stem, stem.biased, root" in done.stderr


def test_a_converted_model_is_recorded_without_its_tracing(tmp_path, env):
    need_package("torch")
    script = [sys.executable, PROGRAMS / "openvino_converts.py"]
    record(tmp_path, [*script, "torch"], debugger=None, env=env)
    done = dbgext("run", "-o", "run", "--", *script, "openvino", cwd=tmp_path, env=env)
    run = open_run(tmp_path / "run")
    assert run.complete, done.stderr
    assert [each.op for each in outputs(run) if each.scope] == ["FullyConnected"] * 2
    assert json.loads(dbgext("diff", "run", "inprocess", "--json", cwd=tmp_path).stdout)["verdict"] == "same"
    dbgext("run", "-o", "both", "--", *script, "torch", "openvino", "wrong", cwd=tmp_path, env=env)
    text = dbgext("diff", "both", "inprocess", cwd=tmp_path).stdout
    assert text.startswith("inconclusive") and "--trace openvino" in text
    advice = dbgext("diff", "both", cwd=tmp_path).stderr
    assert all(
        f"--trace {each} -o {each}-run -- {sys.executable}" in advice for each in ("openvino", "torch")
    )


def test_a_cxx_program(debugger, build, wheel):
    libraries = wheel / "openvino/libs"
    (core,) = libraries.glob("libopenvino.so.*")
    program = build("openvino_infer.cc", f"-I{wheel}/openvino/include", core, f"-Wl,-rpath,{libraries}")
    cases = {name: name for name in ("input", "output", "matrix", "region")}
    start = ["tensor-trace -o run", "break checkpoint", "run", "tensor-trace off", "up"]
    refusals = {"strings": "strings", "null": "no memory"}
    out = dump_all(debugger, program, cases, *prints(refusals), start=[*start, corrupting("matrix")])
    check_refusals(out, refusals)
    assert "survived" in out
    run = open_run(debugger.folder / "run")
    assert run.complete and run.find("conv").source.endswith(line_of("openvino_infer.cc", "the inference"))
    assert_same_bits(
        run.load(at(run, results_of(run, 0)[0]["record"])), debugger.folder / "expected_output.npy"
    )


def test_other_devices_and_unknown_builds_are_gaps(tmp_path, build):
    library = build("openvino_lookalike.cc", "-shared", "-fPIC")
    names = [
        shutil.copy(library, tmp_path / each)
        for each in ("libopenvino.so.1", "libopenvino_intel_cpu_plugin.so")
    ]
    script = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).infer_on_a_gpu(); ctypes.CDLL(sys.argv[2])"
    dbgext("run", "-o", "run", "--", sys.executable, "-c", script, *names, cwd=tmp_path)
    gaps = "\n".join(map(str, open_run(tmp_path / "run").gaps))
    assert "another device than the CPU, through ov::intel_gpu::" in gaps and "no known RTTI" in gaps
