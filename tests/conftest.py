import fcntl
import hashlib
import os
import signal
import subprocess
from pathlib import Path

import pytest

# Idle threads spin, on cores that other tests need. OpenMP keeps its threads, which the recorders must meet.
os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_WAIT_POLICY="passive")

pytest.register_assert_rewrite("harness", "adapters", "tracing")

from harness import (  # noqa: E402
    PROGRAMS,
    STARTUP,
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
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))

collect_ignore = ["gpu"]  # `scripts/test --gpu` names it


def pytest_collection_modifyitems(items):
    """The slow folders go first, so that no worker is left alone with a long file at the end."""
    places = {"frameworks": 0, "debugger": 1}
    items.sort(key=lambda item: places.get(item.path.parent.name, len(places)))


@pytest.fixture(params=["gdb", "lldb"])
def debugger(request, tmp_path):
    return Debugger(request.param, tmp_path)


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Compiles a file of tests/programs, once for each set of flags and for all workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own

    def compile_program(source, *flags, compiler="g++"):
        words = [need_program(compiler), "-std=c++20", "-g", "-w", PROGRAMS / source, *flags, "-pthread"]
        command = list(map(str, words))
        folder = shared / f"build-{hashlib.sha256(repr(command).encode()).hexdigest()[:12]}"
        folder.mkdir(exist_ok=True)
        output = folder / Path(source).stem
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not output.exists():
                done = subprocess.run([*command, "-o", output], capture_output=True, text=True)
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
