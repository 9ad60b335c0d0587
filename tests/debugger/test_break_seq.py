import re

import pytest
from harness import line_of


@pytest.fixture
def custom(build):
    return build("custom.cc")


def number(out, command):
    return float(re.search(r"min (\S+)", out[command])[1])


def test_counts_conditions_and_a_second_run(debugger, custom):
    line = line_of("custom.cc", "the first line of fill")
    sequence = f"break-seq model x3 if step % 2 == 1 then {line} x2"
    out = debugger.run(
        [custom, "steps", 9], [sequence, *["run", "tensor-print value"] * 2, "break-seq status"]
    )
    assert all("min 5.5 " in each for each in out.all("tensor-print value")), out
    assert out["break-seq status"] == "break-seq: all 2 steps have happened"


def test_the_same_location_twice(debugger, custom):
    out = debugger.run(
        [custom, "steps", 9], ["break-seq model then model then model", "run", "tensor-print step"]
    )
    assert number(out, "tensor-print step") == 2


def test_return(debugger, custom):
    commands = ["break-seq fill x4 then return", "run", "tensor-print out", "break-seq return", "continue"]
    out = debugger.run([custom, "steps", 9], [*commands, "tensor-print argc"])
    assert number(out, "tensor-print out") == 1.5 and number(out, "tensor-print argc") == 3


def test_throw(debugger, custom):
    commands = ["break-seq fill if value > 0 then throw", "run", "up", "tensor-print out"]
    assert number(debugger.run([custom, "throw"], commands), "tensor-print out") == 1


def test_the_users_breakpoints_are_left_alone(debugger, custom):
    commands = ["break-seq model x2 then fill", "break fill", "run", "tensor-print value", "info breakpoints"]
    out = debugger.run([custom, "steps", 9], [*commands, "delete", "continue", "tensor-print value"])
    assert [re.search(r"min (\S+)", each)[1] for each in out.all("tensor-print value")] == ["0", "1"]
    assert "fill" in out["info breakpoints"] and "model" not in out["info breakpoints"]


def test_a_step_that_is_never_reached_is_named(debugger, custom):
    commands = [
        "break-seq model then fill x9",
        "run",
        "break-seq model then misspelt",
        "run",
        "break-seq off",
        "run",
    ]
    first, second, third = debugger.run([custom, "steps", 2], commands).all("run")
    assert "ended before step 2 of 2, `fill x9` (seen 4 of 9 times)" in first
    assert "ended before step 2 of 2, `misspelt` (not found)" in second
    assert "break-seq" not in third


def test_in_a_script(debugger, custom, tmp_path):
    done = debugger.batch([custom, "steps", 9], ["break-seq model x4 then fill", "run", "tensor-print value"])
    assert done.returncode == 0 and "min 3 " in done.stdout


def test_bad_input(debugger, custom):
    causes = {
        "break-seq model then": "is not a step",
        "break-seq model x0": "counts start",
        "break-seq return": "needs",
    }
    out = debugger.run([custom, "steps", 2], [*causes, "break-seq model if nowhere", "run"])
    assert all(cause in out[command] for command, cause in causes.items()), out
    assert "whose condition failed" in out["run"]
