"""What both recorders say of a PyTorch program's results, weights and state."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from harness import PROGRAMS, assert_same_bits, dbgext, need_package
from tracing import with_both

PROGRAM = [sys.executable, PROGRAMS / "torch_results.py"]


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    need_package("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("results"))
        run = with_both(PROGRAM)[0]
        run.path = run.path.absolute()
        yield SimpleNamespace(run=run, expected=dict(np.load("expected.npz")), records=run.records)


def results(recorded, kind):
    """Those of one kind, once they have been held against the program's own."""
    found = [each for each in recorded.run.graph.results if each.kind == kind]
    expected = {key: values for key, values in recorded.expected.items() if key.startswith(kind)}
    keys = [f"{kind} {each.step} {each.name}" for each in found]
    assert keys == list(expected) if kind != "gradient" else sorted(keys) == sorted(expected)
    for each, key in zip(found, keys):
        assert_same_bits(recorded.run.load(recorded.records[each.record]), expected[key])
    return found


def test_each_output_is_one_record_with_its_path_and_place(recorded):
    found, graph = results(recorded, "output"), recorded.run.graph
    assert [each.place for each in found] == [*range(10)] * 4 + [0]
    assert graph.step_outputs == {each.record for each in found}
    last = {each.name: each.record for each in found if each.step == 3}
    assert last["logits"] == last["states[3]"]
    copies = {name: graph.maker(seq) for name, seq in last.items() if recorded.records[seq].op == "result"}
    writers = {
        name: [recorded.records[seq].op.partition(".")[0] for seq in each.inputs[0].producers]
        for name, each in copies.items()
    }
    assert writers == {
        "more[0].parts": ["fill_", "copy_"],
        "more[1].stale": ["add_"],
        "more[2][7]": ["uniform_"],
    }
    assert len({each.call for each in graph}) == len(graph)
    assert "output 4 of step 3: moments.mu" in dbgext("show", recorded.run.path).stdout


def test_a_value_is_the_tensor_that_the_program_took(recorded):
    ops = [recorded.records[each.record].op for each in results(recorded, "value")]
    assert ops == ["mean"] * 4 + [
        "view",
        "select.int",
        "t",
        "view",
        "sum",
        "mean",
        "result",
        "view",
        "result",
    ]


def test_each_gradient_is_named_after_its_parameter(recorded):
    ops = {each.step: recorded.records[each.record].op for each in results(recorded, "gradient")}
    assert ops == {0: "detach", 1: "detach", 2: "add_.Tensor", 3: "detach"}


def test_scopes_are_those_of_named_modules(recorded):
    scopes = {each.op: each.scope for each in recorded.records if each.phase == "forward"}
    assert (scopes["tanh"], scopes["linear"]) == ("block", "second")


def test_small_weights_are_kept_whole_and_large_ones_by_their_corner(recorded):
    run, expected = recorded.run, recorded.expected
    inputs = [given for each in run.graph if each.step == 4 for given in each.inputs]
    named = {f"weight {each.name}": each for each in inputs}
    for key in (key for key in expected if key.startswith("weight")):
        assert_same_bits(run.kept(named[key]), expected[key][: 2**14 // 6])
    history = next(each for each in run.graph if (each.step, each.op) == (4, "sum.dim_IntList")).inputs[0]
    assert_same_bits(run.kept(history), expected["history"])  # which is part setup and part forward
    assert history.also_from and history.norm == pytest.approx(np.linalg.norm(expected["history"]))
    mean = named["weight norm.running_mean"]
    assert mean.file is None and mean.hash  # the step before has its record
    assert_same_bits(run.kept(mean), run.load(recorded.records[mean.producer]))
    files = {given.file for each in run.graph for given in each.inputs if given.file}
    assert files == {each.name for each in run.path.glob("kept_*")}


def test_an_input_that_is_changed_names_its_output(recorded):
    run = recorded.run
    changed = {
        each.op: {given.parameter: given.written_as for given in each.inputs if given.written_as is not None}
        for each in run.graph
    }
    assert changed["copy_"] == changed["add_.Tensor"] == {"self": 0} and not changed["detach"]
    assert changed["_foreach_add_.Scalar"] == {"self[0]": 0, "self[1]": 1}
    assert changed["mul.out"] == {"other": 0, "out": 0}
    norm = [each for each in run.graph if each.op == "batch_norm"][-1]
    assert changed["batch_norm"].keys() == {"running_mean", "running_var"}
    written = recorded.records[norm.outputs[changed["batch_norm"]["running_mean"]]]
    assert_same_bits(run.load(written), recorded.expected["running_mean"])
