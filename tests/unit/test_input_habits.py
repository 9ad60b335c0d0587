"""Files as people bring them."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from shell import shell_fixture  # noqa: F401

from dbgext import open_run
from dbgext.capture.unknown_programs import why_nothing_ran
from dbgext.cli.bisect_sweeps import settings_of
from dbgext.support.reading import decoded
from dbgext.verdict.pairing.mapping import read_rules

VALUES = np.float32([[1, -2.5], [0.375, 4]])


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\N{MINUS SIGN}1,2\n", "utf-8"),
        ("# µs °C\n1 2\n", "utf-8"),
        ("卷积,b\n", "utf-8-sig"),
        ("卷积,b\n", "utf-16"),
        ("1,2\n", "utf-16"),
    ],
)
def test_encodings(text, encoding):
    assert decoded(text.encode(encoding)) == text
    assert decoded(text.replace("\n", "\r\n").encode(encoding)) == text


def test_bytes_of_another_encoding_are_escaped():
    assert decoded("für 1".encode("cp1252")) == r"f\xfcr 1"


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_types_that_numpy_saves_as_bare_bits(shell, name):
    narrow = VALUES.astype(getattr(ml_dtypes, name))
    np.save("reference.npy", VALUES)
    np.save("void.npy", narrow)
    np.save("bits.npy", narrow.view(f"u{narrow.itemsize}"))
    np.savez("stored.npz", x=narrow)
    np.savez_compressed("packed.npz", x=narrow)
    for file in ("void.npy", "bits.npy", "stored.npz", "packed.npz"):
        (record,) = shell.json("show", file, "--dtype", name)["tensors"]
        assert (record["dtype"], record["min"], record["max"]) == (name, -2.5, 4)
        assert shell("diff", file, "reference.npy", "--dtype", name)[0] == 0
    assert "--dtype" in shell("show", "void.npy")[1]


def test_text_entries_of_an_archive_are_no_tensors(shell):
    np.savez("a.npz", x=VALUES, model="resnet")
    assert shell("diff", "a.npz", "a.npz")[0] == 0
    assert "model" in shell("show", "a.npz")[1]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(lldb) p x\n(float[3]) ([0] = 1, [1] = 2.5, [2] = NaN)\n", [1, 2.5, np.nan]),
        (
            "(float[2][2]) a = {\n  [0] = ([0] = 1, [1] = 2)\n  [1] = ([0] = 3, [1] = 4)\n}\n",
            [[1, 2], [3, 4]],
        ),
        ("(std::vector<float>) $0 = size=2 {\n  [0] = 1\n  [1] = -Inf\n}\n", [1, -np.inf]),
        ("(std::array<int, 2>) {\n  _M_elems = ([0] = 1, [1] = 2)\n}\n", [1, 2]),
        ("(double *) $0 = 0x00007fffffffe460 {\n  (double) [0] = 1\n  (double) [1] = 0\n}\n", [1, 0]),
        ("[[ True False]\n [False  True]]", [[1, 0], [0, 1]]),
        ("TRUE,FALSE\n", [1, 0]),
    ],
)
def test_printed_values(tmp_path, text, expected):
    (tmp_path / "a").write_text(text)
    assert np.array_equal(open_run(tmp_path / "a").load("a"), expected, equal_nan=True)


def test_an_empty_last_column_is_not_dropped_silently(shell):
    Path("all.csv").write_text("1,2,\n3,4,\n")
    assert "empty" in shell("show", "all.csv")[1]
    Path("some.csv").write_text("1,2,\n3,4,5\n")
    status, out = shell("show", "some.csv")
    assert status == 2 and "line 1 of some.csv has an empty cell" in out


@pytest.mark.parametrize(
    ("text", "has_heading"),
    [("Logits,,\n,,\n1,2,3\n", True), (",a,b\n0,1,2\n", True), ("1,n/a\n3,4\n", False)],
)
def test_only_a_heading_is_called_one(shell, text, has_heading):
    Path("x.csv").write_text(text)
    status, out = shell("show", "x.csv")
    assert status == 2 and "line 1" in out and ("remove any heading" in out) == has_heading


@pytest.mark.parametrize(
    "heading", ["Layer mapping\n", "Layers of the port,\n,\n", "Export 3,by me,today\nactual,reference\n"]
)
def test_a_mapping_may_have_a_title(tmp_path, heading):
    (tmp_path / "map.csv").write_text(f"{heading}a,b\nc,d\n")
    assert [rule[:2] for rule in read_rules(tmp_path / "map.csv")] == [("a", "b"), ("c", "d")]


def test_a_quoted_scale_is_named(shell):
    np.save("x.npy", VALUES)
    np.save("codes.npy", np.int8(VALUES * 8))
    Path("scales.json").write_text(json.dumps({"*": "0.125"}))
    assert "without quotes" in shell("quant", "x.npy", "codes.npy", "--scales", "scales.json")[1]


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        (",alg:eltwise_gelu_erf", ",alg:eltwise_gelu_tanh", 1),
        (",alg:eltwise_relu alpha:0.1 beta:0", ",alg:eltwise_relu alpha:0 beta:0", 1),
        ("attr-post-ops:eltwise_relu,alg:x", ",alg:x", 1),
        ("attr-scratchpad:user,alg:x", ",alg:x", 0),
    ],
)
def test_onednn_logs_that_compute_different_things(shell, ours, theirs, status):
    line = "onednn_verbose,exec,cpu,eltwise,jit:avx2,forward_inference,data_f32::blocked:ab:f0,{},2x8,0.1\n"
    Path("a").write_text(line.format(ours))
    Path("b").write_text(line.format(theirs))
    assert shell("diff", "a", "b")[0] == status


def test_the_sweeps_reach_mkl_and_fbgemm():
    assert all(each.variables["MKL_DYNAMIC"] == "FALSE" for each in settings_of("threads"))
    if "avx2" in Path("/proc/cpuinfo").read_text():
        names = {each.label.partition("=")[0] for each in settings_of("isa")}
        assert names >= {"MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "FBGEMM_ENABLE_INSTRUCTIONS"}


def test_a_program_that_cannot_be_traced_is_named():
    assert "MNN" in why_nothing_ran(None, "/usr/bin/python3", ["/x/site-packages/_mnncengine.so"])
    assert "TensorRT" in why_nothing_ran(None, "/x/infer", ["/opt/lib/libnvinfer.so.10"])
    assert "`exec`" in why_nothing_ran(None, "/usr/bin/dash", [])
    assert "if engine runs its own kernels" in why_nothing_ran(None, "/x/engine", [])
