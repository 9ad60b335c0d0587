"""JAX's shim. `trigger.c` starts `agent/` in the program, whose messages `shim.cc` carries to `feed.py`."""

from __future__ import annotations

from dbgext.capture.sources.shim.shims import Shim

SHIM = Shim("libjax_common.so", lambda library: [], None, python_package="jaxlib")
