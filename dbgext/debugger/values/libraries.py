"""The adapters of the libraries in `dbgext.runtimes`, which are plug-ins of this package."""

from __future__ import annotations

import functools

from dbgext.debugger.values.adapter import Adapter
from dbgext.native.runtimes import plug_ins


@functools.cache
def adapters() -> dict[str, Adapter]:
    return {name: module.ADAPTER for name, module in plug_ins().items() if hasattr(module, "ADAPTER")}


def readable_by_address() -> list[str]:
    return [name for name, adapter in adapters().items() if adapter.view]
