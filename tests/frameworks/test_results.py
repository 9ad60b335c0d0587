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
    assert [f"{kind} {each.step} {each.name}" for each in found] == list(expected)
    for each, values in zip(found, expected.values()):
        assert_same_bits(recorded.run.load(recorded.records[each.record]), values)
    return found


def test_each_output_is_one_record_with_its_path_and_place(recorded):
    found, graph = results(recorded, "output"), recorded.run.graph
    assert [each.place for each in found] == [*range(10)] * 4 + [0]
    assert graph.step_outputs == {each.record for each in found}
    last = {each.name: each.record for each in found if each.step == 3}
    assert last["logits"] == last["states[3]"]
    copies = {name: graph.maker(seq) for name, seq in last.items() if recorded.records[seq].op == "result"}
    writers = {
        name: [recorded.records[seq].op for seq in each.inputs[0].producers] for name, each in copies.items()
    }
    assert writers == {
        "more[0].parts": ["fill_.Tensor", "copy_"],
        "more[1].stale": ["add_.Tensor"],
        "more[2][7]": ["uniform_"],
    }
    assert len({each.call for each in graph}) == len(graph)
    assert "output 4 of step 3: moments.mu" in dbgext("show", recorded.run.path).stdout
