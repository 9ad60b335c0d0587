"""Values whose bytes are not what they seem: Fortran's and Armadillo's arrays, headers, mapped files."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import PROGRAMS, Debugger, line_of, missing, need_program

from dbgext import open_run

GRID = np.float32([[11, 12, 13], [21, 22, 23]])
IN_MAIN = ["break kernel", "run", "up"]


def dumps(cases):
    return [f"tensor-dump {tensor} {number}.npy" for number, tensor in enumerate(cases)]


def assert_dumped(folder, cases, out):
    files = {tensor: folder / f"{number}.npy" for number, tensor in enumerate(cases)}
    wrong = [
        name
        for name, file in files.items()
        if not (file.exists() and np.array_equal(np.load(file), cases[name]))
    ]
    assert not wrong, (wrong, out)


@pytest.fixture
def program(build, tmp_path):
    if not Path("/usr/include/armadillo").exists():
        missing("libarmadillo-dev")
    np.arange(5 << 10, dtype="f4").tofile(tmp_path / "weights.bin")
    return build("misleading.cc", "-I/usr/include/opencv4", "-lopencv_core")


def test_fortran_arrays_are_read_through_their_descriptors_or_refused(debugger, tmp_path):
    subprocess.run([need_program("gfortran"), "-g", PROGRAMS / "arrays.f90"], cwd=tmp_path, check=True)
    inner = {"row": GRID[0], "flipped": GRID[::-1], "skipping": GRID[:, ::-2], "unsized --shape 2": [11, 21]}
    outer = {"fixed": GRID, "grown": GRID, "shifted": GRID, "xs": GRID[1], "fixed(2,2:3)": GRID[1, 1:]}
    outer.update({"backwards": GRID[1, ::-1], "large": np.tile(GRID[0], (50000, 1))})
    outer.update({"fixed(2:1:-1,:)": GRID[::-1], "grown(:,3:1:-2)": GRID[:, ::-2]})
    inner["flipped(:,2)"] = GRID[::-1, 1]
    refused = ["tensor-dump unsized no.npy", "tensor-dump unset no.npy"]
    commands = dumps({**inner, **outer})
    commands[len(inner) : len(inner)] = [refused[0], "up", refused[1], "tensor-print"]
    out = debugger.run(tmp_path / "a.out", [f"break {line_of('arrays.f90', 'in show')}", "run", *commands])
    assert not (tmp_path / "no.npy").exists()
    if debugger.name == "lldb":  # it has no Fortran
        assert not list(tmp_path.glob("*.npy"))
        return
    assert_dumped(tmp_path, {**inner, **outer}, out)
    assert "--shape" in out[refused[0]] and "allocated" in out[refused[1]]
    assert "grown" in out["tensor-print"]


def test_printing_a_nameless_union_from_fortran_does_not_crash_gdb(program, tmp_path):
    commands = ["print nameless", "print to_nameless", "tensor-print nameless"]
    out = Debugger("gdb", tmp_path).run(program, ["set language fortran", *commands])
    assert "words" in out[commands[0]] and "Fatal signal" not in out


def test_headers_and_column_major_matrices(debugger, program, tmp_path):
    cases = {
        "(long)&mat --shape 4": [7] * 4,
        "(long)&mat --shape 4 --dtype f32": [7] * 4,
        "(void*)&mat --dtype i32": np.full((2, 2), 7, "f4").view("i4"),
        "matrix": GRID,
        "column": GRID[:, 1],
        "cube": np.stack([GRID, -GRID], 2),
        "grid.data --shape 2,3 --strides 1,grid.rows": GRID,
    }
    trace = "tensor-trace -o run --at grow --out $rdi --dtype f32"
    out = debugger.run(
        program, [*IN_MAIN, *dumps(cases), "tensor-print grid", "tensor-print part", trace, "continue"]
    )
    assert_dumped(tmp_path, cases, out)
    assert "`--strides 1,rows` if it is column-major" in out["tensor-print grid"]
    assert "tensor-type" not in out["tensor-print part"]
    assert open_run(tmp_path / "run").load("grow").tolist() == [[5] * 3]


def test_a_mapped_file_in_a_core(debugger, program, tmp_path):
    Debugger("gdb", tmp_path).run(program, [*IN_MAIN, "gcore saved.core"])
    cases, weights = {"mapped+5 --shape 3000": 1029 + np.arange(3000)}, tmp_path / "weights.bin"
    cases["mapped --shape 2 --scale mapped[1]"] = [1024 * 1025, 1025 * 1025]
    cases["mapped[2]@2"] = [1026, 1027]
    weights.rename(tmp_path / "moved.bin")
    show = "tensor-print mapped --shape 4"
    # In turn, the file is missing, is back, has been written to, and is an identical copy.
    changes = ["os.link('moved.bin', 'weights.bin')", "os.utime('weights.bin')"]
    changes += ["os.unlink('weights.bin'); shutil.copy('moved.bin', 'weights.bin')"]
    steps = [each for change in changes for each in (show, f"python import os, shutil; {change}")]
    out = debugger.run(program, ["up", *steps, *dumps(cases)], core="saved.core")
    absent, back, written = out.all(show)
    assert "weights.bin, which is missing" in absent and "min 1024  max 1027" in back
    assert "has been written to since" in written and "taken to be a true copy" in out
    assert_dumped(tmp_path, cases, out)
