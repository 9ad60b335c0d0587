"""Eigen, OpenCV, DLPack, std::mdspan and Python's objects."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from adapters import check_adapter, corrupting, dump_all
from harness import PROGRAMS, assert_same_bits, clang, dbgext, linking, missing, need_package, need_program
from tracing import record

from dbgext import open_run


def themselves(names):
    return {name: name for name in names.split()}


def prefix(variable, folder):
    """The system's library, unless the variable names another installation."""
    root = Path(os.environ.get(variable, "/usr"))
    found = next(root.glob(f"include/{folder}"), None) or missing(folder)
    return root, f"-I{found}"


@pytest.fixture
def mats(build):
    root, include = prefix("DBGEXT_OPENCV", "opencv[45]")
    libraries = linking(root / "lib", "opencv_core", "opencv_imgproc")
    return lambda *flags, **options: build("opencv_mats.cc", *flags, include, *libraries, **options)


@pytest.mark.parametrize("compiler", ["g++", "clang"])
def test_eigen(debugger, build, compiler):
    include = prefix("DBGEXT_EIGEN", "eigen3")[1]
    program = build("eigen_types.cc", include, compiler=clang() if compiler == "clang" else compiler)
    cases = themselves(
        "dynamic empty rows fixed fixed_rows mixed bounded vector row_vector waves halves map padded strided "
        "spread block nested row column segment transposed row_of_map ref ref_to_copy ref_to_row generic "
        "tensor row_tensor fixed_tensor tensor_map"
    )
    cases["several"] = lambda load: np.stack([load("fixed"), -load("fixed")])
    refusals = {"lazy": "Eigen::CwiseBinaryOp holds no dense array"}
    check_adapter(
        debugger, program, {**cases, "&block": "block"}, "nested", refusals, corrupting("strided", "tensor")
    )


def test_opencv(debugger, mats):
    # Clang's debug info only declares cv::Mat.
    program = mats(compiler=clang()) if debugger.name == "lldb" else mats()
    cases = themselves("image region column diagonal blob part borrowed typed halves")
    refusals = {"unallocated": "no memory yet", "&unified --as opencv": "no cv::Mat at"}
    swapped = "tensor-diff image expected_rgb.npy"
    out = check_adapter(
        debugger, program, {**cases, "proxy": "region"}, "region", refusals, swapped, corrupting("part")
    )
    assert "channel-order" in out[swapped]


def test_mats_are_found_in_registers_without_debug_info(debugger, mats):
    cases = {"$rdi": "part", "$rsi": "region"}
    out = dump_all(debugger, mats("-g0"), cases, "tensor-print", start=["break takes", "run"])
    assert out["tensor-print"].startswith("$rdi: cv::Mat float32 [2, 2, 4, 2], strides [60, 20, 5, 1]  min ")
    assert "\n$rsi: cv::Mat uint8 [4, 5, 3]" in out["tensor-print"]


def test_bgr_in_place_of_rgb_is_diagnosed(tmp_path, mats):
    for order in ("bgr", "rgb"):
        record(tmp_path, [mats(), order], "--at", "model", "--in", "in", "--out", "out")
        (tmp_path / "gdb").rename(tmp_path / order)
    first = json.loads(dbgext("diff", "bgr", "rgb", "--json", cwd=tmp_path).stdout)["first"]
    assert (first["actual"], first["cause"]) == ("model:in0", "channel-order")


def test_dlpack(debugger, build):
    program = build("dlpack_tensors.cc", f"-I{need_package('torch')}/include")
    cases = {
        **themselves("compact lanes scalar managed versioned packed"),
        "&versioned --as dlpack": "managed",
    }
    refusals = {"gpu": "GPU memory", "padded": "type 17 of 4 bits"}
    check_adapter(debugger, program, cases, "versioned", refusals)


def test_mdspan(debugger, build):
    other = os.environ.get("DBGEXT_CXX23")
    flags = ["-std=c++23", *([] if other else ["-stdlib=libc++"])]
    program = build("mdspans.cc", *flags, compiler=other or clang())
    refusals = {"doubling": "the accessor Doubling"}
    check_adapter(debugger, program, themselves("dynamic fixed left strided"), "strided", refusals)


@pytest.mark.parametrize(
    ("debugger", "library", "is_typed"),
    [("gdb", "numpy", True), ("lldb", "numpy", True), ("gdb", "paddle", False), ("lldb", "torch", False)],
    indirect=["debugger"],
)
def test_python_objects(debugger, build, tmp_path, library, is_typed):
    need_package(library)
    flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-g" if is_typed else "-g0"]
    program = [sys.executable, PROGRAMS / "python_tensors.py", build("takes_objects.cc", *flags), library]
    first, others = ("first", "all") if is_typed else ("$rdi", "$rsi")
    commands = ["tensor-dump --all saved", f"tensor-print {others} --as python", corrupting(first)]
    cases = {first: "bool" if library == "numpy" else "view"}
    out = dump_all(debugger, program, cases, *commands, start=["break takes", "run"])
    assert "a Python tuple, not a tensor" in out[commands[1]]
    run = open_run(tmp_path / "saved")
    for file in tmp_path.glob("expected_*.npy"):
        assert_same_bits(run.load(f'{others}[1]["{file.stem.removeprefix("expected_")}"]'), file)
    if library == "numpy":
        errors = {each.name.split('"')[1]: each.error for each in run if each.error}
        assert errors == {
            "swapped": "NumPy arrays of big-endian float32 are not supported",
            "objects": "NumPy arrays of object_ are not supported",
            "field": "strides of [5] bytes are not whole float32 elements",
        }
        assert not run.complete


def test_xtensor_and_halide(debugger, build):
    headers = next(Path("/usr/include").glob("halide*/HalideBuffer.h"), None) or missing("Halide's headers")
    if not Path("/usr/include/xtensor").exists():
        missing("libxtensor-dev")
    cases = {
        **dict.fromkeys(("array", "tensor", "fixed", "column_array", "column_fixed"), "grid"),
        **dict.fromkeys(("adapted", "borrowed"), "grid"),
        **dict.fromkeys(("image", "raw", "(long)raw --as halide"), "image"),
        "part": "part",
    }
    refusals = {"unallocated": "no memory yet", "stale": "newest values are on a device"}
    program = build("array_libraries.cc", f"-I{headers.parent}")
    check_adapter(debugger, program, cases, "column_array", refusals, corrupting("part"))


def test_rust(debugger, tmp_path):
    subprocess.run(
        [need_program("rustc"), "-g", "-Awarnings", PROGRAMS / "owners.rs"], cwd=tmp_path, check=True
    )

    def expected(part=np.s_[:], shape=(-1,)):
        return lambda load: np.fromfile(tmp_path / "expected.bin", "f4")[part].reshape(shape)

    owners = ("vector", "slice", "mutable", "borrowed", "boxed", "counted", "shared", "nested[n]")
    cases = {
        **dict.fromkeys(owners, expected()),
        **dict.fromkeys(("rows", "points", "tensor.data --shape tensor.shape"), expected(shape=(2, 3))),
        "first_row": expected(np.s_[:3]),
        "slice --slice n:vector.len()-1": expected(np.s_[1:5]),
        "empty": expected(np.s_[:0]),
    }
    out = dump_all(debugger, tmp_path / "owners", cases, "tensor-print", "tensor-print $xmm0 --dtype u8")
    assert "signed: alloc::vec::Vec int8 [2], contiguous  min -1  max 2" in out["tensor-print"]
    assert "register uint8 [16]" in out
