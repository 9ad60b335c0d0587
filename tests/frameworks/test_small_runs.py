"""Runs of real programs are small by default, and their sketches give the verdict that values would."""

import json
import shlex
import sys

import numpy as np
import pytest
from harness import PROGRAMS, line_of, need_package
from harness import dbgext as command

import dbgext

PROGRAM = PROGRAMS / "torch_sketches.py"
FAULTS = {"infer+rolled": "1/roll", "infer+other_weight": "1.fc/linear", "infer+narrow+rolled": "1/roll"}
HEALTHY = ["infer+narrow", "infer+rounded"]
TRAINING = ["train", "train+foreach", "train+fast_table"]
TABLE_BYTES = 8192 * 64 * 4


def record(folder, variants, *flags):
    need_package("torch")
    done = command("run", "-o", "all", *flags, "--", sys.executable, PROGRAM, *variants, cwd=folder)
    assert done.returncode == 0, done.stderr
    return {name: folder / "all" / f"process_{number}" for number, name in enumerate(variants)}


def size_of(folder):
    return sum(each.stat().st_size for each in folder.iterdir())


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    variants = ["infer", *FAULTS, *TRAINING, "merge", "merge+merges", "gate", "gate+narrow+doubled"]
    variants += ["recur", "recur+poked"]
    return record(tmp_path_factory.mktemp("default"), variants)


@pytest.fixture(scope="module")
def sketches(tmp_path_factory):
    variants = ["infer", "infer+part", "infer+extra", *FAULTS, *HEALTHY, *TRAINING, "mixed", "mixed+smoothed"]
    return record(tmp_path_factory.mktemp("sketches"), variants, "--stats-only")


@pytest.mark.parametrize("variant", FAULTS)
def test_sketches_name_the_operator_and_the_reason_that_values_do(default, sketches, variant):
    assert not list(sketches[variant].glob("*.npy"))
    with_values, without = (
        dbgext.compare(runs[variant], runs["infer"]).first for runs in (default, sketches)
    )
    assert with_values.actual == without.actual == FAULTS[variant]
    assert with_values.reason == without.reason and without.basis == "sketch"
    assert 0.5 < without.error / with_values.error < 2
    assert dbgext.compare(sketches[variant], default["infer"]).first.actual == FAULTS[variant]


@pytest.mark.parametrize("variant", HEALTHY)
def test_sketches_allow_for_narrow_types_and_rounded_weights(sketches, variant):
    assert dbgext.compare(sketches[variant], sketches["infer"]).same


def test_a_conversion_is_not_the_reason_for_the_wrong_weight_that_it_reads(default):
    assert "2 times" in dbgext.compare(default["gate+narrow+doubled"], default["gate"]).first.reason.text


def test_an_input_that_was_changed_is_not_taken_for_other_wiring(default):
    first = dbgext.compare(default["recur+poked"], default["recur"]).first
    assert first.op == "write" and first.source.endswith(line_of(PROGRAM.name, "state.numpy()"))


def test_a_small_fault_is_found_after_updates_that_agree_exactly(sketches):
    result = dbgext.compare(sketches["mixed+smoothed"], sketches["mixed"])
    assert (result.training.update, result.first.reason.actual) == (2, 0.02)


def test_an_extra_operator_needs_the_values_of_its_whole_step(sketches):
    said = command("diff", sketches["infer+extra"], sketches["infer"]).stdout
    assert said.count("--overwrite --step 0 ") == 2 and "--op" not in said


def test_a_part_of_the_input_needs_values(sketches):
    done = command("diff", sketches["infer+part"], sketches["infer"], "--partial")
    assert done.stdout.startswith("inconclusive") and "--budget none" in done.stdout


def test_the_printed_lines_record_just_the_values_that_explain_a_fault(tmp_path):
    need_package("torch")
    for name, variant in (("bad", "infer+rolled"), ("good", "infer")):
        command("run", "-o", name, "--stats-only", "--", sys.executable, PROGRAM, variant, cwd=tmp_path)
    said = command("diff", "bad", "good", cwd=tmp_path).stdout
    assert "agree exactly" not in said and line_of(PROGRAM.name, "# roll") in said
    for line in (each.partition("dbgext run")[2] for each in said.splitlines() if "dbgext run" in each):
        assert command("run", *shlex.split(line), cwd=tmp_path).returncode == 0
    assert {(each.step, each.op) for each in dbgext.open_run(tmp_path / "bad-values")} == {
        (0, "input"),
        (0, "roll"),
    }
    first = dbgext.compare(tmp_path / "bad-values", tmp_path / "good-values").first
    assert (first.actual, first.basis, first.reason.name) == ("1/roll", "values", "shifts")


def test_training_stores_each_gradient_and_each_new_weight_once(default):
    torch = pytest.importorskip("torch")
    for variant in TRAINING:
        run = dbgext.open_run(default[variant])
        assert run.complete and size_of(run.path) < 4.5 * TABLE_BYTES
        saved = torch.load(run.path.parents[1] / f"{variant}.pt").numpy()
        np.testing.assert_array_equal(
            run.load(run.records[run.updates[-1].parameters["0.weight"].after]), saved
        )


@pytest.mark.parametrize("basis", ["values", "sketch"])
def test_updates_are_judged_without_the_values_that_were_left_out(default, sketches, basis):
    runs = default if basis == "values" else sketches
    healthy, wrong = (dbgext.compare(runs[each], runs["train"]) for each in TRAINING[1:])
    assert healthy.same and len(healthy.training.updates) == 2
    assert (wrong.training.stage, wrong.training.update, wrong.first.basis) == ("optimizer", 0, basis)
    assert "the learning rate is twice the reference's" in wrong.first.reason.text


def test_preparing_weights_and_reshaping_cost_no_files(default):
    assert size_of(default["merge+merges"]) < size_of(default["merge"]) + 768 * 768 * 4 / 8  # of one weight
    run = dbgext.open_run(default["merge+merges"])
    *_, product, heads, flat = (each for each in run if each.op in ("linear", "view", "flatten.using_ints"))
    assert product.file and not (heads.file or flat.file)
    np.testing.assert_array_equal(run.load(heads), np.load(run.path / product.file).reshape(32, 12, 64))
    first = dbgext.compare(run, default["merge"]).first
    assert (first.actual, first.reason.kind) == ("0/linear", "weights")


def test_a_budget_leaves_a_complete_run_and_none_keeps_every_value(tmp_path, default):
    need_package("torch")
    program = "--", sys.executable, PROGRAM, "train"
    said = command("run", "-o", "tight", "--budget", "3M", *program, cwd=tmp_path).stderr
    assert "only sketches" in said and "MiB)" in said and size_of(tmp_path / "tight") < 3.3 * 2**20
    assert dbgext.compare(tmp_path / "tight", default["train"]).same
    command("run", "-o", "all", "--budget", "none", *program, cwd=tmp_path)
    run = dbgext.open_run(tmp_path / "all")
    files = [each.file for each in run if each.phase != "setup" and not each.uninitialized]
    assert all(files) and len(set(files)) == len(files)


ROLLING = """import sys, torch
torch.manual_seed(0)
torch.nn.Linear(16, 64)(torch.randn(8, 16)).roll(1 + {fault}, 1).tolist()
"""


def rolling(fault):
    need_package("torch")
    return ["--stats-only", "--", sys.executable, "-c", ROLLING.format(fault=fault)]


def test_bisect_finds_a_reordering_from_sketches(tmp_path):
    program = rolling("('shift' in sys.argv[1].split(','))")
    assert command("run", "-o", "good", *program, "", cwd=tmp_path).returncode == 0
    search = ["--json", "--candidates", "fold,shift", "--reference", "good"]
    done = command("bisect", *search, *program, "{}", cwd=tmp_path)
    assert json.loads(done.stdout)["culprits"] == ["shift"], done.stdout
    assert not list(tmp_path.rglob("*.npy"))
