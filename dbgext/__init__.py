"""Read, trace and compare tensors in unmodified programs, from GDB and LLDB."""

from __future__ import annotations

import importlib
from typing import Any

__version__ = "0.1.0"

# Imported on first use, so that loading the extension does not import NumPy.
_PUBLIC = {
    "RunWriter": "dbgext.runs.writer",
    "TensorView": "dbgext.tensor.view",
    "adapter": "dbgext.debugger.commands.tensor_type",
    "compare": "dbgext.api.comparing",
    "open_run": "dbgext.api.opening",
    "read": "dbgext.debugger.commands.registry",
}
__all__ = ["RunWriter", "TensorView", "adapter", "compare", "open_run", "read"]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'dbgext' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)


def __lldb_init_module(debugger: object, _session: object) -> None:
    """LLDB imports by name and finds this package before dbgext.py, so its entry point is here."""
    importlib.import_module("dbgext.debugger.commands.registry").install(debugger)
