"""dbgext's own log, which is off until DBGEXT_LOG names a file, or is `-` for standard error."""

from __future__ import annotations

import functools
import logging
import os


@functools.cache
def _root() -> logging.Logger:
    root = logging.getLogger("dbgext")
    root.propagate = False  # a debugger's other scripts, or the user's program, own the root logger
    target = os.environ.get("DBGEXT_LOG")
    if not target:
        root.setLevel(logging.CRITICAL + 1)
        return root
    handler = (
        logging.StreamHandler()
        if target == "-"
        else logging.FileHandler(target, "a", "utf-8", errors="replace")
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(process)d %(name)s: %(message)s"))
    root.addHandler(handler)
    root.setLevel(logging.DEBUG)
    return root


def logger(module: str) -> logging.Logger:
    """The logger for a module's `__name__`. Raises OSError if the log's file cannot be opened."""
    return _root().getChild(module.removeprefix("dbgext."))
