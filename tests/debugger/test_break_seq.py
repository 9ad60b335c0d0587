import re
import textwrap
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, clang, dbgext, line_of, results
from serving import started

from dbgext import open_run


@pytest.fixture
def custom(build):
    return build("custom.cc")


@pytest.fixture
def server(build):
    """Its constants share a segment with its code, as older linkers have it."""
    return build("sequences.cc", "-Wl,-z,noseparate-code")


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
    assert "break-seq:" not in third


def test_bad_input(debugger, custom):
    causes = {
        "break-seq model then": "is not a step",
        "break-seq model x0": "counts start",
        "break-seq return": "needs",
        "break-seq --repeat return": "cannot repeat",
        "break-seq --times 0 model": "never stop",
        "break-seq --again model": "unrecognized",
        "break-seq model do": "no command",
        "break-seq model do finish; continue": "`finish` would move",
    }
    conditions = ["break-seq model if nowhere", "run", "break-seq model if step = 1", "run"]
    out = debugger.run([custom, "steps", 2], [*causes, *conditions])
    assert all(cause in out[command] for command, cause in causes.items()), out
    assert "whose condition failed" in out["run"] and "compare with ==" in out.all("run")[1]


def launch(debugger, arguments):
    return f"{'set args' if debugger.name == 'gdb' else 'settings set target.run-args'} {arguments}"


def test_threads(debugger, server):
    cases = [
        ("overtake", "accept_request then kernel", [1]),
        ("overtake", "--any-thread accept_request then kernel", [2]),
        ("overtake", "--repeat accept_request then kernel", [2, 1]),
        ("each", "accept_request then kernel", [3]),
        ("each", "accept_request if request == 1 then kernel", []),
        ("count", "--times layers-1 kernel x(layers + 1)", [4, 8]),
    ]
    commands = [
        command
        for mode, steps, _ in cases
        for command in (launch(debugger, mode), f"break-seq {steps} do tensor-print request; continue", "run")
    ]
    pool = "break-seq --repeat kernel x3 then return do tensor-print out; tensor-print number; continue"
    commands += [launch(debugger, "pool 6"), pool, "run", launch(debugger, "pool 13")]
    crowded = ["break-seq --repeat accept_request if request == 2 then kernel", "run"]
    out = debugger.run(server, [*commands, *crowded, *["tensor-print request", "continue"] * 12])
    *runs, pooled, _ = out.all("run")
    assert all("min 2 " in each for each in out.all("tensor-print request")), out.text
    assert [list(map(int, re.findall(r"min (\d+)", each))) for each in runs] == [each[2] for each in cases]
    assert "ended before step 2 of 2, `kernel`, so the sequence starts over" in runs[3]
    firsts = re.findall(r"min (\S+)", pooled)
    assert len(firsts) == 2 * (4 * 6 // 3) and firsts[::2] == firsts[1::2], pooled


def test_the_manuals_script(debugger, server, tmp_path):
    manual = (ROOT / "docs/break-seq.md").read_text().partition("## Scripts")[2]
    script, starts = (textwrap.dedent(each) for each in re.findall(r"(?:^    .*\n)+", manual, re.M)[:2])
    (tmp_path / "third.dbg").write_text(script)
    (tmp_path / "engine").symlink_to(server)
    words = next(line for line in starts.splitlines() if line.startswith(f"dbgext {debugger.name}")).split()
    done = dbgext(*words[1:], cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert {path.name: np.load(path).tolist() for path in tmp_path.glob("*.npy")} == {
        f"out-{n}.npy": [3 * n + 0.25 * i for i in range(4)] for n in (1, 2, 3)
    }


def test_a_glob_leaves_constants_alone(debugger, server):
    out = debugger.run(server, ["break-seq kernel* then return", "run", "tensor-print out"])
    assert "min 1  max 1.75 " in out["tensor-print out"]


@pytest.mark.parametrize("library", ["libstdc++", "libc++"])
def test_exceptions(debugger, build, server, library):
    if library == "libc++":
        server = build("sequences.cc", "-stdlib=libc++", "-O2", "-g0", compiler=clang())
    out = debugger.run([server, "throw"], ["break-seq --repeat throw do continue", "run"])
    expected = [line.removeprefix("result ") for line in results(out.text)]
    assert len(expected) == 16 and re.findall(r"it throws (.*)", out.text) == expected


@pytest.mark.parametrize(
    ("commands", "reason"),
    [
        (
            ["break-seq main then kernel x11", "run", "break-seq off"],
            "step 2 of 2, `kernel x11` (seen 10 of 11",
        ),
        (["break-seq --times 4 kernel x3", "run"], "still waiting for stop 2: step 1 of 1, `kernel x3`"),
        (["break-seq kernel do tensor-print nothing; continue", "run"], "`tensor-print nothing` failed"),
    ],
)
def test_a_batch_run_fails(debugger, server, commands, reason):
    done = debugger.batch(server, commands)
    assert done.returncode == 1 and reason in done.stdout.partition("break-seq failed: ")[2], done.stdout


def test_a_running_server(run, server):
    def attach(*flags):
        done = dbgext(*run, "-o", "run", "--overwrite", "--pid", process.pid, *flags)
        assert "TracerPid:\t0" in Path(f"/proc/{process.pid}/status").read_text()
        return done

    at = ["--at", "kernel", "--out", "out", "--shape", 4]
    Path("script").write_text("break-seq --times 2 kernel then return do tensor-dump out {n}.npy; continue\n")
    with started(server, "pool", -1) as process:
        process.stdout.readline()
        assert attach(*at).returncode == 0
        assert len(open_run("run")) == 100 and open_run("run").complete
        assert attach(*at, "--step-at", "accept_request", "--step", "0:12").returncode == 0
        assert open_run("run").complete
        assert "has no misspelt" in attach(*at, "--step-at", "misspelt").stderr
        assert "add --step-at" in attach(*at, "--step", "1:3").stderr
        assert attach("-x", "script").returncode == 0
    assert process.returncode == 0  # it checks each of its results
    assert [np.diff(np.load(path)).tolist() for path in Path().glob("*.npy")] == [[0.25] * 3] * 2


def test_an_unattended_run_fails(run, server):
    Path("script").write_text("break-seq kernel x11\n")
    done = dbgext(*run, "--trace", "none", "-x", "script", "--", server)
    assert (
        done.returncode == 125 and "failed: the program ended before step 1 of 1, `kernel x11`" in done.stderr
    )
