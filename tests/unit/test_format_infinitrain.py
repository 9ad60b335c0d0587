"""InfiniTrain's precision checks."""

import ctypes
import hashlib
from pathlib import Path

import numpy as np
import pytest
from shell import save_as_windows_would, shell_fixture  # noqa: F401

from dbgext import RunWriter, open_run

VALUES = np.random.default_rng(0).normal(size=(2, 3, 2, 4)).astype("f4")
KEYS = ("wte_forward", "h.0_forward", "h.0_1_forward")
LIBM = ctypes.CDLL("libm.so.6")
LIBM.round.restype, LIBM.round.argtypes = ctypes.c_double, [ctypes.c_double]


def md5(values, tolerance):
    if tolerance:
        values = np.array(
            [LIBM.round(each * (1 / tolerance)) * tolerance for each in values.ravel().tolist()], "f4"
        )
    return hashlib.md5(values.tobytes()).hexdigest()


def line(key, values, tolerance=None, context="[GAS-0] [L-0]"):
    shown = ", ".join(f"{each:g}" for each in values.ravel()[:6])
    tail = f"min={values.min():g} max={values.max():g} mean={values.mean(dtype=float):g}"
    tail += f" [{shown}, ...] [NaN:0 Inf:0]"
    tail = tail if tolerance is None else f"md5={md5(values, tolerance)}"
    return f"{context} {key} tensor[0]: dtype=float32 shape=(2,4) {tail}\n"


def write_check(root, wrong=None, tolerance=None, has_files=True, keys=KEYS):
    (folder := Path(root, "20260101_120000", "rank_0")).mkdir(parents=True)
    values = VALUES.copy()
    if wrong:
        values[wrong[0], wrong[1] :] += 1
    lines = [line(*each, tolerance, "[GAS-2] [L-1] block 1") for step in values for each in zip(keys, step)]
    folder.with_name("precision_check_rank_0.log").write_text("".join(lines))
    for key, array in sorted(zip(keys, values[-1])) if has_files else ():
        np.save(folder / f"{key}.npy", array)
    return folder.parent


def test_files_belong_to_the_last_iteration(shell):
    save_as_windows_would(write_check("a") / "precision_check_rank_0.log")
    run = open_run("a")
    assert [(each.step, each.name, bool(each.file)) for each in run] == [
        (step, key, step == 1) for step in (0, 1) for key in KEYS
    ]
    assert (run.records[0].scope, run.records[0].extra) == ("block 1", {"accumulation_step": 2, "layer": 1})
    np.testing.assert_array_equal(run.load(run.records[-1]), VALUES[1, 2])


@pytest.mark.parametrize(("tolerance", "has_files"), [(None, True), (None, False), (1e-3, False)])
@pytest.mark.parametrize("step", [0, 1])
def test_the_first_wrong_tensor_follows_the_log(shell, tolerance, has_files, step):
    write_check("a", (step, 1), tolerance, has_files)
    write_check("b", None, tolerance, has_files, ("wte_0_forward", "h.0_0_forward", "h.0_1_forward"))
    first = shell.json("diff", "a", "b")["first"]
    assert (first["step"], first["actual"], first["reference"]) == (step, KEYS[1], KEYS[1])


def test_the_faulty_rank_is_named(shell):
    for root, wrong in (("a", (1, 2)), ("b", None)):
        check, other = write_check(root), write_check(f"{root}1", wrong)
        (other / "rank_0").rename(check / "rank_1")
        (other / "precision_check_rank_0.log").rename(check / "precision_check_rank_1.log")
    first = shell.json("diff", "a", "b")["first"]
    assert (first["rank"], first["actual"], first["basis"]) == (1, KEYS[2], "values")


def test_statistics_of_other_types_are_not_trusted(shell):
    for name, values in (("a.log", VALUES[0, 0]), ("b.log", VALUES[0, 1])):
        Path(name).write_text(
            line(KEYS[0], values).replace("float32", "bfloat16") + line(KEYS[1], VALUES[1, 0])
        )
    status, out = shell("diff", "a.log", "b.log")
    assert status == 0 and "1 tensor not compared" in out


def test_a_cut_log_is_not_the_same(shell):
    write_check("b", has_files=False)
    log = write_check("a", has_files=False) / "precision_check_rank_0.log"
    log.write_bytes(log.read_bytes()[:-20])
    status, out = shell("diff", "a", "b")
    assert status == 1 and f"line 6 of {log} is cut short" in out


@pytest.mark.parametrize("tolerance", [None, 0, 1e-3, 0.5])
def test_any_run_prints_as_the_log(shell, tolerance):
    halves = np.array([[0.25, -0.25, 1.25, -1e-9], [0.0025, 0.0005, 1e30, -0.75]], "f4")
    with RunWriter("run") as run:
        run.add("h.0", halves)
        run.add("h.0", VALUES[0, 0])
    flags = ["simple"] if tolerance is None else ["md5", "--md5-tolerance", tolerance]
    expected = line("h.0_forward", halves, tolerance) + line("h.0_1_forward", VALUES[0, 0], tolerance)
    assert shell("show", "run", "--format", *flags) == (0, expected)


@pytest.mark.parametrize("tolerance", [None, 0, 1e-3])
def test_a_trace_compares_with_a_log(shell, tolerance):
    Path("check.log").write_text("".join(line(*each, tolerance) for each in zip(KEYS, VALUES[0])))
    for folder, error in (("good", 0), ("bad", 1)):
        with RunWriter(folder) as run:
            for name, values in zip(("wte", "h.0", "h.0"), (*VALUES[0, :2], VALUES[0, 2] + error)):
                run.add(name, values)
    assert shell("diff", "good", "check.log")[0] == 0
    assert shell.json("diff", "bad", "check.log")["first"]["reference"] == KEYS[2]


def test_dir1_and_dir2_give_numpys_verdict_for_each_file(shell):
    folders = write_check("a", (1, 1)), write_check("b")
    cases = {
        "nan": ([np.nan], [np.nan]),
        "inf": ([np.inf], [np.inf]),
        "up": ([1.5], [1.0]),
        "down": ([1.0], [1.5]),
    }
    for name, sides in cases.items():
        for folder, values in zip(folders, sides):
            np.save(folder / f"{name}.npy", values)
    for name, other in (("shape", np.ones((1, 2))), ("type", np.ones(2, "f4"))):
        np.save(folders[0] / f"{name}.npy", np.ones(2))
        np.save(folders[1] / f"{name}.npy", other)
    np.save(folders[0] / "alone.npy", np.ones(2))
    words = ["diff", "--dir1", folders[0], "--dir2", folders[1], "--rtol", 0.4, "-v"]
    status, out = shell(*words, "--html", "report.html")
    for name, sides in cases.items():
        assert f"{'PASS' if np.allclose(*sides, 0.4, 1e-5) else 'FAIL'}: {name}.npy" in out
    assert status == 1 and "ERROR: shape.npy" in out and "ERROR: type.npy" in out
    assert "first wrong: rank_0/h.0_forward.npy" in out and "Summary: 3 passed, 4 failed, 2 errors" in out
    assert (
        shell("diff", "--dir1", folders[0] / "rank_0", "--dir2", folders[1] / "rank_0", "--atol", 2)[0] == 0
    )
