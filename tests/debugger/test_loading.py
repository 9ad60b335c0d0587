"""Loading the extension: from a checkout, from a wheel, and with a Python that has no NumPy."""

import os
import re
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, Debugger, assert_same_bits, dbgext, need_dependency

from dbgext.cli.debuggers import load_command
from dbgext.debugger.commands.syntax import parser_for

COMMANDS = [
    "tensor-print",
    "tensor-dump",
    "tensor-diff",
    "tensor-plot",
    "tensor-trace",
    "tensor-watch",
    "tensor-load",
    "fpe-trap",
    "break-seq",
]
IN_MAIN = ["break checkpoint", "run", "up"]


@pytest.fixture
def bare_checkout(tmp_path, monkeypatch):
    """A copy with no virtual environment beside it, and a home with no packages."""
    copy = tmp_path / "a checkout"
    shutil.copytree(ROOT / "dbgext", copy / "dbgext")
    shutil.copy(ROOT / "dbgext.py", copy)
    monkeypatch.setattr("dbgext.cli.debuggers.LOADER", str(copy / "dbgext.py"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    return copy


def test_loads_twice_without_numpy_and_has_help(debugger):
    check = "python import sys; print('numpy' in sys.modules)"
    out = debugger.run(None, [load_command(debugger.name), check, *(f"help {name}" for name in COMMANDS)])
    assert (out[load_command(debugger.name)], out[check]) == ("", "False")
    for name in COMMANDS:
        assert re.search(rf"Usage: {name}.*Examples:\s+{name} ", out[f"help {name}"], re.DOTALL)


def test_the_usual_abbreviations_of_break_still_work(debugger, build):
    commands = ["br main", "bre main"] if debugger.name == "gdb" else ["br set -n main", "brea s -n main"]
    out = debugger.run(build("custom.cc"), commands)
    assert all("Breakpoint " in out[each] for each in commands)


def test_loads_through_a_link(debugger, tmp_path, monkeypatch):
    (tmp_path / "dbgext.py").symlink_to(ROOT / "dbgext.py")
    monkeypatch.setattr("dbgext.cli.debuggers.LOADER", str(tmp_path / "dbgext.py"))
    assert debugger.run(None, ["fpe-trap status"])["fpe-trap status"] == "fpe-trap: off"


def test_loading_imports_no_command(debugger):
    check = "python import sys; print(*(name for name in sys.modules if name.startswith('dbgext.')))"
    names = debugger.run(None, [check])[check].replace("dbgext.debugger.", "dbgext.").split()
    assert {name.split(".")[1] for name in names} == {"support", "debugger", "host", "commands"}


def test_help_has_every_declared_flag_and_no_other(debugger):
    out = debugger.run(None, ["dbgext", "help dbgext", *(f"help {name}" for name in COMMANDS)])
    for name in COMMANDS:
        assert name in out["dbgext"] and name in out["help dbgext"]
        assert set(re.findall(r"--[a-z][\w-]*", out[f"help {name}"])) == set(parser_for(name).flags())


@pytest.mark.parametrize("release", ["system", "gdb39"])
def test_completion_in_gdb(release, build, tmp_path, monkeypatch):
    if release != "system":
        monkeypatch.setenv("DBGEXT_GDB", str(need_dependency(release) / "bin/gdb"))
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept/golden.npy").touch()
    (tmp_path / "goal.npz").touch()
    wanted = {
        "tensor-print vecto": "vector",
        "tensor-dump v --zero": "--zero-point",
        "tensor-dump v --dtype bf": "bf16 bfloat16",
        "tensor-dump v --dtype=bfl": "--dtype=bfloat16",
        "tensor-print v --as pa": "paddle",
        "tensor-print v --layout nh": "nhwc",
        "tensor-print v --shape ": "",
        "tensor-load v --slice 0 goa": "goal.npz",
        "tensor-load v kept/gol": "kept/golden.npy",
        "tensor-load v --pattern ": "ascending index",
        "tensor-diff v goal.n": "goal.npz",
        "tensor-diff v kep": "kept/ kept/golden.npy",
        "tensor-diff v kept/gol": "kept/golden.npy",
        "tensor-trace --stop-on n": "nan nonfinite",
        "tensor-trace --replace-from goa": "goal.npz",
        "tensor-trace --at checkpoi": "checkpoint",
        "fpe-trap sk": "skip",
        "fpe-trap on invalid,ov": "invalid,overflow",
        "break-seq main then exec": "executor",
        "dbgext s": "setup",
    }
    commands = [f"complete {line}" for line in wanted]
    out = Debugger("gdb", tmp_path).run(build("containers.cc", "-O0"), [*IN_MAIN, *commands])
    for command, (line, words) in zip(commands, wanted.items()):
        found = {each.split()[-1].removesuffix("()") for each in out[command].splitlines()}
        assert found >= set(words.split()) if "vecto" in line else found == set(words.split()), line


def test_completion_in_lldb(build, tmp_path):
    (tmp_path / "goal.npz").touch()
    wanted = {
        "tensor-print vect": "vector",
        "tensor-du": "tensor-dump",
        "tensor-diff v goa": "goal.npz",
        "tensor-load v goa": "goal.npz",
        "break-seq mai": "main",
    }
    complete = "m = lldb.SBStringList(); lldb.debugger.GetCommandInterpreter().HandleCompletion"
    commands = [f"python {complete}({line!r}, {len(line)}, 0, -1, m); print(*m)" for line in wanted]
    out = Debugger("lldb", tmp_path).run(build("containers.cc", "-O0"), [*IN_MAIN, *commands])
    assert all(word in out[command] for command, word in zip(commands, wanted.values())), out


def test_nothing_leaks_into_the_program(debugger, monkeypatch):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS")

    def environment(*commands):
        out = debugger.run(shutil.which("env"), [*commands, "run"])
        return sorted(line for line in out["run"].splitlines() if re.match(r"\w+=", line))

    loaded = environment("python import numpy", "fpe-trap on")
    assert loaded and {line.partition("=")[0] for line in loaded} <= {
        *os.environ,
        "LINES",
        "COLUMNS",
        "PWD",
        "SHLVL",
        "_",
    }
    assert not any("dbgext.py" in line or line.startswith("OPENBLAS_NUM_THREADS") for line in loaded)


def test_the_advice_for_a_missing_numpy_works(debugger, bare_checkout, build, tmp_path):
    program, compare = build("containers.cc", "-O0"), "tensor-diff vector expected_vector.npy"
    out = debugger.run(program, [*IN_MAIN, "tensor-dump vector a.npy", compare])
    assert_same_bits(tmp_path / "a.npy", tmp_path / "expected_vector.npy")
    if "numpy" not in out[compare]:
        pytest.skip("this debugger's Python has a NumPy of its own")
    in_a_shell, at_the_prompt = re.findall("`(.*?)`", out[compare])
    # Each debugger tries one of the two, which saves two downloads.
    advice = at_the_prompt if debugger.name == "lldb" else f"shell {in_a_shell}"
    out = debugger.run(program, [*IN_MAIN, compare, advice, compare])
    assert "ready" in out[advice] and out.all(compare)[1].startswith("same"), out


def test_setup_without_a_network_serves_other_checkouts(debugger, bare_checkout, tmp_path):
    done = dbgext("setup", "--debugger", debugger.name, env={"PIP_NO_INDEX": "1"}, cwd=tmp_path)
    if done.returncode:
        pytest.skip("this debugger's Python is not the virtual environment's")
    check = "python import numpy, ml_dtypes; print(numpy.arange(3))"
    assert debugger.run(None, [check])[check] == "[0 1 2]"


def test_installed_from_a_wheel(tmp_path, bare_checkout):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    Debugger("lldb", tmp_path)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "install", "--no-compile", *tmp_path.glob("dist/*.whl"))
    (installed,) = tmp_path.glob("env/lib/*/site-packages")
    ends = ("c", "cc", "cu", "h")
    sources = [each.relative_to(ROOT) for end in ends for each in ROOT.glob(f"dbgext/**/*.{end}")]
    assert sources and all((installed / each).is_file() for each in sources)
    assert run("env/bin/dbgext", "setup").count("ready") == 2
    assert "problem" not in run("env/bin/dbgext", "doctor")
    (tmp_path / "x.txt").write_text("1 2 3\n")
    run("env/bin/dbgext", "diff", "x.txt", "x.txt", "--html", "page.html")
    assert "The tensors are equal" in (tmp_path / "page.html").read_text("utf-8")
    check = ["-ex", f"source {bare_checkout}/dbgext.py", "-ex", "python import numpy; print(numpy.__file__)"]
    assert str(tmp_path / "env") not in run("gdb", "-batch", *check)
    assert "fpe-trap: off" in run("env/bin/dbgext", "gdb", "-batch", "-ex", "fpe-trap status")
    assert "fpe-trap: off" in run("env/bin/dbgext", "lldb", "-b", "-o", "fpe-trap status")
    line = run("env/bin/dbgext", "init", "gdb").strip()
    assert str(tmp_path / "env") in line
    assert "Usage: fpe-trap" in run("gdb", "-batch", "-ex", line, "-ex", "help fpe-trap")


def test_a_missing_debugger_is_one_line():
    done = dbgext("gdb", env={"PATH": "", "DBGEXT_GDB": ""})
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "apt-get install gdb" in done.stderr
    assert dbgext("doctor", env={"PATH": "", "DBGEXT_GDB": "", "DBGEXT_LLDB": ""}).returncode == 2


def test_ctrl_c_leaves_no_partial_file(debugger, build, tmp_path):
    def interrupt():
        deadline = time.monotonic() + TIMEOUT
        while not list(tmp_path.glob(".dbgext-*")) and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(int((tmp_path / "pid").read_text()), 2)

    np.save(tmp_path / "kept.npy", [1])
    dump = "tensor-dump pointer kept.npy --shape 3300000,20 --strides 0,2 --dtype f64"
    note_pid = "python import os, pathlib; pathlib.Path('pid').write_text(str(os.getpid()))"
    interrupter = threading.Thread(target=interrupt)
    interrupter.start()
    out = debugger.run(build("containers.cc", "-O0"), [*IN_MAIN, note_pid, dump, "tensor-print scalar"])
    interrupter.join()
    assert "tensor-dump: interrupted" in out[dump] and "min 2.5" in out["tensor-print scalar"]
    assert np.load(tmp_path / "kept.npy") == [1] and not list(tmp_path.glob(".dbgext-*"))


def test_demo(tmp_path):
    done = subprocess.run([ROOT / "scripts/demo", tmp_path], capture_output=True, text=True, timeout=TIMEOUT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "fpe-trap: invalid operation in share" in done.stdout
    assert f"different: first wrong at operator 3, blur, {ROOT}/examples/executor.cc:66" in done.stdout
    assert "wrong only in the last column, index 15 of axis 2" in done.stdout


def test_every_module_loads_under_python_39(tmp_path, monkeypatch):
    monkeypatch.setenv("DBGEXT_GDB", str(need_dependency("gdb39") / "bin/gdb"))
    parts = [path.relative_to(ROOT).with_suffix("").parts for path in (ROOT / "dbgext").rglob("[a-z]*.py")]
    # An agent runs inside the recorded program, and imports its framework.
    names = [".".join(each) for each in parts if not (each[-1].startswith("lldb") or "agent" in each)]
    load = f"python import sys; print(sys.version, len([__import__(name) for name in {names}]))"
    assert re.fullmatch(
        rf"3\.9\..* {len(names)}", Debugger("gdb", tmp_path).run(None, [load])[load], re.DOTALL
    )
