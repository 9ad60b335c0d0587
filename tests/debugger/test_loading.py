"""Loading the extension: from a checkout, from a wheel, and with a Python that has no NumPy."""

import os
import re
import shutil
import subprocess
import sys
import textwrap
import threading
import time

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, Debugger, assert_same_bits, dbgext, need_dependency

from dbgext.cli.debuggers import load_command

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
    shutil.copytree(ROOT / "dbgext", copy / "dbgext", ignore=shutil.ignore_patterns("__pycache__"))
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


def test_completion(debugger, build):
    if debugger.name == "gdb":
        wanted = {
            "tensor-print vect": "vector",
            "tensor-dump v --zero": "--zero-point",
            "fpe-trap sk": "skip",
        }
        commands = [f"complete {line}" for line in wanted]
    else:
        wanted = {"tensor-print vect": "vector", "tensor-du": "tensor-dump"}
        complete = "m = lldb.SBStringList(); lldb.debugger.GetCommandInterpreter().HandleCompletion"
        commands = [f"python {complete}({line!r}, {len(line)}, 0, -1, m); print(*m)" for line in wanted]
    out = debugger.run(build("containers.cc", "-O0"), [*IN_MAIN, *commands])
    assert all(word in out[command].split() for command, word in zip(commands, wanted.values())), out


def test_nothing_leaks_into_the_program(debugger):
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


def test_setup_provides_numpy(debugger, bare_checkout, build, tmp_path):
    program = build("containers.cc", "-O0")
    commands = [*IN_MAIN, "tensor-dump vector a.npy", "tensor-print vector"]
    out = debugger.run(program, commands)
    assert_same_bits(tmp_path / "a.npy", tmp_path / "expected_vector.npy")
    if "min " in out["tensor-print vector"]:
        pytest.skip("this debugger's Python has a NumPy of its own")
    assert "run `dbgext setup`" in out["tensor-print vector"]
    done = dbgext("setup", "--debugger", debugger.name, env={"PYTHONPATH": str(bare_checkout)}, cwd=tmp_path)
    assert done.returncode == 0 and str(tmp_path / "cache") in done.stdout, done.stderr
    assert "min -99.999" in debugger.run(program, commands)["tensor-print vector"]


def test_installed_from_a_wheel(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=TIMEOUT)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    Debugger("lldb", tmp_path)
    run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "install", "--no-compile", *tmp_path.glob("dist/*.whl"))
    assert run("env/bin/dbgext", "setup").count("ready") == 2
    assert "problem" not in run("env/bin/dbgext", "doctor")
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
    promised = re.search(r"\$ dbgext diff.*\n((?: .*\n)+)", (ROOT / "README.md").read_text())[1]
    assert textwrap.dedent(promised) in done.stdout.replace(f"{ROOT}/", "")


def test_every_module_loads_under_python_39(tmp_path, monkeypatch):
    monkeypatch.setenv("DBGEXT_GDB", str(need_dependency("gdb39") / "bin/gdb"))
    parts = [path.relative_to(ROOT).with_suffix("").parts for path in (ROOT / "dbgext").rglob("[a-z]*.py")]
    names = [".".join(each) for each in parts if not each[-1].startswith("lldb")]
    load = f"python import sys; print(sys.version, len([__import__(name) for name in {names}]))"
    assert re.fullmatch(
        rf"3\.9\..* {len(names)}", Debugger("gdb", tmp_path).run(None, [load])[load], re.DOTALL
    )
