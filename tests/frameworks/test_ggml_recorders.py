"""For ggml too, the recorder inside the process writes the same run as the debugger's."""

import random
from pathlib import Path

import pytest
from harness import assert_same_bits, dbgext, need_release, results
from llama_file import write_llama
from tracing import bare, outputs, with_both

from dbgext import open_run
from dbgext.capture.regions import showing_ranges


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("matrices", "prompt", "flags"),
    [("Q8_0", 250, ["--stats-only"]), ("Q4_0", 5, ["--hash", "--keep-last", 14])],
)
def test_a_session_that_moves_and_restores_its_cache(tmp_path, build, llama, matrices, prompt, flags):
    write_llama("model.gguf", matrices)
    program = [build("llama_session.cc", *llama), "model.gguf", prompt]
    run, done = with_both(program, *flags, env={"DBGEXT_LOG": "log"})
    assert results(done.stdout) == bare(tmp_path, *program)
    assert 12 < Path("log").read_text().count("follows a plan") < 22
    assert any(each.implementation == "blas" for each in run) == (prompt > 32)


def test_graphs_with_no_scheduler(build, llama):
    assert with_both([build("ggml_operators.cc", "-g0", *llama)], "--inputs")[0].graph.operators


def test_outputs_that_are_views_or_are_changed_later(build, llama):
    run, _ = with_both([build("ggml_outputs.cc", *llama)], env={"DBGEXT_LOG": "log"})
    assert "step 4 follows a plan" in Path("log").read_text()
    last = [each for each in run.graph.results if each.step == 4]
    assert [(each.name, each.place) for each in last] == [("row", 0), ("sum", 1)]
    for each in last:
        assert_same_bits(run.load(run.records[each.record]), Path(f"expected_{each.name}.npy"))


def test_weights_that_change_past_ggml(build, llama):
    run, _ = with_both([build("ggml_weights.cc", *llama)], "--stats-only", env={"DBGEXT_LOG": "log"})
    assert all(f"step {step} follows a plan" in Path("log").read_text() for step in (9, 19, 29))
    expected = [value * (step >= value) for step in range(30) for value in (10, 20)]
    assert [each.inputs[0].max for each in run.graph] == [each.max for each in outputs(run)] == expected


def test_the_program_finishes_a_graph_that_the_recording_leaves(tmp_path, build, llama):
    need_release("ggml", ">=0.12", "the third operator is a product only if the norm is fused")
    write_llama("model.gguf")
    program = [build("llama_session.cc", *llama), "model.gguf", 40]
    done = dbgext("run", "-o", "run", "--max-ops", 3, "--", *program)
    assert results(done.stdout) == bare(tmp_path, *program)
    run = open_run("run")
    assert run.info["recorder"] == "inprocess" and run.records[-1].implementation == "blas" and run.complete


def test_showing_ranges_against_sets():
    chance = random.Random(0)
    for _ in range(2000):
        (low, high), *ranges = (sorted(chance.sample(range(12), 2)) for _ in range(6))
        free, expected = set(range(low, high)), []
        for place, each in enumerate(ranges):
            expected += [place] * (not free.isdisjoint(range(*each)))
            free -= set(range(*each))
        assert showing_ranges(low, high, ranges) == expected
