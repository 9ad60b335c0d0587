"""--at with no flags, files of --at lines, and the check of parameters in optimised code."""

import argparse
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from harness import clang, dbgext
from tracing import record

from dbgext.debugger.commands.trace_options import add_trace_flags, attach_view_flags, check_trace_flags
from dbgext.debugger.hooks.proposals import Proposal
from dbgext.debugger.hooks.sizes import formulas_for
from dbgext.debugger.hooks.used_tensors import UsedTensor
from dbgext.support.errors import DbgextError
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.view import TensorView

INLINED = ("-O3", "-fopenmp", "-DKERNEL=static inline __attribute__((always_inline))")
MATMUL = "k_matmul --in x --shape rows,inner --in w --shape inner,columns --out out --shape rows,columns"
FUNCTIONS = [f"k_{name}" for name in ("matmul", "relu", "add_bias", "softmax", "embed", "append", "blur")]
FUNCTIONS += [f"k_{name}" for name in ("dequantise", "globals", "squares", "reversed", "dot", "argmax")]
FUNCTIONS += ["Dense::k_forward", "k_pool", "k_doubled", "k_unpack", "k_layer", "k_ramp", "k_prefix"]


def trace(debugger, program, lines):
    """Return a run, and the tensors that the program printed: function, role, name, shape and values."""
    (debugger.folder / "at.txt").write_text("\n".join(lines))
    run, printed = record(debugger.folder, [program], "--at-file", "at.txt", debugger=debugger.name)
    assert run.complete, run.gaps
    return run, [json.loads(line.removeprefix("result ")) for line in printed]


def holds(run, record, printed):
    function, role, _, _, values = printed
    ours = run.load(record).ravel()
    is_alike = (record.op, record.role, ours.size) == (function, role, len(values))
    return is_alike and np.allclose(ours, values, rtol=1e-7, atol=0)


def assert_as_printed(run, printed):
    assert [[each.op, each.role, each.variable.partition("+")[0], list(each.shape)] for each in run] == [
        each[:4] for each in printed
    ]
    assert all(holds(run, *pair) for pair in zip(run, printed))


def test_the_tensors_are_found_and_the_proposed_lines_give_them_again(debugger, build):
    program = build("kernels.cc", "-O0")
    run, printed = trace(debugger, program, FUNCTIONS)
    assert_as_printed(run, printed)
    lines = run.info["proposed"]
    assert lines[0] == f"--at {MATMUL}"
    assert [line.split()[1] for line in lines if "--out" not in line] == ["k_prefix"]
    assert (
        "k_matmul:in:w" in dbgext("show", run.path).stdout and run.find("k_append:cache").name == "k_append"
    )
    assert sum("# no flags fit blocks->scale, blocks->values" in line for line in lines) == 1
    run, printed = trace(debugger, program, [f"dbgext: {line}" for line in lines])
    assert_as_printed(run, [each for each in printed if not each[2].startswith("blocks->")])


def test_the_tensors_are_found_in_clangs_optimised_code(debugger, build):
    assert_as_printed(*trace(debugger, build("kernels.cc", "-O2", compiler=clang()), FUNCTIONS))


def test_inlined_calls_have_all_their_outputs_and_no_wrong_input(debugger, build):
    run, printed = trace(debugger, build("kernels.cc", *INLINED), FUNCTIONS)
    ours, theirs = (
        [each for each in run if each.role == "output"],
        [each for each in printed if each[1] == "output"],
    )
    assert [each.op for each, tensor in zip(ours, theirs, strict=True) if not holds(run, each, tensor)] == []
    assert all(any(holds(run, each, tensor) for tensor in printed) for each in run)
    assert len(run) >= len(printed) - 2


def test_a_vectorised_loop_and_its_tail_are_one_call(debugger, build):
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the processor has no AVX2")
    program = build("vectorised.cc", "-O3", "-mavx2", "-mf16c")
    run, printed = trace(debugger, program, ["k_relu", "k_widen"])
    assert all(holds(run, *pair) for pair in zip(run, printed, strict=True))


def test_a_call_that_was_left_out_is_not_taken_for_another(debugger, build):
    program = build("kernels.cc", "-O0")
    for name, locations in (("whole", ["k_squares", "k_reversed"]), ("part", ["k_squares", "k_misspelt"])):
        flags = [word for each in locations for word in ("--at", each)]
        dbgext("run", "--debugger", debugger.name, "-o", debugger.folder / name, *flags, "--", program)
    assert dbgext("diff", "part", "whole", cwd=debugger.folder).stdout.startswith("inconclusive")


def test_a_large_struct_gives_formulas_soon():
    sizes = {f"layer.unused{number}": number % 2 for number in range(200)} | {"layer.h": 3, "layer.w": 12}
    assert formulas_for(36, sizes)[0] == ("layer.h", "layer.w")


def test_a_proposed_shape_keeps_the_axes_of_every_call():
    def weight(shape):
        view = TensorView(0, shape, DTYPES["float32"])
        return [
            UsedTensor(
                "w", True, view, SimpleNamespace(items_before=lambda _: 0, dtype=view.dtype), *[False] * 3
            )
        ]

    proposal = Proposal("conv")
    proposal.add(weight((6, 27)), {"inputs": 3, "height": 8, "outputs": 6}, False)
    proposal.add(weight((6, 6, 9)), {"inputs": 6, "height": 8, "outputs": 6}, False)
    assert proposal.line() == "--at conv --out w --shape outputs,inputs,9"


def test_named_parameters_that_the_optimiser_has_lost(debugger, build):
    lines = [
        MATMUL,
        "k_softmax --in x --shape count --out out --shape count",
    ]
    run, printed = trace(debugger, build("kernels.cc", *INLINED), lines)
    printed = [each for each in printed if each[0] in ("k_matmul", "k_softmax")]
    assert [each.variable for each in run] == [each[2] for each in printed]
    assert all(holds(run, *pair) for pair in zip(run, printed))


def parsed(*words):
    add_trace_flags(parser := argparse.ArgumentParser())
    arguments = parser.parse_args(attach_view_flags(list(map(str, words))))
    check_trace_flags(arguments, None)
    return [(each["location"], each["in"], each["out"]) for each in arguments.at], arguments.step_at


@pytest.mark.parametrize("encoding, ending", [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_of_lines_as_people_save_it(tmp_path, encoding, ending):
    lines = ["# the user's kernels", "--step-at forward", "norm", "", "--at add --in a --shape 'n + 1' \\ "]
    lines += ["  --out b  # in place", "--at relu --at gelu", "\t--out x --shape n"]
    (tmp_path / "at.txt").write_bytes(ending.join(lines).encode(encoding))
    shared = [], ["x --shape 'n'"]
    expected = [("first", [], []), ("norm", [], []), ("add", ["a --shape 'n + 1'"], ["b"])]
    expected += [("relu", *shared), ("gelu", *shared), ("last", [], ["y"])]
    assert parsed("--at", "first", "--at-file", tmp_path / "at.txt", "--at", "last", "--out", "y") == (
        expected,
        "forward",
    )


@pytest.mark.parametrize(
    "text, cause",
    [
        ("", "names no function"),
        ("f\n--at g --out 'x", "line 2: a quote"),
        ("f\ng --ouy x", "line 2: unrecognized"),
    ],
)
def test_a_bad_file_of_lines(tmp_path, text, cause):
    (tmp_path / "at.txt").write_text(text)
    with pytest.raises(DbgextError, match=cause):
        parsed("--at-file", tmp_path / "at.txt")
