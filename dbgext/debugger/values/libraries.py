"""The adapters of the libraries in `dbgext.runtimes`, which are plug-ins of this package."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re

from dbgext.debugger.values.adapter import Adapter
from dbgext.native.process import Module

PLUG_INS = "dbgext.runtimes"


@functools.cache
def adapters() -> dict[str, Adapter]:
    names = sorted(each.name for each in pkgutil.iter_modules(importlib.import_module(PLUG_INS).__path__))
    return {name: importlib.import_module(f"{PLUG_INS}.{name}").ADAPTER for name in names}


def owner_of(module: Module) -> Adapter | None:
    owners = (
        each for each in adapters().values() if each.libraries and re.match(each.libraries, module.name)
    )
    return next(owners, None)


def readable_by_address() -> list[str]:
    return [name for name, adapter in adapters().items() if adapter.view]


def traced_runtimes() -> list[str]:
    return [name for name, adapter in adapters().items() if adapter.traced_in]
