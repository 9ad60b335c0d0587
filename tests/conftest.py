import functools
import signal
import subprocess
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness", "adapters", "tracing")

from harness import (  # noqa: E402
    PROGRAMS,
    Debugger,
    linking,
    missing,
    need_debugger,
    need_dependency,
    need_package,
    need_program,
)

# A shell starts a background job with SIGINT ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(params=["gdb", "lldb"])
def debugger(request, tmp_path):
    return Debugger(request.param, tmp_path)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles a file of tests/programs, once for each set of flags."""

    @functools.cache
    def compile_program(source, *flags, compiler="g++"):
        output = tmp_path_factory.mktemp("build") / Path(source).stem
        command = [need_program(compiler), "-std=c++20", "-g", "-w", PROGRAMS / source, "-o", output, *flags]
        done = subprocess.run([*map(str, command), "-pthread"], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return output

    return compile_program


@pytest.fixture(scope="session")
def onednn2():
    """Compiler flags for the system's oneDNN, which is version 2 on Debian 12."""
    return ["-ldnnl"] if Path("/usr/include/dnnl.hpp").exists() else missing("libdnnl-dev")


@pytest.fixture(scope="session")
def onednn3():
    """Compiler flags for oneDNN 3."""
    root = need_dependency("onednn3")
    return [f"-I{root}/include", *linking(root / "lib", "dnnl")]


@pytest.fixture(params=["onednn2", "onednn3"])
def onednn(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def libtorch():
    root = need_package("torch")
    return [f"-I{root}/include", *linking(root / "lib", "torch_cpu", "c10")]


@pytest.fixture(scope="session")
def llama():
    root = need_dependency("llama")
    return [f"-I{root}/include", *linking(root / "lib", "llama", "ggml", "ggml-base", "ggml-cpu")]


@pytest.fixture
def custom(build):
    return build("custom.cc")


@pytest.fixture(params=["gdb", "lldb"])
def run(request, tmp_path, monkeypatch):
    """The start of a `dbgext run` command line."""
    need_debugger(request.param)
    monkeypatch.chdir(tmp_path)
    return ["run", "--debugger", request.param]
