"""PyTorch's shim."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from dbgext.capture.sources.shim.shims import Shim
from dbgext.support.errors import DbgextError

if TYPE_CHECKING:
    from dbgext.runs.run import Run


def _flags(library: Path) -> list[str]:
    include, base = library.parent.parent / "include", library.with_name("libc10.so")
    if not (include / "ATen/record_function.h").is_file():
        raise DbgextError(f"torch's headers are not installed beside {library.name}")
    has_new_strings = b"_ZNK3c106Device3strB5cxx11Ev" in base.read_bytes()  # c10::Device::str
    # Without NDEBUG, RecordFunction has another layout than in a release build.
    defines = ["NDEBUG", "AT_PER_OPERATOR_HEADERS", f"_GLIBCXX_USE_CXX11_ABI={has_new_strings:d}"]
    return [f"-I{include}", *(f"-D{each}" for each in defines), str(library), str(base)]


def _check(run: Run) -> bool:
    seen = [(each.op, each.shape, each.min, each.max, each.mean) for each in run]
    edges = [[given.producer for given in each.inputs] for each in run.graph]
    return edges == [[], [0], [1], [2]] and seen == [
        ("arange", (600,), 0, 599, 299.5),
        ("view", (20, 30), 0, 599, 299.5),
        ("t", (30, 20), 0, 599, 299.5),
        ("mul.Scalar", (30, 20), 0, 299.5, 149.75),
    ]


SHIM = Shim("libtorch_cpu.so", _flags, _check, python_package="torch")
