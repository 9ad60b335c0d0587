"""The recorder writes the same run whether each call's measurements come with it or after later calls."""

import json

import numpy as np
import pytest

from dbgext import open_run
from dbgext.capture.activity import Activity
from dbgext.capture.backlog import LateMeasurement
from dbgext.capture.calls import Call, Label, Operand, Origin
from dbgext.capture.options import Limits, RecordOptions
from dbgext.capture.recorder import Recorder
from dbgext.runs.gaps import GapCode
from dbgext.runs.graph import OUTPUT
from dbgext.runs.kinds import Kind
from dbgext.tensor.dtypes import DTYPES
from dbgext.tensor.measurement import measurement_of
from dbgext.tensor.memory import BufferMemory
from dbgext.tensor.source import ViewTensor
from dbgext.tensor.view import TensorView

BASE, SIZE = 4096, 100


class Program:
    """Runs operators on three buffers, which each step uses again. `is_late` chooses tensors by number."""

    def __init__(self, folder, is_late=lambda number: False, **options):
        self.buffers = np.zeros((3, SIZE), "f4")
        self.memory = BufferMemory(self.buffers.data, BASE)
        self.recorder = Recorder(folder, RecordOptions(**options), {}, Activity(), lambda text: None)
        self.is_late, self.pending, self.tensors, self.calls = is_late, [], 0, 0

    def operand(self, buffer, **fields):
        view = TensorView(BASE + 4 * SIZE * buffer, (SIZE,), DTYPES["float32"])
        self.tensors += 1
        if not self.is_late(self.tensors):
            return Operand(0, view, **fields)
        self.pending.append((late := LateMeasurement(), measurement_of(ViewTensor(view, self.memory))))
        return Operand(0, view, late=late, **fields)

    def call(self, step, function, source, target, **fields):
        call = Call(function.__name__, 1, Origin("model.py:1"), kind=Kind.ELEMENTWISE, step=step)
        call.number, self.calls = self.calls, self.calls + 1
        if source == 0:
            call.model_inputs = lambda: [self.operand(0, name="x")]
        call.inputs = lambda: [self.operand(source)]
        self.recorder.entered(self, call)
        with np.errstate(all="ignore"):
            function(self.buffers[source], out=self.buffers[target])
        call.outputs = lambda: [self.operand(target, **fields)]
        self.recorder.left(self, call, True)

    def step(self, step, low=2):
        self.buffers[0] = np.linspace(low, 9 + step, SIZE)
        self.call(step, np.log, 0, 1)
        self.call(step, np.sqrt, 1, 2)  # NaN below 1
        self.call(step, np.square, 2, 1, labels=(Label(OUTPUT, "y", 0),))

    def deliver(self, count=None):
        """Deliver the oldest measurements, in the opposite order. Return whether that made a finding."""
        due, found = self.pending[:count], False
        del self.pending[:count]
        for late, measurement in reversed(due):
            late.value = measurement
            found |= self.recorder.measured()
        return found

    def finish(self):
        self.recorder.finish([])
        return open_run(self.recorder.recording.path)


def lines(run):
    names = "manifest.jsonl", "operators.jsonl", "steps.jsonl"
    return [list(map(json.loads, (run.path / name).read_text().splitlines())) for name in names]


@pytest.mark.parametrize("is_late", [lambda number: True, lambda number: number % 3 == 0])
@pytest.mark.parametrize("keep_steps", [None, 2])
def test_the_run_is_that_of_prompt_measurements(tmp_path, is_late, keep_steps):
    limits = Limits(stats_only=True, keep_steps=keep_steps)
    prompt, late = (
        Program(tmp_path / "prompt", limits=limits),
        Program(tmp_path / "late", is_late, limits=limits),
    )
    for step in range(6):
        prompt.step(step)
        late.step(step)
        assert late.recorder.recording.next_seq == prompt.recorder.recording.next_seq
        assert late.recorder.recording.backlog and not open_run(tmp_path / "late").complete
        late.deliver(len(late.pending) // 2)
    late.deliver()
    assert lines(run := late.finish()) == lines(prompt.finish())
    assert run.complete and len(run) == 4 * (keep_steps or 6)
    assert all(each.inputs[0].producer == each.outputs[0] - 1 for each in run.graph)


@pytest.mark.parametrize("late_ones", [range(100), [3], [12]])
def test_a_late_nan_is_traced_to_its_operator_after_its_memory_is_used_again(tmp_path, late_ones):
    options = {"limits": Limits(stats_only=True), "stop_on": ("nan",)}
    prompt = Program(tmp_path / "prompt", **options)
    late = Program(tmp_path / "late", lambda number: number in late_ones, **options)
    for program in (prompt, late):
        for step, low in enumerate([2, 0.5, 2]):
            program.step(step, low)
    assert late.recorder.hunt.scanner.finding is None and late.deliver()
    found, expected = (each.finish().info["finding"] for each in (late, prompt))
    assert (found["op"], found["step"], found["origin"]) == ("sqrt", 1, "made")
    assert expected["details"][0].startswith(found["details"][0]) and "first at [0]" in found["details"][0]
    assert found["details"][1:] == expected["details"][1:]
    assert not list((tmp_path / "late").glob("*.npy"))  # the values that lie there now are another step's


def test_a_measurement_that_never_comes_makes_the_run_incomplete(tmp_path):
    program = Program(tmp_path, lambda number: number == 5, stop_on=("nan",))
    program.step(0, low=0.5)
    run = program.finish()
    assert [each.error for each in run] == [None, None, "its measurement never came", None]
    assert [gap.code for gap in run.gaps] == [GapCode.UNREADABLE] and len(run.graph.operators) == 3
    assert run.records[3].nan and run.info["finding"] is None  # `square` only passed them on
