"""Raw files and text files of numbers."""

from pathlib import Path

import numpy as np
import pytest
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import open_run

VALUES = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("f4")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5\n-2e3\nnan\n-inf\n", [1.5, -2000, np.nan, -np.inf]),
        ("# a comment\n1,2,3\n4,5,6\n", [[1, 2, 3], [4, 5, 6]]),
        ('"1.5";"2"\n;\n"3";"4"\n', [[1.5, 2], [3, 4]]),
        ("9007199254740993 1", [9007199254740993, 1]),
        ("0.1234567890123 1", [0.1234567890123, 1]),
        ("(gdb) p *x@6\n$1 = {1.5, 0 <repeats 3 times>, -nan(0x400000), \n  2}\n", [1.5, 0, 0, 0, np.nan, 2]),
        ("$2 = {{1, 2}, {0 <repeats 2 times>} <repeats 2 times>}", [[1, 2], [0, 0], [0, 0]]),
        ("$3 = std::vector of length 2, capacity 4 = {true, false}", [1, 0]),
        ("$4 = {_M_elems = {1, 2}}", [1, 2]),
        ("$5 = std::vector of length 2, capacity 2 = {44 ',', -1 '\\377'}", [44, -1]),
        (str(np.arange(24).reshape(2, 3, 4)), np.arange(24).reshape(2, 3, 4)),
    ],
)
def test_text_gives_its_values_and_shape(tmp_path, text, expected):
    path = tmp_path / "größe.TXT"
    path.write_text(text)
    for _ in range(2):
        values = open_run(path).load("größe")
        assert values.shape == np.shape(expected)
        np.testing.assert_array_equal(values, expected)
        save_as_windows_would(path)


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("1\n2\nx3\n", [], "line 3 of a.txt has 'x3'"),
        ("$1 = {1, 2...}", [], "set print elements unlimited"),
        ("$1 = {1, 2", [], "not closed"),
        ("1,5\n2,25\n", [], "decimal comma"),
        ("1,5;2,5\n", ["--shape", "4"], "decimal comma"),
        ('1.5,"4,000.5"\n', [], "thousands separator"),
        ("1.5,2\n,3\n", [], "from 1 to 2 values"),
        ("1.5,(3)\n", [], "'(3)'"),
        ("1.5\n#NUM!\n", [], "'#NUM!'"),
        ("1.5,,2\n", [], "empty cell"),
        ("1 2 3", ["--shape", "2,2"], "holds 3 values"),
        ("1 300", ["--dtype", "u8"], "300, which uint8 cannot hold"),
        ("1 2.5", ["--dtype", "i32"], "2.5, which int32 cannot hold"),
        ("\n", [], "no numbers"),
    ],
)
def test_doubtful_text_is_refused(shell, text, flags, cause):
    Path("a.txt").write_text(text)
    status, out = shell("show", "a.txt", *flags)
    assert status == 2 and "a.txt" in out and cause in out


def test_a_flat_file_takes_the_shape_of_the_other_side(shell):
    np.save("reference.npy", VALUES)
    VALUES.tofile("a.bin")
    np.savetxt("a.txt", VALUES.ravel(), "%.9g")
    assert shell("diff", "a.txt", "reference.npy")[1].startswith("same: a.txt equals")
    assert shell("diff", "reference.npy", "a.bin", "--dtype", "f32")[0] == 0
    reshaped = shell.json("diff", "a.bin", "reference.npy", "--dtype", "f32", "--shape", "4x-1")
    assert reshaped["first"]["cause"] == "shape"
    VALUES[:, ::-1].tofile("a.bin")
    assert shell.json("diff", "a.bin", "reference.npy", "--dtype", "f32")["first"]["cause"] == "channel-order"


def test_a_raw_file_needs_a_type_and_a_whole_number_of_values(shell):
    Path("a.bin").write_bytes(VALUES.tobytes()[:-1])
    assert "--dtype" in shell("show", "a.bin")[1]
    assert "95 bytes" in shell("show", "a.bin", "--dtype", "f32")[1]
    Path("a.bin").write_bytes((VALUES.view("u4") >> 16).astype("u2").tobytes())
    record = shell.json("show", "a.bin", "--dtype", "bf16", "--shape", "[2, 12]")["tensors"][0]
    assert (record["shape"], record["max"]) == ([2, 12], (VALUES.view("u4") & 0xFFFF0000).view("f4").max())


def test_long_text_is_not_split_inside_a_number(tmp_path):
    values = np.random.default_rng(1).normal(size=200_000).astype("f4")
    (tmp_path / "a.txt").write_text("\n".join(map(str, values)))
    np.testing.assert_array_equal(open_run(tmp_path / "a.txt").load("a"), values)
