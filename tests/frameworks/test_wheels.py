"""Unmodified release wheels, which have no debug info."""

import json
import re
import sys

import pytest
from harness import (
    PROGRAMS,
    ROOT,
    assert_same_bits,
    clang,
    cold_cache,
    need_dependency,
    need_package,
    need_release,
)

from dbgext.native import facts
from dbgext.runtimes import ggml, paddle, torch
from dbgext.runtimes.paddle import attributes as paddle_attributes
from dbgext.runtimes.paddle import pir
from dbgext.runtimes.torch import autograd as torch_autograd
from dbgext.runtimes.torch import boxed as torch_boxed

TORCH_CASES = [
    "sliced", "channels_last", "expanded", "rank0", "rank7", "empty", "conjugate", "negative", "quantised",
    "bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "float16", "bfloat16", "float64",
    "complex32", "complex128", "float8_e4m3fn", "float8_e5m2",
]  # fmt: skip
ONLY_HERE = ["delete", "break *$pc"]  # GDB breaks at a function's PLT stub as well


def dump_each(names, operand):
    return [command for name in names for command in (f"tensor-dump {operand} {name}.npy", "continue")]


def check(folder, names, out):
    for name in names:
        assert (folder / f"{name}.npy").exists(), f"{name}: {out}"
        assert_same_bits(folder / f"{name}.npy", folder / f"expected_{name}.npy")


@pytest.mark.parametrize("debugger", ["gdb"], indirect=True)  # LLDB takes long over torch's symbols
def test_torch(debugger, tmp_path):
    need_package("torch")
    refused = {"sparse": "sparse", "mkldnn": "mkldnn layout", "meta": "meta"}
    diff = "tensor-diff $rdi expected_sliced.npy --check"
    commands = ["break at::_ops::is_same_size::call", "run", *ONLY_HERE, diff]
    commands += dump_each([*TORCH_CASES, *refused], "$rdi --as torch")[:-1]
    commands += ["delete", "fpe-trap on", "continue", "fpe-trap off", "continue"]
    out = debugger.run([sys.executable, PROGRAMS / "torch_tensors.py", *TORCH_CASES, *refused], commands)
    check(tmp_path, TORCH_CASES, out)
    assert out[diff].startswith("same")
    for name, cause in refused.items():
        assert cause in out[f"tensor-dump $rdi --as torch {name}.npy"]
    assert re.search(r"fpe-trap: invalid operation in .* in libtorch_cpu.so .*\n.*div[ps]s", out.text), out
    assert "result 64" in out


def test_paddle(debugger, tmp_path):
    isa, layout = ("AVX", "aBcd8b") if debugger.name == "gdb" else ("AVX2", "nhwc")
    need_package("paddle")
    names = ["sliced", "rank0", "int64", "float64"]
    diff = "tensor-diff $rsi expected_sliced.npy --check"
    commands = ["break paddle::experimental::sign", "run", *ONLY_HERE, diff]
    commands += ["break paddle::experimental::sparse::abs", *dump_each(names, "$rsi --as paddle")]
    commands += ["tensor-print $rsi", "delete", "break phi::funcs::TransDataLayoutFromOneDNN", "continue"]
    commands += ["tensor-print $rdx", "tensor-dump $rdx onednn.npy", "tensor-print $rdx --dtype i8", "delete"]
    commands += ["fpe-trap on", "continue", "fpe-trap off", "continue"]
    program = [sys.executable, PROGRAMS / "paddle_tensors.py", *names, "sparse"]
    out = debugger.run(program, commands, env={"ONEDNN_MAX_CPU_ISA": isa})
    check(tmp_path, [*names, "onednn"], out)
    assert out[diff].startswith("same")
    assert "sparse (phi::SparseCooTensor)" in out
    assert f"phi::DenseTensor float32 [1, 20, 6, 6], {layout}" in out["tensor-print $rdx"]
    assert "would read its bytes anew, not convert its values" in out["tensor-print $rdx --dtype i8"]
    assert re.search(r"fpe-trap: invalid operation in .* in libphi_core.so .*\n.*div[ps]s", out.text), out
    assert "result 64" in out


RELEASES = {
    "torch 2.13.0": (torch.SCHEMA, lambda: need_package("torch")),
    "paddle 3.3.1": (paddle.SCHEMA, lambda: need_package("paddle")),
    "torch-boxed 2.13.0": (torch_boxed.SCHEMA, lambda: need_package("torch")),
    "torch-autograd 2.13.0": (torch_autograd.SCHEMA, lambda: need_package("torch")),
    "paddle-kernels 3.3.1": (paddle_attributes.KERNEL_SCHEMA, lambda: need_package("paddle")),
    "paddle-pir 3.3.1": (pir.SCHEMA, lambda: need_package("paddle")),
    "ggml 0.12.0": (ggml.SCHEMA, lambda: need_dependency("llama")),
}


@pytest.mark.parametrize("release", RELEASES)
def test_known_releases_equal_their_headers(release, monkeypatch):
    name, version = re.split("[- ]", release)[0], release.split()[1]
    need_release(name.replace("paddle", "paddlepaddle"), f"=={version}", "the table is of that release")
    schema, root = RELEASES[release]
    known = json.loads((ROOT / "dbgext/native/known_releases.json").read_text())[release]
    assert facts.compile_facts(schema, root() / "include") == known
    if "autograd" not in release:  # its headers are slow to compile
        monkeypatch.setattr(facts, "find_compiler", clang)
        assert facts.compile_facts(schema, root() / "include") == known


def test_without_a_compiler(debugger, build, llama, tmp_path):
    need_release("ggml", ">=0.12", "the program makes NVFP4 and Q1_0")
    program = build("ggml_tensors.cc", "-g0", *llama)
    commands = ["break ggml_transpose", "run", "tensor-dump $rsi --as ggml bf16.npy"]
    out = debugger.run(program, commands, env={"PATH": "", **cold_cache(tmp_path)})
    check(tmp_path, ["bf16"], out)
