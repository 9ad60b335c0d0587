"""`dbgext diff` from the shell: exit statuses, and the text, JSON and CSV reports."""

import csv
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from dbgext import RunWriter
from dbgext.cli.main import main

VALUES = np.random.default_rng(0).normal(size=(4, 2, 3, 8, 8)).astype("f4")
NAMES = ("input", "conv1", "conv2", "head")


@pytest.fixture
def diff(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def diff(*words):
        status = main(["diff", *map(str, words)])
        return status, *capsys.readouterr()

    return diff


def write(folder, values, names=NAMES):
    with RunWriter(folder) as run:
        for line, (name, array) in enumerate(zip(names, values), 86):
            run.add(name, array, op=name.rstrip("12"), source=f"model.py:{line}")


@pytest.fixture
def faulty(diff):
    values = VALUES.copy()
    values[2, ..., -1] += 1
    values[3] += 0.3
    write("actual", values)
    write("reference", VALUES)


def test_the_summary_leads_with_the_answer(diff, faulty):
    status, out, err = diff("actual", "reference")
    assert (status, err) == (1, "")
    assert out.splitlines()[0] == "different: first wrong at operator 2, conv2, model.py:88"
    assert "wrong only in the last column" in out.splitlines()[2]
    assert len(out.splitlines()) < 25
    assert diff("reference", "reference")[1].splitlines() == [
        "same: 4 pairs, with no difference at all",
        "  results           value head agrees exactly",
    ]


def test_json_has_the_promised_keys_and_a_tolerance_that_passes(diff, faulty):
    status, out, _ = diff("actual", "reference", "--json")
    report = json.loads(out)
    promised = {
        "actual": "conv2",
        "reference": "conv2",
        "op": "conv",
        "source": "model.py:88",
        "cause": "localized",
    }
    assert (status, report["verdict"], report["unmatched"]) == (1, "different", [])
    assert promised.items() <= report["first"].items()
    assert [pair["status"] for pair in report["pairs"]] == ["same", "same", "origin", "inherited"]
    for flag, value in report["would_pass"].items():
        assert diff("actual", "reference", f"--{flag}", value)[0] == 0
        assert diff("actual", "reference", f"--{flag}", value * 0.85)[0] == 1


def test_json_is_strict_and_keeps_an_empty_first(diff):
    np.save("a.npy", [np.nan, np.inf, 1e308, 1])
    np.save("b.npy", [0, 0, -1e308, 0.0])
    report = json.loads(diff("a.npy", "b.npy", "--json")[1], parse_constant=pytest.fail)
    assert report["first"]["cause"] == "nonfinite"
    assert json.loads(diff("b.npy", "b.npy", "--json")[1])["first"] is None


def test_per_operator_tolerances(diff, faulty):
    assert diff("actual", "reference", "--tolerance", "conv:atol=1.1", "--tolerance", "h*:cosine=0.9")[0] == 0
    assert "head" in diff("actual", "reference", "--tolerance", "conv2:atol=1.1,rtol=0", "--atol", 0.1)[1]


def test_a_plain_folder_meets_an_archive(diff):
    os.mkdir("folder")
    for number, (name, array) in enumerate(zip(NAMES, VALUES)):
        np.save(f"folder/{5 * number}_{name}.npy", array)
    np.savez("all.npz", **dict(zip(NAMES, VALUES)))
    assert diff("folder", "all.npz")[0] == 0


def test_hostile_names_stay_text(diff):
    names = ['=HYPERLINK("x")', " +1;@SUM(A1)", "\x1b[2J\n-2", "größe"]
    write("actual", VALUES * 2, names)
    write("reference", VALUES, names)
    out = diff("actual", "reference", "--csv", "out.csv")[1]
    with open("out.csv", newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["actual"] for row in rows] == [
        '\'=HYPERLINK("x")',
        "' +1;'@SUM(A1)",
        "\\x1b[2J\\n-2",
        "größe",
    ]
    assert float(rows[3]["max_abs"]) == np.abs(VALUES[3]).max()
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("actual nowhere", "nowhere does not exist"),
        ("actual .", "is not a run"),
        ("actual", "required"),
        ("actual reference --atol -1", "atol cannot be"),
        ("actual reference --cosine 99", "a cosine cannot be"),
        ("actual reference --tolerance 0.1", "cannot read --tolerance"),
        ("actual reference --tolerance conv:abs=1", "'abs'"),
        ("actual reference --map nowhere", "cannot read nowhere"),
        ("actual reference --map actual/run.json", "neither a name nor null"),
        ("actual reference --html no/page.html", "folder does not exist"),
        ("actual reference --csv actual/manifest.jsonl", "could replace other data"),
    ],
)
def test_trouble_is_one_line_and_status_2(diff, faulty, words, message):
    status, out, err = diff(*words.split())
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_progress_goes_to_a_terminal_and_never_to_the_json(faulty):
    code = (
        "import sys, dbgext.cli.progress as p, dbgext.cli.main as m; p._QUIET_SECONDS = 0; sys.exit(m.main())"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", code, "diff", "actual", "reference", "--json"]
    done = subprocess.run(
        command,
        stdout=subprocess.PIPE,
        stderr=theirs,
        env={**os.environ, "TQDM_NCOLS": "80", "TQDM_NROWS": "24"},
    )
    shown = os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert b"comparing" in shown
    assert json.loads(done.stdout)["verdict"] == "different"
