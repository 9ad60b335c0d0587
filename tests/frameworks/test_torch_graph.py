"""PyTorch's edges, arguments, kinds and weights, against what the programs know themselves."""

import hashlib
import json
import os
import sys

import numpy as np
import pytest
from harness import PROGRAMS, PYTHONPATH, ROOT, assert_same_bits, dbgext, missing, need_package
from tracing import record

from dbgext.runs.kinds import Kind

PROGRAM = [sys.executable, PROGRAMS / "torch_graph.py"]
MODELS = ROOT / ".deps/models/site-packages"


class Cases:
    def __init__(self, folder, names, *flags, debugger="gdb", env=None):
        need_package("torch")
        self.folder = folder
        self.run, _ = record(folder, [*PROGRAM, *names], *flags, debugger=debugger, env=env)
        assert self.run.complete, self.run.gaps
        self.expected = json.loads((folder / "expected.json").read_text())
        self.records = {each.seq: each for each in self.run}

    def operators(self, name):
        every = self.run.graph.operators
        marks = [n for n, each in enumerate(every) if each.op == "lgamma_"] + [len(every) + 1]
        number = list(self.expected).index(name)
        return every[marks[number] + 1 : marks[number + 1] - 1]

    def maker(self, given):
        return given.producer is not None and self.run.graph.maker(given.producer)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    names = ["layers", "training", "odd_memory", "random_programs", os.environ.get("DBGEXT_TEST_SEEDS", "12")]
    return Cases(tmp_path_factory.mktemp("graph"), names, "--inputs")


def check_against_dispatch_mode(cases, name):
    wanted, operators = cases.expected[name], iter(cases.operators(name))
    # A dispatch mode is not shown the operators that only ask about a tensor, or that build a literal.
    found = [next(each for each in operators if each.op == call["op"]) for call in wanted]
    for call, operator in zip(wanted, found):
        assert operator.kind is not Kind.OTHER, operator.op
        given = {key: value for key, value in call["arguments"].items() if value is not None}
        recorded = {key: value for key, value in operator.arguments.items() if value is not None}
        # An enumeration's default is a number in the schema.
        assert recorded.keys() == given.keys(), operator
        assert all(
            recorded[key] == value or (key, value) == ("memory_format", 0) for key, value in given.items()
        ), (operator, call)
        inputs = {each.parameter: each for each in operator.inputs if each.parameter not in recorded}
        assert inputs.keys() == call["inputs"].keys(), operator
        for parameter, source in call["inputs"].items():
            edge = inputs[parameter]
            if isinstance(source, str):
                assert (edge.name, edge.is_weight, len(edge.projections)) == (source, True, 16)
            elif operator.op == "lift_fresh":  # a literal
                assert edge.producer is None and edge.hash
            elif 0 in edge.shape:  # it lies nowhere in memory
                assert edge.producer is None
            elif source is None:
                assert cases.records[edge.producer].op == "input", operator
            else:
                assert (edge.producer, edge.is_part) == (found[source[0]].outputs[source[1]], None), operator
    return found


def test_layers_equal_a_dispatch_modes(cases):
    kinds = {each.op: each.kind.value for each in check_against_dispatch_mode(cases, "layers")}
    wanted = {"conv2d": "convolution", "to.dtype": "cast", "dropout": "copy", "slice.Tensor": "view"}
    wanted |= {"div.Tensor_mode": "decision", "roll": "rearrange", "group_norm": "normalization"}
    assert {op: kinds[op] for op in wanted} == wanted


def test_a_real_model_equals_a_dispatch_modes(tmp_path):
    if not MODELS.is_dir():
        missing("transformers")
    environment = {"PYTHONPATH": f"{PYTHONPATH}:{MODELS}"}
    cases = Cases(tmp_path, ["real_model"], debugger="lldb", env=environment)
    assert len(check_against_dispatch_mode(cases, "real_model")) > 100
    assert_same_bits(
        cases.run.load(cases.records[max(cases.run.graph.step_outputs)]), tmp_path / "logits.npy"
    )


def test_random_programs_with_views_and_writes(cases):
    wanted, found = cases.expected["random_programs"], cases.operators("random_programs")
    assert [each.op for each in found] == [op for op, _ in wanted]
    for operator, (_, inputs) in zip(found, wanted):
        edges = [list(each.producers) for each in operator.inputs if each.parameter not in operator.arguments]
        assert edges == [[found[call].outputs[0] for call in calls] for calls in inputs], operator
    assert sum(bool(given.also_from) for each in found for given in each.inputs) > 10


def test_filters_leave_no_stale_edges(tmp_path):
    cases = Cases(
        tmp_path,
        ["random_programs"],
        "--stats-only",
        "--op",
        "lgamma_,full,zeros,clone,t,slice,select,detach,add_",
    )
    wanted = cases.expected["random_programs"]
    kept = [n for n, (op, _) in enumerate(wanted) if op not in ("mul_.Tensor", "neg.out", "copy_")]
    found = dict(zip(kept, cases.operators("random_programs"), strict=True))
    for number, operator in found.items():
        for given, calls in zip(operator.inputs, wanted[number][1]):
            assert list(given.producers) == [found[call].outputs[0] for call in calls if call in found]
            assert (given.producer is None) == (calls[0] not in found) == (given.hash is not None)


def test_weights_are_stored_once_for_each_value(cases):
    operators = cases.operators("training")
    uses = {
        name: [given for each in operators if each.op == op for given in each.inputs if given.name == name]
        for name, op in (("conv.weight", "conv2d"), ("head.weight", "linear"))
    }
    files = {name: [cases.records[each.record].file for each in given] for name, given in uses.items()}
    assert len(files["conv.weight"]) == 10 and len(set(files["conv.weight"])) == 1
    weight = np.load(cases.folder / "conv.npy")
    assert_same_bits(np.load(cases.run.path / files["conv.weight"][0]), weight)
    assert {each.hash for each in uses["conv.weight"]} == {hashlib.sha256(weight).hexdigest()[:32]}
    (update,) = (
        each for each in operators if each.op == "add_.Tensor" and each.inputs[0].name == "head.weight"
    )
    before, after = uses["head.weight"][:5], uses["head.weight"][5:]
    assert {cases.records[each.producer].phase for each in before} == {"setup"}
    assert {each.producer for each in after} == set(update.outputs) and before[0].hash != after[0].hash
    assert set(files["head.weight"][5:]) == {cases.records[update.outputs[0]].file}


def test_an_input_shares_its_producers_file(cases):
    exact = [
        given
        for each in cases.run.graph
        for given in each.inputs
        if each.op != "result" and given.producer and not given.is_part and not given.also_from
    ]
    pairs = [(cases.records[each.record], cases.records[each.producer]) for each in exact]
    pairs = [(own, made) for own, made in pairs if own.file and made.file]
    assert len(pairs) > 500 and all(int(own.file[:6]) < own.seq for own, _ in pairs)
    for own, made in pairs:
        assert_same_bits(cases.run.load(own), cases.run.load(made))


def test_step_outputs_backward_edges_and_displays(cases):
    operators = cases.operators("training")
    results = [
        cases.run.load(cases.records[seq]).tolist()
        for each in operators
        for seq in each.outputs
        if seq in cases.run.graph.step_outputs
    ]
    assert results == [each for step in cases.expected["training"] for each in step]
    assert {each.kind for each in operators if each.op == "dropout"} == {Kind.RANDOM}
    backward = next(each for each in operators if each.op == "convolution_backward")
    assert [cases.maker(each).op for each in backward.inputs[:2]] == ["native_batch_norm_backward", "pad"]
    assert backward.arguments["stride"] == [2, 1] and backward.inputs[2].name == "conv.weight"
    tail = operators[[each.op for each in operators].index("max") :]
    assert [each.op for each in tail if not each.displays] == ["max"] and len(tail) > 5


def test_memory_that_operators_do_not_own(cases):
    operators = cases.operators("odd_memory")
    by_name = {each.op: each for each in operators}
    scale = by_name["my::scale"]
    assert scale.arguments == {"factor": 7.0, "mode": "twice"}
    assert by_name["sin"].inputs[0].producer == scale.outputs[1]
    np.testing.assert_allclose(cases.run.load(cases.records[scale.outputs[1]]), 7 * np.exp(range(4)), 1e-6)
    written = cases.records[by_name["cos"].inputs[0].producer]
    assert (written.op, written.min) == ("write", 5)
    assert cases.records[by_name["erf"].inputs[0].producer].mean == 7
    assert cases.records[by_name["t"].outputs[0]].mean == 1
    puts = [cases.records[each.outputs[0]] for each in operators if each.op == "index_put_"]
    assert [(each.uninitialized, each.mean) for each in puts] == [(True, None), (None, 0.5)]
    (cache,) = cases.maker(by_name["atan"].inputs[0]).inputs
    assert [cases.records[seq].op for seq in cache.producers] == ["copy_"] * 3 + ["zeros"] and cache.is_part
    assert by_name["sinh"].inputs[0].producer == by_name["sqrt_"].outputs[0]


def test_show_prints_arguments_and_producers(cases):
    conv = next(each for each in cases.operators("layers") if each.op == "conv2d")
    padded, weight, _ = (each.producer for each in conv.inputs)
    text = dbgext("show", cases.run.path).stdout
    assert f"convolution: conv2d(input=#{padded}, weight=conv.weight from #{weight}, " in text
    assert "stride=[2, 1], padding=[1, 1], dilation=[1, 2], groups=2)" in text
    listed = json.loads(dbgext("show", "--json", cases.run.path).stdout)
    assert listed["operators"] == list(map(json.loads, (cases.run.path / "operators.jsonl").open()))
