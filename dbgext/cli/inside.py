"""What `dbgext setup` and `dbgext doctor` ask of a debugger's own Python."""

from __future__ import annotations

import importlib
import platform
from typing import Any

from dbgext.support.dependencies import REQUIREMENTS, abi_tag


def _location(name: str) -> str | None:
    try:
        return importlib.import_module(name).__file__
    except Exception:  # a package built for another Python can fail in any way
        return None


def describe_python() -> dict[str, Any]:
    return {
        "version": platform.python_version(),
        "abi": abi_tag(),
        "packages": {name: _location(name) for name in REQUIREMENTS},
    }
