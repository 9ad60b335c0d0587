"""An operator's tensors by name at a stop, in each traced runtime, and their counterparts in a run.

The debuggers take turns at the runtimes that are slow to load.
"""

import re
import sys

import numpy as np
import pytest
from harness import PROGRAMS, ROOT, Debugger, assert_same_bits, need_package
from llama_file import write_llama
from tracing import bare, record, without_symbols

from dbgext import open_run

RETURN = ["break-seq return", "continue"]


@pytest.mark.parametrize(("debugger", "onednn"), [("gdb", "onednn3"), ("lldb", "onednn2")], indirect=True)
def test_onednn(debugger, build, onednn, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX")  # which makes it use a blocked layout
    program = build("onednn_model.cc", *onednn)
    bare(tmp_path, program, "save")
    record(tmp_path, [program])
    plain = ["break dnnl_primitive_execute", "run", "continue", "continue", "tensor-print", "delete"]
    out = debugger.run(
        program,
        [
            *plain, "tensor-dump src src.npy", "tensor-dump weights weights.npy", "tensor-print out0",
            *RETURN, "tensor-dump dst dst.npy", "tensor-diff out0 gdb --check", "tensor-load in0 src.npy",
            "break-seq op:pooling", "continue", "tensor-watch out0 --slice 0,19,2,2", "continue",
            "tensor-print out0 --slice 0", "tensor-watch off",
            "break-seq op:eltwise then return", "continue", "tensor-print in0", "tensor-plot out0 out.png",
            "tensor-dump --all all", "stepi", "tensor-print op:out0",
        ],
    )  # fmt: skip
    assert re.search(r"operator convolution: about to run\ninputs:\n.*in0.*\[1, 20, 8, 8\]", out.text), out
    assert_same_bits(tmp_path / "src.npy", tmp_path / "expected_0_input.npy")
    weights = np.sin(np.arange(3600.0) ** 2 + 7).astype("f4").reshape(20, 20, 3, 3)
    assert_same_bits(tmp_path / "weights.npy", weights)
    assert "not written yet" in out["tensor-print out0"]
    assert_same_bits(tmp_path / "dst.npy", tmp_path / "expected_0_convolution.npy")
    assert re.search(r"convolution#\d+ \(step 0\).*\nsame", out["tensor-diff out0 gdb --check"]), out
    assert "may have been freed" in out["tensor-load in0 src.npy"]
    became = float(re.search(r"became (\S+)", out.text)[1])
    assert became == pytest.approx(np.load(tmp_path / "expected_0_pooling.npy")[0, 19, 2, 2], 1e-5)
    assert "not all written" in out["tensor-print out0 --slice 0"]
    assert "overwritten" in out["tensor-print in0"] and (tmp_path / "out.png").exists()  # relu is in place
    assert_same_bits(open_run(tmp_path / "all").load("dst"), tmp_path / "expected_1_eltwise.npy")
    assert "not stopped in an operator" in out["tensor-print op:out0"]


def test_a_primitive_in_a_core_file(debugger, build, onednn3, tmp_path):
    program = build("onednn_model.cc", *onednn3)
    commands = ["break dnnl_primitive_execute", "run", "continue", "continue", "gcore core"]
    Debugger("gdb", tmp_path).run(program, commands, env={"OMP_NUM_THREADS": "1"})
    out = debugger.run(program, ["tensor-dump src src.npy", "tensor-print"], core=tmp_path / "core")
    assert_same_bits(tmp_path / "src.npy", np.sin(np.arange(1280.0) ** 2).astype("f4").reshape(1, 20, 8, 8))
    assert "strides = [1, 1]" in out["tensor-print"], out


def test_ggml(debugger, build, llama, tmp_path):
    program, weights = (
        [build("llama_model.cc", *llama), "model.gguf", 3],
        write_llama(tmp_path / "model.gguf"),
    )
    bare(tmp_path, *program, "save")
    out = debugger.run(
        program,
        [
            "break-seq executor x2 then op:blk.1/MUL_MAT", "run", "tensor-print",
            "tensor-dump blk.1.attn_q.weight weight.npy", *RETURN, "tensor-dump out0 q.npy",
            "break-seq op:ROPE", "continue", "tensor-print",
        ],
    )  # fmt: skip
    assert "operator MUL_MAT of blk.1, step 1" in out["tensor-print"], out
    assert_same_bits(tmp_path / "weight.npy", weights["blk.1.attn_q.weight"])
    assert_same_bits(tmp_path / "q.npy", tmp_path / "expected_1_Qcur-1_MUL_MAT.npy")
    assert re.search(r"operator ROPE of blk.1, step 1.*freq_base = 10000", out.all("tensor-print")[1], re.S)


def test_infinitrain(debugger, build, tmp_path):
    commands = ["break-seq executor x2 then op:Block", "run", "tensor-dump in0 in.npy", *RETURN]
    debugger.run(build("infinitrain_lookalike.cc"), [*commands, "tensor-dump out0 out.npy", "continue"])
    assert_same_bits(tmp_path / "out.npy", tmp_path / "expected_result.npy")
    assert_same_bits(np.load(tmp_path / "in.npy") * 30, tmp_path / "expected_result.npy")


@pytest.mark.parametrize("debugger", ["lldb"], indirect=True)
def test_ncnn(debugger, tmp_path):
    need_package("ncnn")
    program = [sys.executable, PROGRAMS / "ncnn_model.py", "bf16"]
    bare(tmp_path, *program, "save")
    checks = [f"tensor-diff {name} expected_0.npz --check" for name in ("twelve", "gated")]
    out = debugger.run(
        program, [*without_symbols(debugger), "break-seq op:gate", "go", checks[0], *RETURN, checks[1]]
    )
    assert "same: twelve equals expected_0.npz:twelve" in out and "gated equals expected_0.npz:gated" in out


@pytest.mark.parametrize("debugger", ["gdb"], indirect=True)
def test_onnxruntime(debugger, tmp_path):
    need_package("onnx"), need_package("onnxruntime")
    program = [sys.executable, ROOT / "examples/infer.py"]
    record(tmp_path, program)
    random = np.random.default_rng(0)
    random.random((1, 3, 16, 16), np.float32)
    second = [random.normal(0, 0.3, (8, inputs, 3, 3)).astype("f4") for inputs in (3, 8)][1]
    np.savez(tmp_path / "weights.npz", right=second, other=second + 1)
    out = debugger.run(
        [*program, "--passes", "fold_scale"],
        [
            *without_symbols(debugger), "break-seq op:Conv x2", "go", "tensor-print", "tensor-print out0",
            "tensor-dump conv2.1 scaled.npy", "tensor-diff in0 gdb", "tensor-diff in1 gdb",
            "tensor-load in1 weights.npz:right", *RETURN, "tensor-diff out0 gdb",
            "tensor-diff in1 weights.npz",
        ],
    )  # fmt: skip
    assert "operator Conv of conv2, step 0" in out["tensor-print"], out
    assert "come after `break-seq return`" in out["tensor-print out0"]
    gains = np.linspace(1.5, 2.5, 8, dtype="f4").reshape(8, 1, 1, 1)
    assert_same_bits(tmp_path / "scaled.npy", second * gains)
    assert "same: in0 equals gdb:copy" in out["tensor-diff in0 gdb"]
    assert "record it with --inputs" in out["tensor-diff in1 gdb"]
    assert "same: out0 equals gdb:conv2" in out["tensor-diff out0 gdb"]  # the loaded weights mended it
    assert "weights.npz:right, found by its values alone" in out["tensor-diff in1 weights.npz"]


@pytest.mark.parametrize("debugger", ["lldb"], indirect=True)
def test_torch(debugger, tmp_path):
    need_package("torch")
    out = debugger.run(
        [sys.executable, PROGRAMS / "torch_model.py", "hooks", "mistake"],
        [
            *without_symbols(debugger), "break-seq executor x2 then op:conv2d", "go", "tensor-print",
            "tensor-dump input input.npy", "tensor-dump weight weight.npy", *RETURN,
            "tensor-dump out0 out.npy", "break-seq throw", "continue", "continue",
        ],
    )  # fmt: skip
    assert re.search(r"in operator matmul, .*\n.*it throws c10::Error: (.+)\n(?s:.*)caught \1", out.text), out
    assert re.search(r"conv2d of stem, step 1.*\n  bias.*stride = \[1, 1\]", out["tensor-print"], re.S), out
    expected = np.load(tmp_path / "expected.npz")
    for file, key in (("input", "1 input"), ("weight", "0 weight"), ("out", "1 stem")):
        assert_same_bits(tmp_path / f"{file}.npy", expected[key])


def test_the_paddle_script_of_the_docs(debugger, tmp_path):
    need_package("paddle")
    script = ROOT / "examples/paddle-filter.dbg"
    commands = [line for line in script.read_text().splitlines() if not line.startswith("#")]
    assert "\n    ".join(commands) in (ROOT / "docs/break-seq.md").read_text()
    done = debugger.batch([sys.executable, ROOT / "examples/paddle_infer.py"], [f"source {script}"])
    expected = np.load(tmp_path / "weights.npz")["conv2.weight"]
    expected[2, 5, 1, 1] = 3e38
    assert_same_bits(tmp_path / "filter.npy", expected)
    assert re.search(r"different: filter.*\[2, 5, 1, 1\].*fpe-trap: overflow", done.stdout, re.S), done.stdout
