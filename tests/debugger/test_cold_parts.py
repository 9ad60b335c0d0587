"""A function that the compiler split in two is stopped once for each call, and computes what it did."""

import pytest
from harness import results
from tracing import bare, outputs, record


@pytest.fixture
def program(build):
    built = build("cold_part.cc", "-O2")
    assert b"scale.cold\0" in built.read_bytes()
    return built


def test_each_call_is_recorded(debugger, program, tmp_path):
    flags = ["--at", "scale", "--out", "values", "--shape", 8]
    run, printed = record(tmp_path, [program], *flags, debugger=debugger.name)
    assert printed == bare(tmp_path, program) and run.complete, run.gaps
    assert [run.load(each).tolist() for each in outputs(run)] == [
        list(map(float, line.split()[1:])) for line in printed
    ]


def test_the_cold_part_is_no_call_of_a_sequence(debugger, program, tmp_path):
    out = debugger.run(program, ["break-seq scale x2", "run", "tensor-print values --shape 8", "continue"])
    assert "min 2  max 2 " in out["tensor-print values --shape 8"]
    assert results(out.text) == bare(tmp_path, program)
