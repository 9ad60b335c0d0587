"""Paddle's graph, against the account that the static program gives of itself."""

import json
import subprocess
import sys

import pytest
from harness import PROGRAMS, ROOT, line_of, need_package, need_release
from tracing import record
from vocabulary import survey

from dbgext.check.replay import checking

PROGRAM = [sys.executable, PROGRAMS / "paddle_graph.py"]
NO_ARGUMENTS = ("op_", "stop_gradient", "struct_name", "with_quant_attr")


@pytest.fixture(autouse=True)
def _installed():
    need_package("paddle")


def check(run, seq, tree, rename=lambda name: name):
    """The operators that led to a record must be those of the tree, with its inputs and its attributes."""
    operator = run.graph.maker(seq)
    if operator.op == "contiguous":
        seq = operator.inputs[0].producer
        operator = run.graph.maker(seq)
    op, slot, attributes, inputs = tree
    assert (operator.op.rpartition(".")[2].rstrip("_"), operator.outputs.index(seq)) == (op, slot)
    assert operator.kind != "other"
    for name, value in attributes.items():
        if not name.startswith(NO_ARGUMENTS):
            assert operator.arguments[name] == pytest.approx(value), (op, name)
    found = [each for each in operator.inputs if each.parameter not in operator.arguments]
    found, inputs = sorted(found, key=lambda each: each.parameter), sorted(inputs, key=lambda each: each[0])
    assert [each.parameter for each in found] == [name for name, _ in inputs]
    for given, (_, source) in zip(found, inputs):
        if source in ("image", "mask"):
            fed = next(each for each in run if each.seq == given.producer)
            assert fed.op == "input" and source in (fed.name, fed.extra.get("tensor"))
        elif isinstance(source, str):
            assert (given.name, given.is_weight, bool(given.hash)) == (rename(source), True, True)
        else:
            check(run, given.producer, source, rename)


def check_step(run, step, trees, *rename):
    results = [each for each in run.graph.results if (each.kind, each.step) == ("output", step)]
    assert sorted(each.place for each in results) == list(range(len(trees)))
    for result in results:
        check(run, result.record, trees[result.place], *rename)
    return [each.name for each in sorted(results, key=lambda each: each.place)]


def assert_replays(run):
    mismatches, _, unread = survey(run)
    assert not mismatches and unread.keys() <= {"result"}
    assert checking.check(run).verdict == "sound"


def test_dygraph_and_the_default_executor(debugger):
    need_release("paddlepaddle", ">=3.3", "in older ones `repr` runs operators and takes a value")
    flags = ["--inputs"] if debugger.name == "gdb" else []
    run, _ = record(debugger.folder, PROGRAM, *flags, debugger=debugger.name)
    if flags:
        assert_replays(run)
    account = json.loads((debugger.folder / "graph.json").read_text())
    assert run.complete, run.gaps
    assert check_step(run, run.records[-1].step, account["trees"]) == ["fetch0", "fetch1"]
    assert check_step(run, 0, account["trees"], account["weights"].get) == ["[0]", "[1]"]
    taken = [each for each in run.graph.results if each.kind == "value"]
    assert [run.load(run.records[each.record]).tolist() for each in taken] == account["taken"]
    assert taken[0].name == line_of("paddle_graph.py", "the takings")
    eager = {each.op: each for each in run.graph if each.step == 0}
    changed = [
        (each.op, given.parameter) for each in run.graph for given in each.inputs if given.written_as == 0
    ]
    assert ("add", "x") in changed and "transpose" not in dict(changed)
    static = {each.op: each for each in run.graph if each.step}
    assert (eager["transpose"].kind, static["pd_op.transpose"].kind) == ("view", "rearrange")


def test_a_legacy_predictor(tmp_path):
    run, _ = record(tmp_path, PROGRAM, "--inputs", env={"FLAGS_enable_pir_api": "0"})
    trees = json.loads((tmp_path / "graph.json").read_text())["trees"]
    check_step(run, run.records[-1].step, trees)
    assert_replays(run)


def test_the_table_of_signatures_is_the_installed_release_s():
    need_release("paddlepaddle", "==3.3.1", "the table is of that release")
    script = [sys.executable, ROOT / "scripts/paddle_signatures.py"]
    printed = subprocess.run(script, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert printed == (ROOT / "dbgext/runtimes/paddle/signatures.txt").read_text()
