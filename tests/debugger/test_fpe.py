import re
import subprocess
from pathlib import Path

import pytest
from harness import Debugger, line_of, results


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
    place = line_of("traps.cc", "the scalar division")
    report = rf"in divide at .+{place} .*\n.*return a / b.*\n.*divss.*\n  operands: 0.0 / 0.0\n  from main"
    assert re.search(report, out["run"])
    assert out["fpe-trap status"] == "fpe-trap: on for invalid,divzero; armed; traps so far: 1"
    assert_results_unchanged(out, traps, "scalar")


def test_chosen_kinds_and_a_second_run(debugger, traps):
    out = debugger.run([traps, "scalar"], ["fpe-trap on overflow", "run", "continue", "run", "run"])
    assert reports(out) == [("overflow", "multiply")] * 3


def test_armed_before_the_program_is_named(debugger, traps):
    out = debugger.run(None, ["fpe-trap on divzero", f"file {traps}", "run scalar", "continue"])
    assert reports(out) == [("division by zero", "divide")]
    assert_results_unchanged(out, traps, "scalar")


def test_static_program(debugger, build):
    out = debugger.run([build("traps.cc", "-O2", "-static"), "scalar"], ["fpe-trap on divzero", "run"])
    assert reports(out) == [("division by zero", "divide")]


def test_avx(debugger, traps):
    out = debugger.run([traps, "avx"], ["fpe-trap on", "run", "fpe-trap skip"])
    assert "vdivps" in out["run"] and "operation in divide_avx at" in out["run"]
    assert re.findall(r"lane \d.*", out["run"]) == ["lane 5: 0.0 / 0.0"]
    assert_results_unchanged(out, traps, "avx")


def test_x87_names_the_guilty_instruction(debugger, traps):
    out = debugger.run([traps, "x87"], ["fpe-trap on", "run", "fpe-trap skip", "fpe-trap skip"])
    assert reports(out) == [("invalid operation", "divide_x87"), ("division by zero", "divide_x87_by")]
    assert line_of("traps.cc", "the x87 division") in out["run"] and "st0 = 0.0, st1 = 0.0" in out["run"]
    assert_results_unchanged(out, traps, "x87")


def test_x87_store_is_not_skipped_wrongly(debugger, traps):
    out = debugger.run([traps, "x87-store"], ["fpe-trap on", "run", "fpe-trap skip"])
    assert "cannot be repeated exactly" in out["fpe-trap skip"]


def test_libm_trap_shows_its_caller(debugger, traps):
    out = debugger.run([traps, "libm"], ["fpe-trap on", "run", "continue"])
    assert re.search(r"operation in main at .+traps.cc", out["run"])
    assert_results_unchanged(out, traps, "libm")


def test_every_thread_is_armed(debugger, traps):
    out = debugger.run([traps, "threads"], ["break checkpoint", "run", "fpe-trap on", *["continue"] * 3])
    assert len(set(re.findall(r"fpe-trap: .*\(thread (\d+)\)", out.text))) == 2
    assert_results_unchanged(out, traps, "threads")


def test_during_covers_workers_and_ends_with_a_throw(debugger, traps):
    out = debugger.run([traps, "during"], ["fpe-trap on --during guarded", "run", "continue"])
    assert reports(out) == [("division by zero", "divide")]
    assert_results_unchanged(out, traps, "during")


@pytest.mark.parametrize("stop", ["enclosing", "checkpoint"])
def test_during_a_call_that_is_under_way(debugger, traps, stop):
    commands = [f"break {stop}", "run", "fpe-trap on --during enclosing", "continue", "continue"]
    out = debugger.run([traps, "inside"], commands)
    assert "; armed" in out and reports(out) == [("division by zero", "divide")]
    assert_results_unchanged(out, traps, "inside")


def test_an_x87_comparison_goes_on(debugger, traps):
    out = debugger.run([traps, "x87-compare"], ["fpe-trap on", "run", "continue"])
    assert reports(out) == [("invalid operation", "is_less_x87")]
    assert_results_unchanged(out, traps, "x87-compare")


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


def test_lanes_of_each_form(debugger, traps):
    out = debugger.run([traps, "forms"], ["fpe-trap on invalid,divzero,overflow", "run", *["continue"] * 6])
    assert re.findall(
        r"^  ((?:lane \d+|operands): .*|its operands could not be decoded)", out.text, re.MULTILINE
    ) == [
        "lane 1: sqrt(-2.5)",
        "lane 1: 1.0 / 0.0",
        "lane 6: inf * 0.0 + 7.0",
        "lane 2: 3e+38 * 3e+38",
        "operands: int(3e+38)",
        "its operands could not be decoded",
    ]
    assert_results_unchanged(out, traps, "forms")


def test_avx512_masks(debugger, traps):
    if "avx512f" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("this CPU has no AVX-512")
    out = debugger.run([traps, "avx512"], ["fpe-trap on", "run", "continue"])
    # LLDB cannot read zmm or mask registers on Linux.
    expected = {"gdb": "lane 13: 0.0 / 0.0", "lldb": "could not be decoded"}[debugger.name]
    assert re.findall(r"lane \d.*|could not be decoded", out["run"]) == [expected]
    assert_results_unchanged(out, traps, "avx512")


@pytest.mark.parametrize(
    ("pattern", "left"), [("div*", ["multiply"]), ("traps", []), ("0x1", ["divide"] * 3 + ["multiply"])]
)
def test_ignore(debugger, traps, pattern, left):
    commands = [f"fpe-trap on invalid,divzero,overflow --ignore {pattern}", "run", *["continue"] * len(left)]
    out = debugger.run([traps, "scalar"], commands)
    assert [function for _, function in reports(out)] == left
    assert_results_unchanged(out, traps, "scalar")


def test_ignore_an_address(debugger, traps):
    address = re.search(r"  (0x\w+): divss", debugger.run([traps, "scalar"], ["fpe-trap on", "run"]).text)[1]
    assert not reports(debugger.run([traps, "scalar"], [f"fpe-trap on --ignore {address}", "run"]))


@pytest.mark.parametrize(("mode", "table"), [("x87", "2 traps at 2 sites"), ("scalar", "3 traps at 1 sites")])
def test_log_never_stops(debugger, traps, mode, table):
    out = debugger.run([traps, mode], ["fpe-trap on --log", "run"])
    assert table in out["run"]
    assert_results_unchanged(out, traps, mode)


def test_a_hot_site_is_muted_but_not_for_ever(debugger, traps):
    out = debugger.run([traps, "hot"], ["fpe-trap on invalid,overflow --log", "run"])
    assert int(re.search(r"(\d+)\+  0x\w+  invalid", out.text)[1]) < 100 and "overflow in multiply" in out
    assert_results_unchanged(out, traps, "hot")


def test_rearms_after_fesetenv_and_exec(debugger, traps):
    out = debugger.run([traps, "reset"], ["fpe-trap on --log", "run", "continue"])
    assert re.search(r"  4  0x\w+  .* in divide", out.text), out
    assert_results_unchanged(out, traps, "reset")


def test_the_programs_own_trap_reaches_its_handler(debugger, traps):
    out = debugger.run([traps, "handler"], ["fpe-trap on", "run", "continue"])
    assert not reports(out)
    assert_results_unchanged(out, traps, "handler")


@pytest.mark.parametrize("leave", ["detach", "process detach", "quit"])
def test_leaving_never_leaves_a_process_armed(debugger, traps, tmp_path, leave):
    commands = {
        "quit": [],
        "process detach": ["detach" if debugger.name == "gdb" else leave, "shell sleep 1"],
    }
    with subprocess.Popen([traps, "wait"], cwd=tmp_path, stdout=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            out = debugger.run(None, [f"attach {child.pid}", "fpe-trap on", *commands.get(leave, [leave])])
        finally:
            (tmp_path / "go").touch()
        assert "; armed" in out and (child.stdout.read(), child.wait()) == ("result a -nan flags 1\n", 0)


def test_a_gdb_that_cannot_write_the_extended_state(build, traps, tmp_path):
    shim = build("no_xsave.cc", "-shared", "-fPIC")
    commands = [
        "unset environment LD_PRELOAD",
        "break main",
        "run",
        "set $mxcsr = 0",
        "fpe-trap on --log",
        "continue",
    ]
    out = Debugger("gdb", tmp_path).run([traps, "scalar"], commands, env={"LD_PRELOAD": str(shim)})
    assert "write extended state" in out["set $mxcsr = 0"] and "3 traps at 1 sites" in out
    assert_results_unchanged(out, traps, "scalar")
