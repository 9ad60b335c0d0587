"""What `dbgext setup` and `dbgext doctor` ask of a debugger's own Python."""

from __future__ import annotations

import platform
from typing import Any

from dbgext.support.dependencies import REQUIREMENTS, location_of
from dbgext.support.this_python import abi_tag


def describe_python() -> dict[str, Any]:
    return {
        "version": platform.python_version(),
        "abi": abi_tag(),
        "packages": {name: location_of(name) for name in REQUIREMENTS},
    }
