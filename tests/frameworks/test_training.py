"""Updates: what is recorded of them, how two recipes compare, and what one run shows by itself."""

import json
import shlex
import shutil
import sys

import numpy as np
import pytest
from harness import PROGRAMS, line_of, need_debugger, need_package
from harness import dbgext as command
from shell import shell_fixture  # noqa: F401
from tracing import with_both

import dbgext
from dbgext.check.training.findings import findings_in

PROGRAM = PROGRAMS / "torch_training.py"
EQUIVALENT = [
    *(
        (each, "plain")
        for each in ("halves+fused+scaler", "foreach+logs+zeros+recomputes", "by_hand+rebinds")
    ),
    *((each, "plain") for each in ("autocast+evaluates", "compiled+checkpoints", "resumes", "unused")),
    ("plain", "by_hand+rebinds"),
    ("plain", "resumes"),
    ("hooks", "plain"),
    ("masters+bfloat16", "plain"),
    ("scaler+clips+float16", "clips"),
    ("rmsprop+autocast", "rmsprop"),
    ("no_optimiser+halves", "no_optimiser"),
]
# Each with its reference, its stage and update, the marker of its line, and a part of the reason.
FAULTS = [
    ("halves+means+autocast", "plain", "forward", 0, "means", "where their labels call for 1/4 and 3/4"),
    ("no_optimiser+halves+means", "no_optimiser", "forward", 0, "means", "their labels call for 1/4 and 3/4"),
    ("triple", "plain", "forward", 0, "means", "every gradient is 3 times the reference's"),
    ("old_batch+halves", "plain", "forward", 1, "unwritten", "8 samples are not the reference's"),
    ("eps+autocast", "plain", "forward", 0, "eps", "eps is 0.01, and 1e-5 in the reference"),
    ("attends+autocast", "masks+autocast", "forward", 0, "masks", "the reference has a mask here"),
    ("small_eps+halves", "plain", "forward", 0, "eps", "eps is 1e-6, and 1e-5 in the reference"),
    ("stays_in_autocast+autocast", "plain", "forward", 1, "head", "a copy of head.weight from before"),
    ("masters+bfloat16+not_copied", "masters+bfloat16", "forward", 1, "unwritten", "was not copied back"),
    ("old_copy", "plain", "forward", 1, "old_copy", "a copy of block.down.weight from before"),
    ("wrong_backward+halves+scaler", "plain", "backward", 0, "wrong_backward", "2 times the reference's"),
    ("detached", "plain", "backward", 0, "detached", "no gradient reaches block.norm.weight and 3 more"),
    ("dropout+recomputes+redraws", "dropout+evaluates", "backward", 0, "dropout", "drew another mask"),
    ("no_zero+fused", "plain", "between", 1, "no_zero", "still holds the last update's"),
    ("halves+clears", "plain", "between", 0, "no_zero", "cleared between micro-batches"),
    ("scaler+clips+scaled+fused", "clips", "between", 0, "scaled", "clipped while still scaled by 256"),
    ("plain", "clips", "between", 0, "step", "the reference clips the gradients"),
    ("divides", "plain", "between", 0, "divides", "every gradient is 1/4 times the reference's"),
    ("resumes+half_rate", "plain", "optimizer", 0, "step", "the learning rate is half the reference's"),
    ("resumes+forgets", "plain", "optimizer", 0, "step", "starts anew"),
    ("no_decay+autocast", "plain", "optimizer", 0, "step", "weight_decay is 0, and 0.01 in the reference"),
    ("left_out", "plain", "optimizer", 0, "step", "block.up.weight is not updated"),
    ("plain", "left_out", "optimizer", 0, "step", "it trains block.up.weight and 1 more"),
    ("by_hand+uncorrected", "plain", "optimizer", 0, "uncorrected", "block.down.weight is 0.1"),
    ("short", "plain", "optimizer", 2, "step", "the reference makes 1 more update"),
    ("dropout+evaluates+other_samples", "dropout+evaluates", "evaluation", 2, "unwritten", "reference"),
    ("dropout+evaluates+still_training", "dropout+evaluates", "evaluation", 2, "dropout", "train is true"),
]  # fmt: skip
# What a watch finds, whether that is certain, and its line.
FINDINGS = {
    "halves+no_zero": ("not_cleared", True, "step"),
    "stays_in_autocast+autocast": ("stale_weight", True, "head"),
    "masters+bfloat16+not_copied": ("stale_weight", True, "unwritten"),
    "masters+bfloat16+no_zero": ("not_cleared", True, "no_zero"),
    "unwritten": ("uninitialized", True, "unwritten"),
    "detached": ("no_gradient", False, "eps"),
    "left_out": ("never_updated", False, "step"),
    "bfloat16+tiny_rate": ("lost_update", False, "step"),
}
WITHOUT_FINDINGS = ["unused+frozen+halves+zeros", "scaler+overflows+float16+fused", "by_hand+autocast"]


def record_variants(folder, variants, *flags):
    need_package("torch")
    done = command("run", "-o", "all", *flags, "--", sys.executable, PROGRAM, *variants, cwd=folder)
    assert done.returncode == 0, done.stderr
    return {name: folder / "all" / f"process_{number}" for number, name in enumerate(variants)}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    named = {name for case in (*EQUIVALENT, *FAULTS) for name in case[:2]}
    named |= {"scaler+overflows+float16", "long+steep", "long+steep+halves", "killed"}
    return record_variants(tmp_path_factory.mktemp("recipes"), sorted(named))  # a checkpoint before its use


@pytest.fixture(scope="module")
def watches(tmp_path_factory):
    flags = "--stats-only", "--keep-last", "2"
    return record_variants(tmp_path_factory.mktemp("watches"), [*FINDINGS, *WITHOUT_FINDINGS], *flags)


def assert_updates_are(run, expected, optimiser):
    seen = {}
    for update in run.updates:
        for name, line in update.parameters.items():
            before, gradient, after = (
                run.load(run.records[at]) for at in (line.before, line.gradient, line.after)
            )
            seen[f"{update.number} gradient {name}"], seen[f"{update.number} added {name}"] = (
                gradient,
                after - before,
            )
            assert line.settings.get("optimizer") == optimiser
    assert run.complete and seen.keys() == set(expected)
    for name, values in seen.items():
        np.testing.assert_array_equal(values, expected[name], name)


def test_both_recorders_write_the_gradients_and_steps_that_the_program_saw(tmp_path, monkeypatch):
    need_package("torch"), need_debugger("gdb"), monkeypatch.chdir(tmp_path)
    run, _ = with_both([sys.executable, PROGRAM, "saves+short+foreach+clips"])
    assert_updates_are(run, np.load("expected.npz"), "AdamW")
    assert [each.parameters["head.bias"].settings["lr"] for each in run.updates] == [1e-2, 1e-2 * 0.9]


def test_a_step_that_may_have_gone_unseen_is_not_called_left_out(runs, tmp_path):
    folder = shutil.copytree(runs["left_out"], tmp_path / "missed")
    assert "never_updated" in [each.kind for each in findings_in(dbgext.open_run(folder))]
    info = json.loads((folder / "run.json").read_text())
    info.update(complete=False, gaps=["an operator cannot be read"], gap_codes=["missed"])
    (folder / "run.json").write_text(json.dumps(info))
    assert findings_in(dbgext.open_run(folder)) == []


def test_paddles_updates_are_recorded_and_compared(tmp_path):
    need_package("paddle"), need_debugger("gdb")
    program = PROGRAMS / "paddle_training.py"
    for name, words in {"faulty": ["halves", "no_zero"], "plain": []}.items():
        assert command("run", "-o", name, "--", sys.executable, program, *words, cwd=tmp_path).returncode == 0
    assert_updates_are(dbgext.open_run(tmp_path / "plain"), np.load(tmp_path / "expected.npz"), "AdamW")
    assert findings_in(dbgext.open_run(tmp_path / "plain")) == []
    result = dbgext.compare(tmp_path / "faulty", tmp_path / "plain")
    assert (result.training.stage, result.training.update, result.first.reason.kind) == (
        "between",
        1,
        "not_cleared",
    )
    assert result.first.source.endswith(line_of(program.name, "# no_zero"))


@pytest.mark.parametrize(("actual", "reference"), EQUIVALENT)
def test_an_equivalent_recipe_is_the_same(runs, actual, reference):
    result = dbgext.compare(runs[actual], runs[reference])
    assert result.same and result.training.stage is None, result
    assert sum(each.kind == "gradient" and each.agree for each in result.results) == 8 * len(
        result.training.updates
    )


@pytest.mark.parametrize(("actual", "reference", "stage", "update", "marker", "reason"), FAULTS)
def test_a_fault_gets_its_stage_line_and_reason(runs, actual, reference, stage, update, marker, reason):
    result = dbgext.compare(runs[actual], runs[reference])
    assert (result.training.stage, result.training.update) == (stage, update), result
    assert reason in result.first.reason.text
    assert result.first.source.endswith(line_of(PROGRAM.name, f"# {marker}"))


def test_skipped_steps_leave_the_verdict_open(runs):
    result = dbgext.compare(runs["scaler+overflows+float16"], runs["plain"])
    assert not result.conclusive and "the loss scaler skipped 2 steps" in result.incomplete[0]


def test_a_run_that_was_killed_is_not_blamed_for_its_missing_updates(runs):
    assert not dbgext.compare(runs["killed"], runs["plain"]).conclusive


def test_the_last_steps_of_a_run_are_lined_up_with_a_whole_one(runs, tmp_path):
    kept = record_variants(tmp_path, ["autocast", "autocast+no_zero"], "--keep-last", "2")
    result = dbgext.compare(kept["autocast"], runs["plain"])
    assert result.same and [each.reference_update for each in result.training.updates] == [1, 2]
    assert not dbgext.compare(kept["autocast+no_zero"], runs["plain"]).same


def test_runs_that_drift_apart_are_the_same_and_say_from_where(runs):
    result = dbgext.compare(runs["long+steep+halves"], runs["long+steep"])
    errors = [each.gradient_error for each in result.training.updates]
    assert result.same and errors[0] < 1e-5 and max(errors) > 1e-2, errors
    assert f"from update {result.training.drifted_from} on the runs have merely drifted" in result.remarks[0]


def test_the_text_json_and_page_tell_of_the_updates(runs, shell, tmp_path):
    status, text = shell("diff", runs["no_zero+fused"], runs["plain"], "--html", tmp_path / "page.html")
    assert status == 1 and text.startswith(
        "different: update 1 goes wrong between the backward pass and the step"
    )
    page = (tmp_path / "page.html").read_text()
    assert page.count("<title>actual, update") == 3 and page.count("<th>block.up</th>") == 1
    training = shell.json("diff", runs["halves+fused+scaler"], runs["plain"])["training"]
    assert [each["loss"] for each in training["updates"]] == pytest.approx(
        [each["reference_loss"] for each in training["updates"]]
    )
    assert set(training["updates"][0]["layers"]) == {"table", "block.norm", "block.up", "block.down", "head"}
    assert shell.json("diff", runs["plain"], runs["plain"], "--by-operator")["training"] is None


@pytest.mark.parametrize("damage", ["cut", "gone", "part"])
def test_damaged_updates_never_pass(runs, tmp_path, damage):
    path = shutil.copytree(runs["plain"], tmp_path / "run") / "updates.jsonl"
    first, *lines = path.read_text().splitlines(keepends=True)
    if damage == "part":
        lines.insert(0, json.dumps({**json.loads(first), "shape": [2], "parts": {"a": [1, 5]}}) + "\n")
    path.unlink() if damage == "gone" else path.write_text("".join(lines))
    assert not dbgext.open_run(path.parent).complete and not dbgext.compare(path.parent, runs["plain"]).same


@pytest.mark.parametrize("variant", FINDINGS)
def test_a_watch_has_its_finding(watches, shell, variant):
    (kind, is_certain, marker), answer = FINDINGS[variant], shell.json("check", watches[variant])
    assert [each["kind"] for each in answer["findings"] if each["kind"] != "nonfinite"] == [kind]
    assert answer["verdict"] == ("faulty" if is_certain else "inconclusive")
    assert answer["findings"][0]["source"].endswith(line_of(PROGRAM.name, f"# {marker}"))


@pytest.mark.parametrize("variant", WITHOUT_FINDINGS)
def test_what_a_program_means_to_do_is_no_finding(watches, shell, variant):
    answer = shell.json("check", watches[variant])
    assert answer["updates"] and [each for each in answer["findings"] if each["kind"] != "nonfinite"] == []


def launch(folder, variant):
    """Two ranks. A shell starts them, since torchrun would import torch too."""
    one = f"GLOO_SOCKET_IFNAME=lo WORLD_SIZE=2 {shlex.join([sys.executable, str(PROGRAM), variant])}"
    done = command(
        "run", "-o", "job", "--", "sh", "-c", f"RANK=1 {one} & RANK=0 {one} && wait $!", cwd=folder
    )
    assert done.returncode == 0, done.stderr
    return folder / "job"


@pytest.mark.parametrize(("variant", "reference"), [("fsdp+clips", "clips"), ("flat", "plain")])
def test_shards_are_put_together(runs, tmp_path, shell, variant, reference):
    result = dbgext.compare(job := launch(tmp_path, variant), runs[reference])
    assert result.same and len(result.results) == 2 * 8 * 3, result
    assert shell.json("check", job)["findings"] == []


def test_steps_that_a_debugger_misses_are_not_compared(runs, tmp_path):
    need_debugger("gdb")
    program, one_rank = [sys.executable, PROGRAM, "fsdp+short"], {"GLOO_SOCKET_IFNAME": "lo"}
    command("run", "-o", "job", "--debugger", "gdb", "--", *program, cwd=tmp_path, env=one_rank)
    result = dbgext.compare(tmp_path / "job", runs["short"])
    assert result.first is None and not result.same
    assert "what update 1 added to table.weight and 7 more was not seen" in result.incomplete


def test_ranks_that_miss_their_all_reduce_are_found_with_and_without_a_reference(runs, tmp_path, shell):
    result = dbgext.compare(job := launch(tmp_path, "ddp+halves+late_sync"), runs["plain"])
    assert result.training.stage == "between" and "no all_reduce follows" in result.first.reason.text
    answer = shell.json("check", job)
    assert answer["verdict"] == "faulty"
    assert [(each["kind"], each["name"]) for each in answer["findings"]] == [("ranks_differ", "table.weight")]
