"""aarch64 programs under qemu-user."""

import contextlib
import subprocess
import time

import numpy as np
import pytest
from harness import ROOT, TIMEOUT, Debugger, assert_same_bits, need_program

from dbgext import open_run


@pytest.fixture
def on_arm(build, tmp_path, monkeypatch):
    monkeypatch.setenv("DBGEXT_GDB", need_program("gdb-multiarch"))

    def debug(source, arguments, commands):
        program, link = build(source, compiler="aarch64-linux-gnu-g++"), tmp_path / "socket"
        root = "/usr/aarch64-linux-gnu"
        with subprocess.Popen(
            [need_program("qemu-aarch64"), "-L", root, "-g", link.name, program, *arguments], cwd=tmp_path
        ) as qemu:
            try:
                deadline = time.monotonic() + TIMEOUT
                while not link.exists():
                    assert qemu.poll() is None and time.monotonic() < deadline
                    time.sleep(0.02)
                start = [f"set sysroot {root}", f"target remote {link.name}"]
                return Debugger("gdb", tmp_path).run(program, [*start, *commands])
            finally:
                qemu.kill()
                with contextlib.suppress(FileNotFoundError):
                    link.unlink()

    return debug


def test_dumps(on_arm, tmp_path):
    names = ["vector", "cube", "array", "complexes"]
    lanes = ["set $v3.d.f[0] = 1.5", "set $v3.d.f[1] = -2", "tensor-dump $v3 --dtype f64 lanes.npy"]
    on_arm(
        "containers.cc",
        [],
        ["break checkpoint", "continue", *lanes, "up", *(f"tensor-dump {n} {n}.npy" for n in names)],
    )
    assert np.load(tmp_path / "lanes.npy").tolist() == [1.5, -2]
    for name in names:
        assert_same_bits(tmp_path / f"{name}.npy", tmp_path / f"expected_{name}.npy")


def test_sticky_flags_name_the_operator(on_arm, tmp_path):
    trace = "tensor-trace -o run --at run_operator --name name --out y"
    out = on_arm(ROOT / "examples/executor.cc", ["grey"], [trace, "fpe-trap on", "continue"])
    assert "no traps on aarch64" in out["fpe-trap on"]
    assert out.text.count("was raised in") == 1 and "invalid was raised in operator share" in out
    assert [record.nan for record in open_run(tmp_path / "run")] == [0] * 6 + [1024]
    assert "invalid was raised in run_model" in on_arm(
        ROOT / "examples/executor.cc", ["grey"], ["fpe-trap on --during run_model", "continue"]
    )
