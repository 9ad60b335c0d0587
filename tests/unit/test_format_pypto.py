"""PyPTO's saved tensors, verify folders and pass rules."""

import csv
from pathlib import Path

import numpy as np
import pytest
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import open_run

VALUES = np.random.default_rng(0).normal(size=(4, 8)).astype("f4")
RELEASES = {
    "verify_result.csv": ("verifyType", "outputTensor", "outputValidShape", "outputDtype", "unknown"),
    "verify_result_metadata.csv": (
        "passName",
        "outputTensor",
        "outputValidShape",
        "outputDtype",
        "tensorOffset",
    ),
    "verify_graph_data_metainfo.csv": ("PHASE_NAME", "FILENAME", ":validshape", ":datatype", ":offset"),
}


def save(folder, name, time, values=VALUES, code=7, count=32):
    stem = Path(folder, "tensor", f"{name}_{1_700_000_000_000_000 + time}")
    stem.parent.mkdir(parents=True, exist_ok=True)
    values.tofile(f"{stem}.data")
    Path(f"{stem}.csv").write_text(f"key,value\ndtype,{code}\nshape,4x8\nelement_count,{count}\n")
    return Path(f"{stem}.csv")


def write_verify(report, is_tiled, fault=0):
    """Two operators in the baseline and in three passes, of which the last two may be wrong in EXP."""
    rows = []
    for number, stage in enumerate(("tensor_graph", "Pass_01_Tile", "Pass_02_Fold", "Pass_10_Late")):
        Path("verify", stage).mkdir(parents=True)
        for magic, (opcode, values) in enumerate((("ADD", VALUES + 1), ("EXP", np.exp(VALUES + 1)))):
            values[3] += fault if number > 1 and opcode == "EXP" else 0
            for start, stop in ((0, 2), (2, 4)) if is_tiled and number else ((0, 4),):
                file = (
                    f"-1~~i=0~5~{magic + 10 * start}~{opcode}~{magic}~{magic + 10 * start}~{len(rows)}.data"
                )
                values[start:stop].tofile(Path("verify", stage, file))
                rows.append((stage, file, f"[{stop - start}, 8]", "DT_FP32", f"[{start}, 0]"))
    with open(Path("verify", report), "w", newline="") as file:
        csv.writer(file, delimiter=";" if is_tiled else ",").writerows([RELEASES[report], *rows])


def test_saved_tensors_pair_without_their_times(shell):
    for folder, start, error in (("a", 0, 1), ("b", 50, 0)):
        save(folder, "late_1", start + 2, VALUES + error)
        table = save(folder, "步骤", start + 1, VALUES * 2 + error)
    table.write_text(table.read_text().replace(",", ";").upper())
    save_as_windows_would(table)
    assert shell.json("diff", "a", "b")["first"]["actual"] == "步骤"
    np.testing.assert_array_equal(open_run("b").load("步骤"), VALUES * 2)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"count": 64}, "contradicts its shape"),
        ({"values": VALUES[:3]}, "has 96 bytes"),
        ({"code": 17}, "E4M3 or E5M2"),
        ({"code": 10}, "'HF8'"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_is_judged(shell, damage, cause):
    for folder in "ab":
        save(folder, "first", 1, **(damage if folder == "a" else {}))
        save(folder, "second", 2, VALUES + (folder == "a"))
    result = shell.json("diff", "a", "b")
    assert result["first"]["actual"] == "second"
    assert cause in result["incomplete"][0] and "first_17" in result["incomplete"][0]


def test_dtype_settles_an_ambiguous_code(shell):
    table = save("a", "x", 1, np.full(32, 0x3C, "u1"), code=18)
    assert [shell.json("show", table, "--dtype", name)["tensors"][0]["max"] for name in ("e5m2", "e4m3")] == [
        1,
        1.5,
    ]


@pytest.mark.parametrize("report", RELEASES)
@pytest.mark.parametrize("fault", [0, 1])
def test_the_first_wrong_pass_and_operator_are_named(shell, report, fault):
    write_verify(report, report != "verify_result.csv", fault)
    result = shell.json("diff", "verify")
    assert result["verdict"] == ("different" if fault else "same") and not result["unmatched"]
    assert not fault or result["first"]["actual"].startswith("Pass_02_Fold/EXP")
    assert [record.op for record in open_run("verify/tensor_graph")] == ["ADD", "EXP"]


def test_a_pass_that_pypto_failed_is_never_called_the_same(shell):
    write_verify("verify_result_metadata.csv", True)
    Path("verify/verify_result_brief.csv").write_text("passName,verifyResult\nPass_10_Late,FAILED\n")
    status, out = shell("diff", "verify")
    assert status == 1 and "fails Pass_10_Late" in out


@pytest.mark.parametrize(
    ("rule", "golden", "wrong", "value", "passes"),
    [
        ("pypto-0.1", 1, 10, 50, True),
        ("pypto-0.1", 1, 11, 1.01, False),
        ("pypto-0.1", 1e-4, 1000, 0, True),
        ("pypto-0.1", 1e-4, 1001, 0, False),
        ("pypto-0.2", 1, 10, 1.01, True),
        ("pypto-0.2", 1, 11, 1.01, False),
        ("pypto-0.2", 1, 1, 2, False),
        ("pypto-0.2", 1, 1, np.nan, False),
    ],
)
def test_the_rules_at_their_limits(shell, rule, golden, wrong, value, passes):
    values = np.full(10_500, golden, "f4")
    np.savez("golden.npz", x=values, y=VALUES)
    values[:wrong] = value
    np.savez("output.npz", x=values, y=VALUES)
    assert shell("diff", "output.npz", "golden.npz", "--rule", rule, "--csv", "out.csv")[0] == (not passes)
    row = next(csv.DictReader(Path("out.csv").read_text().splitlines()))
    errors, lost = (wrong, 0) if value else (0, wrong)
    assert (int(row["out_of_tolerance"]), float(row["error_ratio"])) == (errors, errors / 10_500)
    assert int(row["lost_to_zero"]) == lost
