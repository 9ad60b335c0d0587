import re
import subprocess

import pytest
from harness import line_of, results


@pytest.fixture
def traps(build):
    return build("traps.cc", "-O2")


def reports(out):
    return re.findall(r"fpe-trap: (.*?) in (\S+)", out.text)


def assert_results_unchanged(out, *program):
    assert results(out.text) == results(subprocess.check_output(program, text=True)), out


def test_names_the_exception_place_and_instruction(debugger, traps):
    commands = ["fpe-trap on", "run", "fpe-trap status", "fpe-trap skip", "continue", "fpe-trap skip"]
    out = debugger.run([traps, "scalar"], commands)
    assert [kind for kind, _ in reports(out)] == [
        "invalid operation",
        "division by zero",
        "invalid operation",
    ]
    assert re.search(
        rf"in divide at \S+{line_of('traps.cc', 'the scalar division')} .*\n.*divss.*\n.*from main",
        out["run"],
    )
    assert out["fpe-trap status"] == "fpe-trap: on for invalid,divzero; armed; traps so far: 1"
    assert_results_unchanged(out, traps, "scalar")


def test_chosen_kinds_and_a_second_run(debugger, traps):
    out = debugger.run([traps, "scalar"], ["fpe-trap on overflow", "run", "continue", "run", "run"])
    assert reports(out) == [("overflow", "multiply")] * 3


def test_static_program(debugger, build):
    out = debugger.run([build("traps.cc", "-O2", "-static"), "scalar"], ["fpe-trap on divzero", "run"])
    assert reports(out) == [("division by zero", "divide")]


def test_avx(debugger, traps):
    out = debugger.run([traps, "avx"], ["fpe-trap on", "run", "fpe-trap skip"])
    assert "vdivps" in out["run"] and "from divide_avx at" in out["run"]
    assert_results_unchanged(out, traps, "avx")


def test_x87_names_the_guilty_instruction(debugger, traps):
    out = debugger.run([traps, "x87"], ["fpe-trap on", "run", "fpe-trap skip", "fpe-trap skip"])
    assert reports(out) == [("invalid operation", "divide_x87"), ("division by zero", "divide_x87_by")]
    assert line_of("traps.cc", "the x87 division") in out["run"] and "fdiv" in out["run"]
    assert_results_unchanged(out, traps, "x87")


def test_x87_store_is_not_skipped_wrongly(debugger, traps):
    out = debugger.run([traps, "x87-store"], ["fpe-trap on", "run", "fpe-trap skip"])
    assert "cannot be repeated exactly" in out["fpe-trap skip"]


def test_libm_trap_shows_its_caller(debugger, traps):
    out = debugger.run([traps, "libm"], ["fpe-trap on", "run", "continue"])
    assert re.search(r"from main at \S+traps.cc", out["run"])
    assert_results_unchanged(out, traps, "libm")


def test_every_thread_is_armed(debugger, traps):
    out = debugger.run([traps, "threads"], ["break checkpoint", "run", "fpe-trap on", *["continue"] * 3])
    assert len(set(re.findall(r"fpe-trap: .*\(thread (\d+)\)", out.text))) == 2
    assert_results_unchanged(out, traps, "threads")


def test_during_covers_workers_and_ends_with_a_throw(debugger, traps):
    out = debugger.run([traps, "during"], ["fpe-trap on --during guarded", "run", "continue"])
    assert reports(out) == [("division by zero", "divide")]
    assert_results_unchanged(out, traps, "during")


def test_during_that_never_happens_is_said(debugger, traps):
    out = debugger.run([traps, "scalar"], ["fpe-trap on --during misspelt", "run"])
    assert "(not found yet)" in out and "misspelt was never reached" in out["run"]


def test_off_restores_what_the_program_had(debugger, traps):
    commands = ["break checkpoint", "run", "fpe-trap on", "continue", "fpe-trap off", "continue"]
    out = debugger.run([traps, "own"], commands)
    assert not reports(out)
    assert_results_unchanged(out, traps, "own")


def test_off_at_a_trap(debugger, traps):
    out = debugger.run([traps, "scalar"], ["fpe-trap on", "run", "fpe-trap off", "continue"])
    assert len(reports(out)) == 1
    assert_results_unchanged(out, traps, "scalar")


def test_integer_division_stays_the_programs(debugger, traps):
    out = debugger.run([traps, "integer"], ["fpe-trap on", "run", "fpe-trap skip", "continue"])
    assert not reports(out) and "not stopped at one of dbgext's traps" in out["fpe-trap skip"]
    assert_results_unchanged(out, traps, "integer")


def test_forked_child_is_not_armed(debugger, traps):
    out = debugger.run([traps, "fork"], ["fpe-trap on", "run", "continue"])
    assert len(reports(out)) == 1
    assert_results_unchanged(out, traps, "fork")


def test_over_gdbserver(debugger, traps):
    with debugger.server(traps, "scalar") as connect:
        out = debugger.run(traps, [connect, "fpe-trap on", "continue", "fpe-trap skip"])
    assert reports(out) == [("invalid operation", "divide"), ("division by zero", "divide")]


def test_bad_input(debugger):
    out = debugger.run(None, ["fpe-trap on nan", "fpe-trap maybe", "fpe-trap skip", "fpe-trap status"])
    assert "unknown exception 'nan'; use a comma list of invalid" in out["fpe-trap on nan"]
    assert "invalid choice" in out["fpe-trap maybe"] and "not stopped" in out["fpe-trap skip"]
    assert out["fpe-trap status"] == "fpe-trap: off"
