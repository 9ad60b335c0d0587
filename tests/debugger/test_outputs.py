"""--out at a function's return: return values, and outputs that are moved, empty or never changed."""

import subprocess

import pytest
from harness import dbgext
from tracing import record

FOUND = """
--at consumed --out x --out return
--at Layer::regrow --out result --shape rows*2
--at Layer::exchange --out front --out back
--at make_row --out *out --shape count
--at flip --out rings.buffers[rings.turn]
--at emit --out rings->cursor --shape 3
--at tail --out return.data --shape return.size
--at triple --out return
--at boxed --out *return
--at half --out return
"""


def trace(debugger, command, flags):
    run, printed = record(debugger.folder, command, *flags.split(), debugger=debugger.name)
    return run, [line.removeprefix("result ") for line in printed]


@pytest.mark.parametrize("level", ["-O0", "-O2"])
def test_an_output_is_found_wherever_the_call_has_put_it(debugger, build, level):
    run, printed = trace(debugger, [build("moved_outputs.cc", level)], FOUND)
    assert run.complete, (run.gaps, [each.error for each in run])
    calls = {each.call: each.op for each in run}
    assert list(calls.values()) == [line.split()[0] for line in printed]
    expected = {call: list(map(float, line.split()[1:])) for call, line in zip(calls, printed)}
    for each in run:
        assert run.load(each).ravel().tolist() == expected[each.call], each.title


def test_an_output_that_proves_nothing_never_counts_as_the_same(debugger, build):
    program = build("moved_outputs.cc", "-O0")
    flags = "--at idle --out wrong --shape 1 --out empty --out return --at both --out *first --shape 1"
    run, _ = trace(debugger, [program], flags)
    assert any("no call of idle changed --out wrong" in gap for gap in run.gaps)
    assert any("--out empty was empty after every call" in gap for gap in run.gaps)
    assert "unclear which buffer" in run.find("both").error
    assert "returns nothing" in run.find("idle:return").error
    words = ["run", "--debugger", debugger.name, "--at", "idle", "--out", "wrong", "--shape", "1"]
    assert len({subprocess.check_output([program, *more]) for more in ([], ["broken"])}) == 2
    dbgext(*words, "-o", "good", "--", program, cwd=debugger.folder)
    dbgext(*words, "-o", "bad", "--", program, "broken", cwd=debugger.folder)
    done = dbgext("diff", "bad", "good", cwd=debugger.folder)
    assert done.returncode and done.stdout.startswith("inconclusive") and "--out wrong" in done.stdout


def test_a_return_value_without_debug_info(debugger, build):
    program = build("moved_outputs.cc", "-O0", "-g0")
    run, printed = trace(debugger, [program], "--at tail --out return --shape 3 --dtype f32 --at half")
    expected = next(line for line in printed if line.startswith("tail")).split()[1:]
    assert run.load("tail").tolist() == list(map(float, expected))
    assert any("half has no debug info" in gap for gap in run.gaps)
