"""The results decide the verdict, and a reason is printed only if it holds. PyTorch makes every run."""

import sys

import pytest
from harness import PROGRAMS, line_of, need_package
from harness import dbgext as command
from shell import shell_fixture  # noqa: F401

import dbgext

PROGRAM = PROGRAMS / "torch_verdicts.py"
VARIANTS = (
    "plain", "unused", "prescaled", "bfloat16", "int8", "swapped", "cut", "nan_row", "short", "classes",
    "classes+argmin", "subtracts", "unmasked", "token", "unwritten", "shifted", "int8+shifted",
    "bfloat16+rough", "eps+shifted", "unused+prescaled+subtracts", "batch+scores", "halves+scores",
    "halves+reversed+scores", "bfloat16+folded", "silent",
)  # fmt: skip


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    need_package("torch")
    folder = tmp_path_factory.mktemp("variants")
    done = command("run", "-o", "all", "--", sys.executable, PROGRAM, *VARIANTS, cwd=folder)
    assert done.returncode == 0, done.stderr
    return {name: folder / "all" / f"process_{number}" for number, name in enumerate(VARIANTS)}


@pytest.mark.parametrize("variant", ["unused", "prescaled", "bfloat16", "int8"])
def test_another_way_to_the_same_results_is_the_same(runs, variant):
    result = dbgext.compare(runs[variant], runs["plain"])
    assert result.same and [(each.kind, each.agree) for each in result.results] == [("output", True)] * 2
    assert result.remarks == ["its weights are the reference's, rounded to int8"] * (variant == "int8")
    assert dbgext.compare(runs["plain"], runs[variant]).same


@pytest.mark.parametrize(
    ("variant", "agree"), [("swapped", [False, False]), ("cut", [False, True]), ("nan_row", [False, True])]
)
def test_the_right_operators_do_not_excuse_a_wrong_output(runs, variant, agree):
    result = dbgext.compare(runs[variant], runs["plain"])
    assert result.first and [each.agree for each in result.results] == agree


def test_a_model_that_returns_nothing_is_not_the_same(runs):
    assert "returned no tensor" in dbgext.compare(runs["silent"], runs["plain"]).incomplete[0]


def test_a_value_that_the_program_takes_is_a_result(runs):
    result = dbgext.compare(runs["classes+argmin"], runs["classes"])
    assert [each.kind for each in result.results if not each.agree] == ["value"]
    assert result.first.op == "argmin"


def test_a_part_of_the_input_needs_a_flag(runs, shell):
    status, text = shell("diff", runs["short"], runs["plain"])
    assert status == 1 and text.startswith("inconclusive") and "--partial" in text
    assert shell("diff", runs["short"], runs["plain"], "--partial")[0] == 0
    assert shell("diff", runs["plain"], runs["short"])[0] == 0


def test_a_program_that_dies_is_not_the_same(tmp_path):
    need_package("torch")
    for variant in ("plain", "dies"):
        command("run", "-o", variant, "--", sys.executable, PROGRAM, variant, cwd=tmp_path)
    result = dbgext.compare(tmp_path / "dies", tmp_path / "plain")
    assert not result.same and "ended with status 3" in result.incomplete[0]


@pytest.mark.parametrize(
    ("variant", "place", "text"),
    [
        ("subtracts", "Net/sub.Tensor", "it subtracts where the reference adds"),
        ("unused+prescaled+subtracts", "Net/sub.Tensor", "it subtracts where the reference adds"),
        ("unmasked", "Net/scaled_dot_product_attention", "the reference has a mask here"),
        ("token", "*", "[2] is 18, and 19 in the reference"),
        ("unwritten", "Net/mul.Tensor", "its weight gain holds memory that was allocated and never written"),
        ("shifted", "down/linear", "its weight down.weight is the reference's, shifted by one row"),
        ("int8+shifted", "down/linear", "its weight down.weight is the reference's, shifted by one row"),
    ],
)
def test_the_reason_says_what_was_changed(runs, variant, place, text):
    result = dbgext.compare(runs[variant], runs["plain"])
    assert place in ("*", result.first.actual) and text in result.first.reason.text
    assert result.origins == [result.first]


def test_a_kernel_that_is_two_percent_off_is_found_in_bfloat16(runs):
    first = dbgext.compare(runs["bfloat16+rough"], runs["plain"]).first
    assert (first.op, first.reason.kind) == ("silu", "kernel") and 0.015 < first.error < 0.03


def test_a_small_difference_does_not_hide_a_large_one(runs, shell):
    report = shell.json("diff", runs["eps+shifted"], runs["plain"])
    large, small = report["origins"]
    assert (large["actual"], small["actual"]) == ("down/linear", "norm/layer_norm") and report[
        "first"
    ] == large
    assert large["share"] > 0.99 and small["reason"]["text"] == "eps is 1e-4, and 1e-5 in the reference"
    assert {"kind", "name", "step", "agree", "error", "allowed"} <= report["results"][0].keys()


def test_an_accepted_origin_is_set_aside_but_its_results_still_differ(runs, shell):
    report = shell.json("diff", runs["eps+shifted"], runs["plain"], "--accept", "norm/*")
    assert [each["actual"] for each in report["origins"]] == ["down/linear"]
    assert report["remarks"] == ["'norm/layer_norm': its error was accepted"]
    first = dbgext.compare(runs["shifted"], runs["plain"], accept="down/*").first
    assert (first.actual, first.reason.kind) == ("down/linear", "accepted")


def test_what_follows_the_model_counts_when_it_ran_in_parts(runs):
    assert dbgext.compare(runs["halves+scores"], runs["batch+scores"]).same
    result = dbgext.compare(runs["halves+reversed+scores"], runs["batch+scores"])
    assert [each.kind for each in result.results if not each.agree] == ["value"]


def test_a_view_of_the_wrong_shape_is_a_fault_though_noise_hides_its_effect(runs):
    result = dbgext.compare(runs["bfloat16+folded"], runs["plain"])
    assert result.outputs.agree and (result.first.op, result.first.cause) == ("view", "shape")


def test_the_answer_is_short_unless_asked(runs, shell):
    brief, verbose = (
        shell("diff", runs["subtracts"], runs["plain"], *flags)[1] for flags in ([], ["--verbose"])
    )
    assert line_of(PROGRAM.name, "the residual") in brief
    assert len(brief.splitlines()) <= 10 < len(verbose.splitlines())
