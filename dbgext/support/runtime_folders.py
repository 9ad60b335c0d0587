"""Finds the modules that the folders in `dbgext/runtimes` supply to the packages before them."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType

RUNTIMES = Path(__file__).parents[1] / "runtimes"


@functools.cache
def supplied(module: str) -> dict[str, ModuleType]:
    """Return the module of this name from each runtime that has one, by the runtime's name."""
    names = sorted(path.parent.name for path in RUNTIMES.glob(f"*/{module}.py"))
    return {name: importlib.import_module(f"dbgext.runtimes.{name}.{module}") for name in names}
