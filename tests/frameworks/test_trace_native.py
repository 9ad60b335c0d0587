"""oneDNN and ggml."""

import shutil

import pytest
from harness import ROOT, assert_same_bits, dbgext, has_release, line_of
from llama_file import write_llama
from tracing import bare, outputs, record, record_in_both


def test_onednn(tmp_path, build, onednn, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX")  # which makes it use a blocked layout
    program = build("onednn_model.cc", *onednn)
    untraced = bare(tmp_path, program, "save")
    run, printed = record_in_both(tmp_path, [program])
    assert printed == untraced
    for step in (0, 1):
        for op in ("input", "convolution", "eltwise", "pooling"):
            (found,) = outputs(run, step=step, op=op, role="input" if op == "input" else "output")
            assert_same_bits(run.load(found), tmp_path / f"expected_{step}_{op}.npy")
    convolution = outputs(run, op="convolution")[0]
    assert (convolution.implementation, convolution.layout) == ("jit_avx2_convolution_fwd_t", "aBcd8b")
    assert convolution.source.endswith(line_of("onednn_model.cc", "the convolution"))


@pytest.fixture
def decode(build, llama, tmp_path):
    return [build("llama_model.cc", *llama), "model.gguf"], write_llama(tmp_path / "model.gguf")


@pytest.mark.parametrize("tokens", [5, 40])  # the larger batch goes through BLAS
def test_llama(tmp_path, decode, tokens):
    program = [*decode[0], tokens]
    bare(tmp_path, *program, "save")
    run, printed = record_in_both(tmp_path, program)
    assert printed == bare(tmp_path, *program)
    floats = (each for each in outputs(run) if each.dtype == "float32")
    # Of two nodes with one name, the program keeps the last.
    compared = {f"expected_{each.step}_{each.name}_{each.op.split('+')[-1]}.npy": each for each in floats}
    for file, each in compared.items():
        assert_same_bits(run.load(each), tmp_path / file)
    assert len(compared) > 60 and any(each.implementation == "blas" for each in run) == (tokens == 40)
    assert run.load("inp_tokens").tolist() == [number * 7 % 64 for number in range(tokens)]
    found = outputs(run, name="ffn_norm-1", step=1)[0]
    assert (found.op, found.scope) == ("RMS_NORM+MUL" if has_release("ggml", ">=0.12") else "MUL", "blk.1")
    assert found.source.endswith(line_of("llama_model.cc", "the decode call"))


def test_quantised_inputs_are_dequantised(tmp_path, decode):
    program, weights = decode
    run, _ = record(tmp_path, [*program, 2], "--inputs", "--op", "MUL_MAT", "--step", 0)
    assert run.find("blk.1.ffn_up.weight").dtype == "q8_0"
    assert_same_bits(run.load("blk.1.ffn_up.weight"), weights["blk.1.ffn_up.weight"])


def test_break_seq_knows_both_executors(debugger, build, onednn2, decode):
    example = f"source {ROOT}/examples/third-operator.dbg"
    assert "in operator convolution" in debugger.run(build("onednn_model.cc", *onednn2), [example])
    assert "in operator MUL_MAT of blk.0" in debugger.run([*decode[0], 2], [example])


def test_first_throw_example(debugger, build, onednn2):
    out = debugger.run(
        [build("onednn_model.cc", *onednn2), "throw"], [f"source {ROOT}/examples/first-throw.dbg", "bt"]
    )
    assert "reached `throw`" in out and line_of("onednn_model.cc", "the late throw") in out["bt"]


def test_an_unsupported_build_is_refused(tmp_path, build):
    library = shutil.copy(build("custom.cc", "-shared", "-fPIC"), tmp_path / "libdnnl.so.0")
    done = dbgext("run", "--", "env", f"LD_PRELOAD={library}", "true", cwd=tmp_path)
    assert done.returncode == 125 and "oneDNN 0 cannot be traced" in done.stderr
