"""A run's graph: writing it, reading it, keeping it within limits, and refusing a damaged one."""

import dataclasses
import errno
import json
import os
from types import SimpleNamespace

import numpy as np
import pytest
from harness import dbgext

from dbgext import RunWriter, compare, open_run
from dbgext.capture.activity import Activity
from dbgext.capture.calls import Call, Label, Operand, Origin
from dbgext.capture.options import Limits, RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.runs import lines
from dbgext.runs.gaps import GapCode
from dbgext.support.errors import DbgextError
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.view import TensorView


@pytest.fixture
def folder(tmp_path):
    with RunWriter(tmp_path / "run") as run:
        x = run.add("x", np.ones(3), role="input")
        run.add("fc", np.ones(3), op="linear", inputs=[x, np.eye(3), None], kind="matmul")
        run.add("top", np.ones(1), op="topk", inputs=["fc"], arguments={"k": np.int64(1), "fill": -np.inf})
        run.add("top:1", np.zeros(1), op="topk", slot=1, is_step_output=True)
    return tmp_path / "run"


def test_a_written_graph_opens(folder):
    run = open_run(folder)
    linear, topk = run.graph
    assert run.complete and (linear.kind, topk.kind) == ("matmul", "other")
    assert [each.producer for each in linear.inputs] == [0, None, None]
    assert (linear.inputs[1].is_weight, linear.inputs[1].norm) == (True, pytest.approx(3**0.5))
    assert np.array_equal(run.kept(linear.inputs[1]), np.eye(3)) and run.kept(linear.inputs[2]) is None
    assert (topk.arguments, topk.outputs) == ({"k": 1, "fill": "-inf"}, (2, 3))
    assert run.graph.maker(run.find("top:1")) is topk and run.graph.users(run.find("fc")) == [topk]
    assert run.graph.step_outputs == {3} and run.graph.maker(0) is None
    assert run.graph.results == [("output", 3, 0, "top:1", 0)]
    text = dbgext("show", folder).stdout
    assert "matmul: linear(#0, a weight, ?)" in text and "topk(#1, k=1, fill=-inf)" in text
    assert "matmul" not in dbgext("show", folder, "--no-graph").stdout


@pytest.mark.parametrize("wrong", [{"inputs": ["absent"]}, {"kind": "matmull"}])
def test_a_wrong_description_is_refused(tmp_path, wrong):
    with RunWriter(tmp_path / "run") as run, pytest.raises(DbgextError, match=r"absent|matmull"):
        run.add("y", [1.0], **wrong)


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text.replace('"from": 0', '"from": 2'), "made later"),
        (lambda text: text.replace('"from": 0', '"from": 1'), "made later"),
        (lambda text: text.replace('"from": 1', '"from": 99'), "no record 99"),
        (lambda text: text.replace('"outputs": [1]', '"outputs": [2]'), "the same record"),
        (lambda text: text.replace('"from": 1', '"from": "fc"'), "wrong type"),
        (lambda text: text.replace("linear", "x" * (2 << 20)), "above 1 MiB"),
        (lambda text: text.replace('"call"', '"continued": true, "call"'), "continues no operator"),
        (lambda text: text.splitlines(keepends=True)[0], "1 of 2 operators"),
        (lambda text: text[:-9], "line 2"),
    ],
)
def test_a_damaged_graph_is_a_gap(folder, change, said):
    path = folder / "operators.jsonl"
    path.write_text(change(path.read_text()))
    run = open_run(folder)
    (gap,) = run.gaps
    assert said in gap and gap.code is GapCode.DAMAGED and len(run) == 4


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"record": 3', '"record": 99', "no record 99"),
        ('"record": 3', '"record": -1', "no record -1"),
        ('"record": 3', '"record": "3"', "wrong type"),
        ('"place": 0', '"place": -1', "no count"),
        ('"step": 0', '"step": null', "no count"),
        ('"kind": "output", ', "", "no 'kind'"),
        ('"results": [', '"results": [7, ', "not an object"),
    ],
)
def test_a_damaged_result_is_a_gap(folder, old, new, said):
    path = folder / "steps.jsonl"
    path.write_text(path.read_text().replace(old, new))
    run = open_run(folder)
    assert [said in gap for gap in run.gaps] == [True] and not run.graph.results


def test_a_large_weight_keeps_a_corner_that_survives_a_transpose(tmp_path):
    weight = np.arange(700 * 400, dtype="f4").reshape(700, 400)
    cube, zeros = weight.reshape(4, 70, 1000), np.zeros(6)
    with RunWriter(tmp_path / "run") as run:
        run.add("y", [1.0], inputs=[weight, weight.T, cube, zeros, zeros.reshape(2, 3), weight.copy()])
    run = open_run(tmp_path / "run")
    expected = weight[:128, :128], weight[:128, :128].T, cube[:, :64, :64], zeros, zeros.reshape(2, 3)
    assert all(map(np.array_equal, map(run.kept, run.graph.operators[0].inputs), expected))
    assert len(list(run.path.glob("kept_*"))) == 5
    with RunWriter(tmp_path / "run", overwrite=True, stats_only=True) as run:
        run.add("y", [1.0], inputs=[zeros])
    assert not list(run.path.glob("*.npy"))


def test_a_weights_file_is_not_trusted(folder):
    run = open_run(folder)
    weight = run.graph.operators[0].inputs[1]
    for change, said in (
        ({"file": f"../run/{weight.file}"}, "outside"),
        ({"file": "absent.npy"}, "missing"),
        ({"shape": (9,)}, "altered"),
        ({"shape": (-3, -3)}, "not plausible"),
    ):
        with pytest.raises(DbgextError, match=said):
            run.kept(dataclasses.replace(weight, **change))


def test_no_line_is_too_long_to_read(tmp_path):
    with RunWriter(tmp_path / "run") as run:
        x = run.add("x", [1.0])
        run.add("y", [1.0], inputs=[x] * 60_000, arguments={"huge": [0.1] * 400_000, "dim": 0})
    run = open_run(tmp_path / "run")
    (operator,) = run.graph
    assert run.complete and (len(operator.inputs), operator.outputs) == (60_000, (1,))
    assert operator.arguments == {"dim": 0, "others": "<unreadable>"}


class Machine:
    """Plays a runtime to a Recorder. Each of its tensors is a slice of one array."""

    def __init__(self, folder, **options):
        self.values = np.zeros(1 << 12, np.float32)
        self.program = SimpleNamespace(memory=BufferMemory(self.values.data, 4096))
        self.recorder = Recorder(folder, RecordOptions(**options), {}, Activity(), print)
        self.folder, self.calls = folder, 0

    def operand(self, slot, part):
        if part is None:
            return Operand(slot, None, error="it is sparse")
        return Operand(slot, TensorView(4096 + 4 * part.start, (part.stop - part.start,), "f32"))

    def run(self, inputs, output, value, step=0):
        call = Call("op", 1, Origin(), step=step, number=self.calls)
        call.inputs = lambda: [self.operand(*each) for each in enumerate(inputs)]
        call.outputs = lambda: [self.operand(0, output)._replace(labels=(Label("output"),))]
        self.calls += 1
        self.recorder.entered(self.program, call)
        if output:
            self.values[output] = value
        self.recorder.left(self.program, call, True)

    def finish(self):
        self.recorder.finish([])
        return open_run(self.folder)


WEIGHT, STATE, RESULT = slice(0, 256), slice(256, 512), slice(512, 768)


def test_dropped_steps_keep_the_files_that_later_ones_share(tmp_path):
    machine = Machine(tmp_path / "run", inputs=True, limits=Limits(keep_steps=2, budget=8 * 1200))
    machine.values[WEIGHT] = 0.5
    machine.run([], None, 0)
    for step in range(10):
        machine.run([WEIGHT, STATE], RESULT, step + 1, step)
        machine.run([RESULT], STATE, -step - 1, step)
        assert [gap.code for gap in open_run(machine.folder).gaps] == [GapCode.UNFINISHED]
    run = machine.finish()
    assert run.complete and [each.step for each in run.graph] == [8, 8, 9, 9]
    assert [run.load(each)[0] for each in run] == [0.5, -8, 9, 9, -9, 0.5, -9, 10, 10, -10]
    assert {each.file for each in run} == {path.name for path in run.path.glob("*.npy")}
    assert len({each.file for each in run}) == 6 and len(run.graph.step_outputs) == 4
    oldest = run.graph.operators[0].inputs[1]
    assert (oldest.producer, oldest.mean) == (None, -8)


def test_weights_count_in_the_budget_and_go_with_their_last_reader(tmp_path):
    machine = Machine(tmp_path / "run", limits=Limits(keep_steps=2, budget=6 * 1200))
    machine.values[WEIGHT] = 0.5
    for step in range(12):
        machine.values[STATE] = step + 1
        machine.run([WEIGHT, STATE] if step % 5 == 0 else [STATE], RESULT, -step, step)
    run = machine.finish()
    inputs = [given for each in run.graph for given in each.inputs]
    assert run.complete and [run.kept(each)[0] for each in inputs] == [0.5, 11, 12]
    assert {each.file for each in inputs} == {each.name for each in run.path.glob("kept_*")}
    machine = Machine(tmp_path / "tight", limits=Limits(budget=1200))
    machine.run([WEIGHT], RESULT, 1)
    run = machine.finish()
    assert run.complete and run.records[0].file is None and "only sketches" in run.info["notes"][0]


def test_a_watch_does_not_blame_an_operator_for_weights_that_it_never_saw(tmp_path):
    runs = []
    for weight in (1, 2):
        machine = Machine(tmp_path / str(weight), limits=Limits(stats_only=True, keep_steps=2))
        machine.values[WEIGHT] = weight
        machine.run([], STATE, 3)
        machine.run([STATE, WEIGHT], RESULT, 3 * weight)
        runs.append(machine.finish())
    first = compare(*runs).first
    assert (first.actual_record.seq, first.reason, first.edges_agreed) == (1, None, False)


def test_errors_are_dropped_with_their_steps(tmp_path):
    machine = Machine(tmp_path / "run", limits=Limits(keep_steps=1))
    for step in range(3):
        machine.run([], None, 0, step)
    assert machine.finish().gaps == ["1 of 1 tensors could not be read"]


def test_parts_reuse_and_unseen_writes(tmp_path):
    machine = Machine(tmp_path / "run")
    for part, value in ((slice(0, 4), 1), (slice(4, 8), 2)):
        machine.run([], part, value)
    machine.run([slice(0, 8), slice(5, 6)], slice(100, 200), 3)
    machine.run([], slice(120, 124), 4)  # record 2 was freed, and others use its memory unseen
    machine.values[[1, 150]] = 9
    machine.run([slice(0, 4), slice(120, 124), slice(148, 152)], RESULT, 0)
    _, _, joined, _, last = machine.finish().graph
    assert [(each.producers, each.is_part) for each in joined.inputs] == [((1, 0), True), ((1,), True)]
    assert [(each.producer, each.max) for each in last.inputs] == [(None, 9), (3, None), (None, 9)]


def test_a_full_disk_leaves_whole_lines(tmp_path, monkeypatch):
    def write_half(descriptor, data, position):
        is_refused = b'"kind"' in data and position > 0
        os.pwrite(descriptor, data[:20] if is_refused else data, position)
        if is_refused:
            raise OSError(errno.ENOSPC, "full")

    monkeypatch.setattr(lines, "write_at", write_half)
    machine = Machine(tmp_path / "run")
    for value in range(3):
        machine.run([STATE], STATE, value)
    run = machine.finish()
    assert [gap.code for gap in run.gaps] == [GapCode.NO_SPACE]
    assert [json.loads(line)["call"] for line in (run.path / "operators.jsonl").read_text().splitlines()] == [
        0
    ]


def test_the_log_is_written_only_on_request(folder, tmp_path):
    assert dbgext("show", folder).stderr == ""
    assert dbgext("show", folder, env={"DBGEXT_LOG": str(tmp_path / "log")}).stderr == ""
    assert "show" in (tmp_path / "log").read_text()
    assert "dbgext.cli.main" in dbgext("show", folder, env={"DBGEXT_LOG": "-"}).stderr
    refused = dbgext("show", folder, env={"DBGEXT_LOG": str(tmp_path / "absent/log")})
    assert refused.returncode == 2 and len(refused.stderr.splitlines()) == 1
