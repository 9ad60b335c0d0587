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


def is_in_a_debugger() -> bool:
    return "_gdb" in sys.modules or "lldb" in sys.modules


def setup_command() -> str:
    """Return the command that gives this very Python its packages, even if dbgext was never installed."""
    import shlex

    return f"python3 {shlex.quote(os.path.join(PACKAGE_PARENT, 'dbgext.py'))} setup --abi {abi_tag()}"


def setup_advice() -> str:
    advice = f"run `{setup_command()}` in a shell"
    return f"{advice}, or type `dbgext setup` in the debugger" if is_in_a_debugger() else advice
