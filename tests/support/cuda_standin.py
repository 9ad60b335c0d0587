"""Builds the stand-in for CUDA of tests/programs/cuda_standin.

`eval "$(python tests/support/cuda_standin.py)"` sets a shell up to use it.
"""

import contextlib
import fcntl
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from harness import PROGRAMS, PYTHONPATH, linking, missing, need_dependency, need_package, need_program

SOURCES = PROGRAMS / "cuda_standin"
CACHE = Path(tempfile.gettempdir()) / f"dbgext-cuda-standin-{os.getuid()}"


@functools.cache
def _library(name: str, source: Path, *flags: str) -> Path:
    """Compile a shared library, once for each content of its source and of the project's headers in it."""
    compiler = [need_program("g++"), "-std=c++20"]
    rule = subprocess.check_output([*compiler, "-MM", "-MG", source], text=True)
    files = [Path(word) for word in shlex.split(rule.replace("\\\n", ""))[1:]]
    contents = [file.read_bytes() for file in files if file.is_file()]
    folder = CACHE / hashlib.sha256(repr((name, flags, contents)).encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / name).exists():
            options = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}", "-o", folder / "partial"]
            done = subprocess.run([*compiler, source, *flags, *options], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr[-3000:]
            (folder / "partial").rename(folder / name)
    return folder / name


def driver() -> Path:
    """Return the stand-in's libcuda.so.1."""
    return _library("libcuda.so.1", SOURCES / "driver.cc", "-fvisibility=hidden", "-Wl,-Bsymbolic")


def _joined(variable: str, *paths: Path | str) -> str:
    return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(variable)]))


def driver_environment() -> dict[str, str]:
    """Return the variables with which a program finds the driver, the sample kernels and dbgext's meter."""
    kernels = [
        _library("libkernels.so", SOURCES / "kernels.cc"),
        _library("libmeter_emulated.so", PROGRAMS / "meter_emulated.cc", "-O1"),
    ]
    return {
        "LD_LIBRARY_PATH": _joined("LD_LIBRARY_PATH", driver().parent),
        "STANDIN_KERNELS": os.pathsep.join(map(str, kernels)),
    }


def torch_environment() -> dict[str, str]:
    """Return the variables with which `import torch_cuda_standin` gives a program `cuda` devices."""
    root, variables = need_package("torch").resolve(), driver_environment()
    if (root / "lib/libtorch_cuda.so").exists():
        missing("a build of torch for the CPU alone, whose CUDA library the stand-in can be,")
    release = hashlib.sha256((root / "version.py").read_bytes()).hexdigest()
    flags = [f"-isystem{root}/include", f"-DRELEASE={release}", *linking(root / "lib", "torch_cpu", "c10")]
    library = _library("libtorch_cuda.so", SOURCES / "torch_cuda.cc", *flags)
    # The real NVRTC compiles the meter, although the stand-in then runs it under emulation.
    nvrtc = need_dependency("nvrtc").resolve() / "site-packages/nvidia/cu13/lib"
    with contextlib.suppress(FileExistsError):
        (library.parent / "lib64").symlink_to(nvrtc)
    return {
        "CUDA_HOME": str(library.parent),
        "LD_LIBRARY_PATH": f"{library.parent}:{variables['LD_LIBRARY_PATH']}",
        "STANDIN_KERNELS": f"{library}:{variables['STANDIN_KERNELS']}",
        "PYTHONPATH": _joined("PYTHONPATH", PYTHONPATH, SOURCES),
    }


if __name__ == "__main__":
    for variable, value in torch_environment().items():
        print(f"export {variable}={shlex.quote(value)}")
