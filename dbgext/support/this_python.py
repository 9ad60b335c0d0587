"""The Python that is running dbgext, which may be a debugger's own."""

from __future__ import annotations

import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES

PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__))))
# For `python -c`, which like `-m dbgext` would otherwise prefer modules in the current folder.
START_DBGEXT = (
    f"import sys; sys.path[:] = {PACKAGE_PARENT!r}, *filter(None, sys.path); "
    "from dbgext.cli.main import main; sys.exit(main())"
)


def abi_tag() -> str:
    """Such as cpython-311-x86_64-linux-gnu."""
    return EXTENSION_SUFFIXES[0].split(".")[1]


def setup_advice() -> str:
    """Commands that give this very Python its packages, even if dbgext was never installed."""
    import shlex

    loader = shlex.quote(os.path.join(PACKAGE_PARENT, "dbgext.py"))
    advice = f"run `python3 {loader} setup --abi {abi_tag()}` in a shell"
    in_a_debugger = "_gdb" in sys.modules or "lldb" in sys.modules
    return f"{advice}, or type `dbgext setup` in the debugger" if in_a_debugger else advice
