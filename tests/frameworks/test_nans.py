"""Finding where a NaN is born, on real runtimes."""

import contextlib
import io
import json
import re
import sys

import numpy as np
import pytest
from harness import PROGRAMS, ROOT, Debugger, dbgext, line_of, need_package, results
from llama_file import write_llama
from tracing import bare, without_symbols

from dbgext import RunWriter, open_run
from dbgext.cli.main import main
from dbgext.tensor.nonfinite import where_they_lie
from dbgext.tensor.source import ArrayTensor

TORCH = [sys.executable, PROGRAMS / "torch_nans.py"]
PADDLE = [sys.executable, PROGRAMS / "paddle_model.py"]


def shown(*words):
    with contextlib.redirect_stdout(io.StringIO()) as text:
        main(["show", *map(str, words)])
    return text.getvalue()


def hunt(folder, program, *flags, kind="nan"):
    """What `dbgext run` said, and the finding that `dbgext show` gives afterwards."""
    done = dbgext(
        "run", "-o", "run", "--overwrite", "--stop-on", kind, "--fpe", *flags, "--", *program, cwd=folder
    )
    finding = json.loads(shown(folder / "run", "--json"))["finding"]
    assert done.returncode == (66 if finding else 0), done.stderr
    return done, finding


def torch_line(marker):
    return line_of("torch_nans.py", marker)


@pytest.mark.parametrize(
    ("case", "origin", "op", "marker", "evidence"),
    [
        ("log", "made", "log", "the logarithm", "all of it.*input 0 was finite"),
        ("sqrt", "made", "sqrt", "the root", "a tail, from index 13"),
        ("division", "made", "div.Tensor", "the division", r"lane \d+: 0.0 / 0.0"),
        (
            "masked_row",
            "made",
            "softmax.int",
            "the softmax",
            "whole rows.*a mask from masked_fill.*" + torch_line("the mask"),
        ),
        (
            "overflow",
            "made",
            "mul.Tensor",
            "the product",
            "Inf, made by mul.Tensor at .*" + torch_line("the overflow"),
        ),
        ("sudden_overflow", "made", "layer_norm", "the norm", "began at mul.*made an Inf in float16"),
        ("beside_an_overflow", "made", "sqrt", "the root of -1", "1 Inf, made by exp"),
        ("backward", "made", "div.Tensor", "the backward call", "SqrtBackward0"),
        ("bad_input", "input", "input", "a bad input", r"first at \[1, 3\]"),
        ("bad_weights", "weights", "linear", "bad weights", "input 1 already had 1 NaN"),
        ("erased", "made", "log", "the erasure", "erased by nan_to_num"),
    ],
)
def test_torch(tmp_path, case, origin, op, marker, evidence):
    need_package("torch")
    done, finding = hunt(
        tmp_path, [*TORCH, case], "--stats-only", "--debugger", "lldb" if case == "masked_row" else "gdb"
    )
    assert (finding["origin"], finding["op"]) == (origin, op) and finding["source"].endswith(
        torch_line(marker)
    )
    assert re.search(evidence, done.stderr, re.DOTALL), done.stderr
    reasons = {
        "masked_row": "input 0 had",
        "bad_weights": "input 1 already had",
        "sqrt": "input 0 was finite",
    }
    assert (finding["reason"] or "").startswith(reasons.get(case, ""))
    began = {"overflow": "the large values", "sudden_overflow": "the scaling"}.get(case)
    assert finding["began_at"].endswith(torch_line(began)) if began else finding["began_at"] is None
    assert ("close to float16's limit" in done.stderr) == (case == "overflow")
    run = open_run(tmp_path / "run")
    saved = [record for record in run if record.file]
    assert {record.op for record in saved} == {op} and np.isnan(run.load(saved[0])).any()
    assert any(record.role == "input" for record in saved)
    assert finding["details"][0] in shown(tmp_path / "run")


def test_an_overflow_is_a_finding_but_a_mask_is_not(tmp_path):
    need_package("torch")
    assert hunt(tmp_path, [*TORCH, "overflow"], kind="inf")[1]["source"].endswith(torch_line("the overflow"))
    done, finding = hunt(tmp_path, [*TORCH, "healthy"], kind="nonfinite")
    assert finding is None and "harmless" in done.stderr and results(done.stdout) == ["result finished"]


@pytest.mark.parametrize(
    ("case", "kind", "op", "marker"),
    [
        ("selected_away", "nan", "sqrt", "the hidden root"),
        ("hidden_infinity", "inf", "log", "the hidden logarithm"),
    ],
)
def test_what_a_selection_hides_is_followed_to_the_gradients(tmp_path, case, kind, op, marker):
    need_package("torch")
    done, finding = hunt(tmp_path, [*TORCH, case], kind=kind)
    assert finding["op"] == op and finding["erased_by"] is None and "erased" not in done.stderr
    assert finding["hidden_by"].startswith("where") and finding["gradient"] in done.stderr
    assert re.search(f"the gradient of {op} at .*{torch_line(marker)}$", finding["gradient"])


def test_looking_at_a_nan_does_not_erase_it(tmp_path):
    need_package("torch")
    done, finding = hunt(tmp_path, [*TORCH, "printed"])
    assert finding["op"] == "log" and finding["erased_by"] is None and "erased" not in done.stderr


def test_what_is_expected_is_passed_over_and_the_scan_goes_on(tmp_path):
    need_package("torch")
    flags = ["--pass-over", "log", "--pass-over", torch_line("the division")]
    done, finding = hunt(tmp_path, [*TORCH, "expected"], *flags, kind="nonfinite")
    assert finding["source"].endswith(torch_line("the backward call")), done.stderr
    assert "passed over on request: 2" in done.stderr and "left to the loss scaler" in done.stderr
    # Without the scan's finding, the graph still tells placeholders from the rest.
    info = json.loads((tmp_path / "run/run.json").read_text())
    del info["finding"]
    (tmp_path / "run/run.json").write_text(json.dumps(info))
    assert json.loads(shown(tmp_path / "run", "--json"))["finding"]["op"] == "log"


def test_skipping_from_one_finding_to_the_next(tmp_path):
    need_package("torch")
    expected = {
        "the cast": "Inf was made by to.dtype.*input 0 was finite",
        "upwards beside": r"Inf was made by mul.*1 of them new, first at \[0\].*a mask from",
        "downwards beside": "Inf was made by mul",
        "in a product beside": "Inf was made by baddbmm",
        "beside a placeholder": "NaN was made by div.*1 of them new",
        "the spreading": "NaN spread from a placeholder, at sum.*from full at .*"
        + torch_line("the placeholder"),
        "over a placeholder": "NaN was made by div",
    }
    debugger, skips = Debugger("gdb", tmp_path), ["tensor-trace skip", "continue"] * len(expected)
    commands = [*without_symbols(debugger), "tensor-trace --stop-on nonfinite", "go", *skips]
    out = debugger.run([*TORCH, "one_after_another"], commands)
    *stops, end = [out["go"], *out.all("continue")]
    for stop, (marker, text) in zip(stops, expected.items()):
        assert re.search(text, stop, re.DOTALL) and torch_line(marker) in stop, stop
    assert "passed over on request: 8" in end and results(out.text) == ["result finished"]


def test_paddle(tmp_path):
    need_package("paddle")
    bare(tmp_path, *PADDLE, "export")
    for flags in (["predict", "onednn"], ["saturate"]):
        assert hunt(tmp_path, [*PADDLE, *flags], kind="nonfinite")[1] is None
    bare(tmp_path, *PADDLE, "export", "negative")
    done, finding = hunt(tmp_path, [*PADDLE, "predict"])
    assert (finding["origin"], finding["op"]) == ("made", "pd_op.batch_norm_")
    assert "exactly channel 7" in done.stderr and finding["erased_by"].startswith("pd_op.relu_")
    done, finding = hunt(tmp_path, [*PADDLE, "predict", "onednn"])
    assert finding["origin"] == "loading" and "sqrt(-0.99999)" in finding["details"][0]
    assert finding["source"].endswith(line_of("paddle_model.py", "create_predictor"))


def test_llama_is_healthy_and_its_hot_traps_are_muted(tmp_path, build, llama):
    write_llama(tmp_path / "model.gguf")
    program = [build("llama_model.cc", *llama), "model.gguf", 20]
    done, finding = hunt(tmp_path, program, kind="nonfinite")
    assert finding is None and results(done.stdout) == bare(tmp_path, *program)
    assert 0 < int(re.search(r"(\d+) traps at", done.stderr)[1]) < 500


def test_onednn_is_healthy(tmp_path, build, onednn2):
    done, finding = hunt(tmp_path, [build("onednn_model.cc", *onednn2)], kind="nonfinite")
    assert finding is None and "0 traps" in done.stderr


def test_a_program_with_no_operators(tmp_path, build):
    done = dbgext("run", "--fpe", "--", build("traps.cc", "-O2"), "scalar", cwd=tmp_path)
    assert done.returncode == 66 and len(results(done.stdout)) == 4 and "operands: 0.0 / 0.0" in done.stderr


def test_interactively_it_stops_at_the_trap_and_at_the_operator(debugger, build):
    program = build(ROOT / "examples/executor.cc")
    trace = "tensor-trace --at run_operator --name name --in x --out y --stop-on nan"
    commands = [trace, "fpe-trap on", "run", "fpe-trap off", "continue", "tensor-print b"]
    commands += ["tensor-trace skip", "tensor-trace skip", "continue"]
    out = debugger.run([program, "grey"], commands)
    assert "in operator share at" in out["run"] and "NaN was made by share" in out["continue"]
    assert "NaN 1024" in out["tensor-print b"]
    first, second = out.all("tensor-trace skip")
    assert "passing over share" in first and "there is no finding" in second
    assert "passed over on request" in out.all("continue")[1]


def test_a_memory_operand_is_named_as_an_element(debugger, build):
    trace = "tensor-trace --at divide_avx --in a --shape 8 --in b --shape 2,4 --out out --shape 8"
    out = debugger.run([build("traps.cc", "-O2"), "avx"], [trace, "fpe-trap on", "run"])
    assert "its memory operand is element [1, 1] of input 1" in out["run"]


def test_show_across_ranks(tmp_path):
    for rank, first_bad in enumerate((2, 1)):
        with RunWriter(tmp_path / f"rank_{rank}") as writer:
            for step in range(3):
                writer.add("loss", np.float32(np.nan if step >= first_bad else 1), step=step)
    assert "first on rank 1: NaN first shows at loss, step 1" in dbgext("show", tmp_path).stdout
    shown = json.loads(dbgext("show", tmp_path, "--json").stdout)
    assert shown["finding"]["rank"] == shown["first_nan"]["rank"] == 1


@pytest.mark.parametrize(
    ("index", "pattern"),
    [
        (np.s_[:, 1], "exactly channel 1 (axis 1)"),
        (np.s_[..., 3:], "a tail, from index 3 of the last axis on, as padding would be"),
        (np.s_[1, 0, 1:3], "whole rows: 2 of 24"),
        (np.s_[1, 2, 3, 2:], "a tail, the last 3 values, as padding would be"),
        (np.s_[0, 1, 2, 3], "1 of 120 values, first at [0, 1, 2, 3]"),
    ],
)
def test_where_they_lie(index, pattern):
    values = np.zeros((2, 3, 4, 5))
    values[index] = np.nan
    assert where_they_lie(ArrayTensor(values), "nan").endswith(pattern)


def test_watch(debugger, build):
    commands = ["break add_one", "run", "delete", "tensor-watch data --shape 2,2 --strides 1,2 --slice 0,1"]
    out = debugger.run(
        [build("custom.cc"), "in-place"],
        [*commands, "continue", "tensor-print i", "tensor-watch off", "continue"],
    )
    assert "0 became 1 in add_one at" in out["continue"] and "min 2 " in out["tensor-print i"]
    assert "result 4" in out


def test_watch_for_a_nonfinite_value(debugger, build):
    commands = ["break-seq relu", "run", "tensor-watch y", "tensor-watch y --slice 5 --nonfinite", "continue"]
    out = debugger.run([build(ROOT / "examples/executor.cc"), "grey"], commands)
    assert "is not one element" in out["tensor-watch y"] and "became" in out["continue"]
    assert "nan in share at" in out["continue"]
