import json
import sys

import pytest
from harness import dbgext, need_debugger, need_package

LAYERS = ["--at", "layer", "--name", "name", "--out", "out"]


@pytest.fixture
def varying(build):
    need_debugger("gdb")
    return build("varying.cc")


def repeat(folder, *words):
    done = dbgext("repeat", "--json", *words, cwd=folder, env={"OMP_NUM_THREADS": "4"})
    assert done.stdout, done.stderr
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(
    ("flaw", "verdict", "suspect"),
    [("noise", "noise", "reordering"), ("heap", "fault", "uninitialised"), ("clock", "fault", "unknown")],
)
def test_each_kind_of_variation_is_told_apart(tmp_path, varying, flaw, verdict, suspect):
    status, found = repeat(tmp_path, "-n", "2", *LAYERS, "--", varying, flaw)
    assert (status, found["verdict"], found["suspect"], found["first"]["op"]) == (1, verdict, suspect, "mix")


def test_a_race_is_named_and_its_evidence_kept(tmp_path, varying):
    words = ["repeat", "-n", "2", "-o", "out", *LAYERS, "--", varying, "race"]
    done = dbgext(*words, cwd=tmp_path, env={"OMP_NUM_THREADS": "4"})
    assert done.returncode == 1, done.stderr
    assert done.stdout.startswith("fault: first varies beyond tolerance at operator 1, mix, ")
    assert " race: " in done.stdout and "1 of the 1" in done.stdout
    assert "max abs error" in done.stdout and "out/002.run against out/001.run" in done.stdout
    assert sorted(path.name for path in (tmp_path / "out").glob("*.run")) == ["001.run", "002.run"]


@pytest.mark.parametrize(("flaw", "flags"), [("none", []), ("noise", ["--rtol", "1e-4"])])
def test_a_stable_program_passes(tmp_path, varying, flaw, flags):
    status, found = repeat(tmp_path, "-n", "2", *flags, *LAYERS, "--", varying, flaw)
    assert (status, found["verdict"], found["first"], found["runs"]) == (0, "stable", None, 2)


def test_a_run_that_fails_only_sometimes_is_a_fault(tmp_path, varying):
    script = f"[ -e seen ] && exit 3; : > seen; exec {varying} none"
    status, found = repeat(tmp_path, "-n", "2", *LAYERS, "--", "sh", "-c", script)
    assert (status, found["verdict"], found["first"]) == (1, "fault", None)
    assert found["notes"] == ["run 2: exit status 3, against exit status 0"]


def test_an_unseeded_torch_operator_is_not_called_a_race(tmp_path):
    need_debugger("gdb"), need_package("torch")
    program = "import torch; torch.nn.functional.dropout(torch.ones(512) * 3).sum()"
    status, found = repeat(tmp_path, "-n", "2", "--", sys.executable, "-c", program)
    assert (status, found["suspect"], found["first"]["op"]) == (1, "random", "dropout")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-n", "1", "--", "true"], "nothing to compare"),
        ([], "no program"),
        (["--", "./absent"], "not an executable"),
        (["--", "true"], "no operator was recorded"),
        (["--step", "x", "--", "true"], "'x' is not a count"),
        (["--timeout", "0.2", "--", "sleep", "60"], "ran out of time"),
    ],
)
def test_trouble_is_never_called_stable(tmp_path, words, message):
    need_debugger("gdb")
    done = dbgext("repeat", *words, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr.splitlines()[-1]
