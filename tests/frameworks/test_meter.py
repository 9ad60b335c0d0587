"""The meter: its kernels under emulation, its host side on the stand-in driver, and its build by NVRTC."""

import os
import re
import subprocess
import sys

import pytest
from cuda_standin import driver_environment
from harness import PROGRAMS, PYTHONPATH, TIMEOUT, need_dependency, need_program

from dbgext.capture.sources.cuda import compile as compiling
from dbgext.capture.sources.cuda.compile import SOURCE, find_nvrtc, meter_image
from dbgext.support.errors import DbgextError

CASES = ["sizes", "large_tensors", "layouts", "special_values", "streams", "graphs", "refusals", "full_ring"]


@pytest.fixture
def run_cases(build):
    library = build("meter_calls.cc", "-shared", "-fPIC", "-g0")

    def run(*cases, **variables):
        environment = {**os.environ, "PYTHONPATH": PYTHONPATH, **driver_environment(), **variables}
        command = [sys.executable, PROGRAMS / "meter_cases.py", library, *cases]
        return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=environment)

    return run


@pytest.fixture
def nvidia():
    return need_dependency("nvrtc") / "site-packages/nvidia/cu13"


def test_the_meter_on_the_standin(run_cases):
    done = run_cases(*CASES)
    assert (done.returncode, done.stdout.split()) == (0, CASES), done.stderr


def test_a_meter_that_measures_wrongly_is_refused(run_cases):
    done = run_cases("sizes", METER_FAULT="1")
    assert "the GPU and the CPU disagree on the zeros of a trial tensor of f16" in done.stderr


def test_the_calls_and_constants_are_those_of_nvidias_header(nvidia):
    header = SOURCE.with_name("driver.h")
    constants = re.findall(r"^constexpr \w+ (\w+) =", header.read_text(), re.MULTILINE)
    assert len(constants) > 10
    source = f'#include "{PROGRAMS}/driver_prototypes.h"\n'
    for name in constants:
        prefix = "CUDA" if name.startswith(("success", "error")) else "CU"
        source += f"static_assert(dbgext::cuda::{name} == {prefix}_{name.upper()});\n"
    command = [need_program("g++"), "-std=c++20", "-fsyntax-only", f"-I{nvidia}/include", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_nvrtc_compiles_the_meter_once(nvidia, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    near = [nvidia / "lib/libcudart.so.13"]
    with pytest.raises(DbgextError, match=r"cannot compile the meter for sm_11 \(.*gpu-architecture"):
        meter_image(11, near)
    image = meter_image(90, near)
    names = re.findall(r"^DBGEXT_KERNEL\((\w+)", SOURCE.read_text(), re.MULTILINE)
    assert image.startswith(b"\x7fELF") and len(names) == 15
    assert all(f".text.{name}\0".encode() in image for name in names)
    monkeypatch.delattr(compiling, "_compile")
    assert meter_image(90, near) == image


@pytest.mark.parametrize(
    "loaded, nvrtc",
    [
        ("torch/lib/libtorch_cuda.so", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("torch/lib/libtorch_cuda.so", "nvidia/cu13/lib/libnvrtc.so.13"),
        ("torch/lib/libtorch_cuda.so", "torch/lib/libnvrtc-b51b459d.so.12"),
        ("nvidia/cublas/lib/libcublas.so.12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
        ("conda/lib/libcudart.so.12.8.90", "conda/lib/libnvrtc.so.12.8.93"),
        ("elsewhere/libnvrtc.so.12", "elsewhere/libnvrtc.so.12"),
        ("lib/libc.so.6", "toolkit/lib64/libnvrtc.so.13"),
    ],
)
def test_nvrtc_is_found_near_the_programs_libraries(tmp_path, monkeypatch, loaded, nvrtc):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    loaded, nvrtc = tmp_path / loaded, tmp_path / nvrtc
    decoys = [nvrtc.with_name(name) for name in ("libnvrtc.alt.so.13", "libnvrtc-builtins.so.13.0")]
    for path in (loaded, nvrtc, *decoys):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert find_nvrtc([loaded]) == nvrtc.resolve()
    with pytest.raises(DbgextError, match="cannot load NVRTC"):
        meter_image(90, [loaded])
