"""tensor-trace --at, and what holds for every trace."""

import hashlib
from pathlib import Path

import numpy as np
import pytest
from harness import line_of, results
from tracing import record

from dbgext import open_run

FILL = "tensor-trace -o run --at fill --name name --out out"


@pytest.fixture
def custom(build):
    return build("custom.cc")


def values(run):
    return [run.load(record).tolist() for record in run]


def test_records(debugger, custom, tmp_path):
    out = debugger.run([custom, "steps", 2, 3], [f"{FILL} --step-at model --hash", "run"])
    run = open_run(tmp_path / "run")
    assert run.complete and "4 tensors from 4 operators" in out["run"]
    assert [(each.seq, each.name, each.step) for each in run] == [
        (0, "first", 0), (1, "second", 0), (2, "first", 1), (3, "second", 1)
    ]  # fmt: skip
    assert values(run) == [[value] * 3 for value in (0, 0.5, 1, 1.5)]
    first = run.records[0]
    assert first.source.endswith(line_of("custom.cc", "the first call"))
    assert (first.file, first.role, first.dtype, first.shape) == (
        "000000_first_out0.npy",
        "output",
        "float32",
        (3,),
    )
    assert run.records[3].hash == hashlib.sha256(np.float32([1.5] * 3)).hexdigest()[:32]


def test_inputs_are_taken_before_they_are_overwritten(debugger, custom, tmp_path):
    trace = 'tensor-trace -o run --at add_one --in data[0]@n --out data --shape 2,n/2 --in "data --shape 1"'
    debugger.run([custom, "in-place"], [trace, "run"])
    assert values(open_run(tmp_path / "run")) == [[0] * 4, [0], [[1, 1]] * 2, [1] * 4, [1], [[2, 2]] * 2]


def test_recursion(debugger, custom, tmp_path):
    trace = "tensor-trace --at recurse --out data[0]@n"
    debugger.run([custom, "recursion"], [trace, "run", "tensor-trace off", f"{trace} --depth 0", "run"])
    run = open_run(tmp_path / "dbgext-run-1")
    assert values(run) == [[1], [1, 2], [1, 2, 3]] and [each.depth for each in run] == [2, 1, 0]
    assert values(open_run(tmp_path / "dbgext-run-2")) == [[1, 2, 3]]


def test_tail_calls(debugger, build, tmp_path):
    debugger.run(
        [build("custom.cc", "-O2"), "tail"],
        ["tensor-trace -o run --at tail --out $rdi --shape 1 --dtype f32", "run"],
    )
    run = open_run(tmp_path / "run")
    assert values(run) == [[3]] * 3 and run.complete


def test_exceptions(debugger, custom, tmp_path):
    debugger.run([custom, "throw"], [FILL, "run"])
    run = open_run(tmp_path / "run")
    assert values(run) == [[1, 1], [2, 2]] and run.info["operators_that_threw"] == 2 and run.complete


def test_threads(debugger, custom, tmp_path):
    debugger.run([custom, "threads"], [FILL, "run"])
    run = open_run(tmp_path / "run")
    for number in range(4):
        own = [record for record in run if record.name == f"t{number}"]
        assert [run.load(record).tolist() for record in own] == [[i] * (number + 1) for i in range(25)]
        assert len({record.thread for record in own}) == 1


def test_fork_and_exec(debugger, custom, tmp_path):
    out = debugger.run([custom, "fork"], [FILL, "run", "continue"])
    assert [record.name for record in open_run(tmp_path / "run")] == ["before", "after", "first", "second"]
    assert results(out.text) == ["result child 7", "result 0"]
    assert "child processes are not traced" in out


def test_a_second_run_never_overwrites_the_first(debugger, custom, tmp_path):
    again = "tensor-trace -o run --at fill --out out"
    out = debugger.run([custom, "steps", 1], [FILL, "run", "run", "tensor-trace off", again])
    assert len(open_run(tmp_path / "run")) == len(open_run(tmp_path / "run-2")) == 2
    assert "already holds a run" in out[again]


def test_status_dump_and_off_in_mid_run(debugger, custom, tmp_path):
    commands = ["break-seq model x3", "run", FILL, "break-seq model", "continue", "tensor-trace status"]
    out = debugger.run([custom, "steps", 9], [*commands, "tensor-dump step", "tensor-trace off", "continue"])
    assert "on; 2 tensors from 2 operators" in out["tensor-trace status"]
    run = open_run(tmp_path / "run")
    assert [(each.name, each.max) for each in run] == [
        ("first", 2),
        ("second", 2.5),
        ("step", 3),
    ] and run.complete


def test_what_was_not_seen_is_said(debugger, custom, tmp_path):
    traces = {
        "the hook at misspelt never fired": "--at misspelt --out x",
        "2 of 2 tensors could not be read": "--at fill --out nowhere",
        "never loaded torch": "torch",
        "none of the 2 operators passed the filters": "--at fill --out out --op conv",
    }
    commands = [
        each for flags in traces.values() for each in (f"tensor-trace {flags}", "run", "tensor-trace off")
    ]
    out = debugger.run([custom, "steps", 1], commands)
    for number, (gap, output) in enumerate(zip(traces, out.all("run")), 1):
        assert gap in output and gap in open_run(tmp_path / f"dbgext-run-{number}").gaps[0]


def test_a_crash_leaves_an_incomplete_run(debugger, custom, tmp_path):
    debugger.run([custom, "crash", 6], [FILL, "run", "continue", "tensor-trace status"])
    run = open_run(tmp_path / "run")
    assert len(run) == 2 and "did not exit" in run.gaps[0]


def test_bad_flags(debugger):
    causes = {
        "tensor-trace --out x": "name it with --at",
        "tensor-trace --at f.c:3": "add --out",
        "tensor-trace --at f.c:3 --out return": "returns nothing",
        "tensor-trace caffe": "invalid choice",
        "tensor-trace --budget lots": "not a size",
        "tensor-trace --step 3:2": "holds no step",
    }
    out = debugger.run(None, [*causes, "tensor-trace status"])
    assert all(cause in out[command] for command, cause in causes.items()), out
    assert out["tensor-trace status"] == "tensor-trace: off"


def test_a_hook_on_an_avx512_instruction_does_not_change_it(debugger, build):
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    flags = ["--at", "fill", "--out", "$rdi --shape 16 --dtype f32"]
    run, printed = record(debugger.folder, [build("wide_constant.cc")], *flags, debugger=debugger.name)
    assert printed == ["result 16"] and run.load("fill").tolist() == list(range(1, 17))
