"""A fault has its reason although one runtime fuses an operator, or writes it out, and the other does not."""

import sys

from harness import PROGRAMS, need_package
from tracing import record

import dbgext


def test_a_fused_or_written_out_function_is_named(tmp_path):
    need_package("torch")
    need_package("onnxruntime")
    runs = {}
    for variant in ("torch", "fused", "silu", "axis"):
        (tmp_path / variant).mkdir()
        program = [sys.executable, PROGRAMS / "spellings.py", variant]
        runs[variant] = record(tmp_path / variant, program, debugger=None if variant == "torch" else "gdb")[0]

    def reason(actual, reference):
        return dbgext.compare(runs[actual].path, runs[reference].path).first.reason.text

    assert "FusedGemm" in {each.op for each in runs["fused"]}
    assert reason("fused", "torch") == "it computes tanh where the reference computes gelu"
    assert reason("torch", "fused") == "it computes gelu where the reference computes tanh"
    assert reason("silu", "torch") == "it computes silu where the reference computes gelu"
    assert reason("axis", "torch") == "in its softmax, axis is -2, and -1 in the reference"
