"""ggml's shim."""

from __future__ import annotations

import subprocess
from pathlib import Path

from dbgext.capture.sources.shim.shims import Shim
from dbgext.support.errors import DbgextError

_HOOKED = ("ggml_graph_compute", "ggml_cpu_extra_compute_forward")


def _flags(library: Path) -> list[str]:
    """The shim sees only calls that go through the dynamic linker."""
    back_ends = sorted(library.parent.glob("libggml-cpu*.so*"))
    listed = subprocess.run(["readelf", "-rW", *back_ends[:1]], capture_output=True, text=True).stdout
    if not all(f" {name} " in listed for name in _HOOKED):
        raise DbgextError("this ggml has no CPU back end whose calls can be seen", "use --recorder debugger")
    return []


SHIM = Shim("libggml-base.so", _flags, None, python_package="llama_cpp")
