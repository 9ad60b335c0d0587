"""What "sound" needs: a finished program, finite results, and each operator on the way to them checked."""

import dataclasses
import json
import sys

import numpy as np
import pytest
from harness import PROGRAMS, dbgext, line_of, need_package
from shell import shell_fixture  # noqa: F401
from tracing import record

from dbgext import open_run
from dbgext.check.replay.checking import check
from dbgext.report.check import check_json, check_text
from dbgext.report.pages.check import check_html
from dbgext.tensor.source import ArrayTensor

PROGRAM = PROGRAMS / "torch_check_verdicts.py"


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    need_package("torch")
    return record(tmp_path_factory.mktemp("training"), [sys.executable, PROGRAM, "training"], "--inputs")[0]


def changed(run, ops, change):
    """The run, with other values in the first output of these operators."""

    def opener(each):
        tensor = run.opener(each)
        is_chosen = each.role == "output" and each.op in ops and not each.slot
        return ArrayTensor(change(tensor.read()), tensor.dtype) if is_chosen else tensor

    return dataclasses.replace(run, opener=opener)


def test_a_training_step_with_dropout_and_masked_logits_is_sound(training):
    result = check(training)
    assert result.verdict == "sound", check_text(result, False)
    skipped = sorted(op for each in result.skips for op in each.ops)
    assert skipped == ["multinomial", "own::twice", "rand", "randint", "randn"]


def test_dropouts_and_losses_are_held_to_their_exact_results(training):
    dropouts = {"dropout", "dropout_", "feature_dropout", "alpha_dropout", "native_dropout"}
    losses = {each.op for each in training.graph if each.kind == "loss"}
    assert len(losses) >= 10
    result = check(changed(training, dropouts | losses, lambda values: values * np.float32(1.001)))
    assert {each.record.op for each in result.faults} == dropouts | losses


@pytest.mark.parametrize(
    ("op", "factor", "why"),
    [("dropout", 0, "dropped 100% of its values"), ("scaled_dot_product_attention", 1.001, "dropout mask")],
)
def test_a_mask_does_not_excuse_everything(training, op, factor, why):
    result = check(changed(training, {op}, lambda values: values * np.float32(factor)))
    assert result.verdict == "inconclusive" and why in result.skips[0].why and [*result.skips[0].ops] == [op]


def test_a_fault_that_reaches_no_result_is_a_remark(training):
    run = changed(training, {"exp"}, lambda values: values + 1)
    result = check(run)
    data, text = json.loads(check_json(result)), check_text(result, False)
    assert data["verdict"] == "sound" and data["first"] is None and text.startswith("sound")
    assert data["remarks"][0]["source"].endswith(line_of(PROGRAM.name, "# unused"))
    assert "on the way to no result" in text and "on the way to no result" in check_html(result, run)


def test_a_tensor_that_goes_through_numpy_reaches_the_results(training):
    result = check(changed(training, {"sin"}, lambda values: values + 1))
    assert result.verdict == "faulty" and result.faults[0].record.op == "sin"


@pytest.mark.parametrize(
    ("info", "why"),
    [
        ({"exit_status": 1}, "ended with status 1"),
        ({"exit_status": None}, "not seen to finish"),
        ({"filters": {"ops": ["linear"]}}, "a filter"),
    ],
)
def test_a_part_of_a_program_is_inconclusive(training, info, why):
    result = check(dataclasses.replace(training, info={**training.info, **info}))
    assert result.verdict == "inconclusive" and why in check_text(result, False)


def test_each_report_says_what_is_missing(tmp_path, shell):
    need_package("torch")
    done = dbgext("check", "-o", "run", "--", sys.executable, PROGRAM, "trouble", cwd=tmp_path)
    assert done.returncode == 1 and done.stdout.startswith("inconclusive: the result 1/linear holds NaN")
    assert "began at sub.Tensor, step 0; that read an Inf, which began at exp" in done.stdout
    data = shell.json("check", "run", "--html", "page.html")
    (finding,) = data["findings"]
    assert data["verdict"] == "inconclusive" == check(open_run("run")).verdict
    assert finding["kind"] == "nonfinite" and finding["source"].endswith(line_of(PROGRAM.name, "# makes NaN"))
    assert {"own::twice": 1} in [each["ops"] for each in data["skips"] if each["needed"]]
    assert "ended with status 3" in data["incomplete"][0]
    page = (tmp_path / "page.html").read_text()
    assert "dbgext check: inconclusive" in page and "began at sub.Tensor" in page and "status 3" in page
