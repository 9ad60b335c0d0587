"""InfiniTrain's and NNIE's tensors in a process, and files of numbers in tensor-diff."""

import numpy as np
import pytest
from adapters import corrupting
from harness import assert_same_bits
from tracing import record

IN_MAIN = ["break checkpoint", "run", "up"]
COUNTING = np.arange(1, 7, dtype="f4").reshape(2, 3)


def test_nnie_blobs_lose_their_padding(debugger, build):
    cases = {
        "features": "features",
        "image": "image",
        "sequence": "sequence",
        "&features --as nnie": "features",
    }
    dumps = [f"tensor-dump {case} {number}.npy" for number, case in enumerate(cases)]
    out = debugger.run(
        build("nnie_lookalike.cc"),
        [*IN_MAIN, *dumps, "tensor-print narrow", "tensor-print video", corrupting(*list(cases)[:2])],
    )
    for number, name in enumerate(cases.values()):
        assert_same_bits(debugger.folder / f"{number}.npy", debugger.folder / f"expected_{name}.npy")
    assert "survived" in out
    assert "rows of 16 bytes" in out["tensor-print narrow"] and "YVU420SP" in out["tensor-print video"]


def test_tensor_diff_reads_raw_text_and_hex_files(debugger, build):
    codes = np.arange(60, dtype="i4") * 1001 - 30000
    values = (codes / 4096).astype("f4")
    values.tofile(debugger.folder / "a.bin")
    (values + 1).tofile(debugger.folder / "wrong.bin")
    (debugger.folder / "a.txt").write_text(f"$1 = {{{', '.join(map(str, values))}}}\n")
    hex_file = "seg0_layer1_output0_inst.linear.hex"
    (debugger.folder / hex_file).write_text("".join(f"{code:08x}\n" for code in codes.view("u4")))
    same = [
        "features a.bin",
        "a.bin features --dtype f32",
        "features a.bin --dtype f32 --shape 2,3,2,5",
        "features a.txt",
        f"features {hex_file}",
        "pointer a.bin",
        "a.bin pointer --shape 6,10",
        "pointer a.txt --shape 6,10 --dtype f32",
        "a.txt a.bin --dtype f32 --shape 6,10 --slice 1",
    ]
    other = {
        "features wrong.bin": "different",
        "a.bin wrong.bin": "add --dtype",
        "pointer a.txt --shape 7": "60 values",
    }
    out = debugger.run(
        build("nnie_lookalike.cc"), [*IN_MAIN, *(f"tensor-diff {each}" for each in (*same, *other))]
    )
    for case, text in {**dict.fromkeys(same, " equals "), **other}.items():
        assert text in out[f"tensor-diff {case}"], case


@pytest.mark.parametrize("flags", [(), ("-DWITHOUT_BOOL",)])
def test_infinitrain_tensors_with_either_numbering(debugger, build, flags):
    commands = [
        "tensor-dump result 0.npy",
        "tensor-dump (void*)held 1.npy",
        "tensor-print gpu",
        "tensor-print damaged",
        corrupting("result"),
    ]
    out = debugger.run(build("infinitrain_lookalike.cc", *flags), [*IN_MAIN, *commands])
    for number in range(2):
        assert_same_bits(debugger.folder / f"{number}.npy", debugger.folder / "expected_result.npy")
    assert "survived" in out
    assert "GPU memory" in out["tensor-print gpu"] and "element count" in out["tensor-print damaged"]


def test_infinitrain_modules_are_traced_by_path(debugger, build):
    run, _ = record(debugger.folder, [build("infinitrain_lookalike.cc")], debugger=debugger.name)
    names = [("h.0", "forward"), ("h", "forward"), ("Block", "forward")]
    names += [(name, "backward") for name, _ in reversed(names)]
    assert run.complete and [(each.step, each.name, each.phase) for each in run] == [
        (step, *each) for step in (0, 1) for each in names
    ]
    for each, factor in zip(run.records[6:], (4, 12, 60, -1, -5, -15)):
        assert_same_bits(run.load(each), COUNTING * factor)
    given, weight = run.graph.maker(run.records[6]).inputs
    assert given.producer is None and (weight.name, weight.is_weight, weight.max) == ("h.0.weight", True, 42)
    assert run.graph.results == [("output", 2, 0, None, 0), ("output", 8, 1, None, 0)]


def test_infinitrain_functions_are_traced_without_debug_info(debugger, build):
    program = build("infinitrain_lookalike.cc", "-DWITHOUT_BOOL", "-O2", "-g0")
    flags = ["--trace", "infinitrain", "--depth", "1", "--inputs", "--step", "1"]
    run, _ = record(debugger.folder, [program], *flags, debugger=debugger.name)
    functions = [each for each in run if each.op == "AFunctionThatScales"]
    assert run.complete and [each.role for each in functions] == ["input", "output"] * 6
    assert_same_bits(run.load(functions[5]), debugger.folder / "expected_result.npy")
    assert_same_bits(run.load(functions[-1]), debugger.folder / "expected_gradient.npy")
    made = [each.seq for each in functions[1::2]]
    sources = [run.graph.maker(seq).inputs[0].producer for seq in made]
    assert sources == [None, *made[:2], None, *made[3:5]] and run.graph.step_outputs == {made[2]}
