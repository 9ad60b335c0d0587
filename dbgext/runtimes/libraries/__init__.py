"""One module for each library whose tensors can be read.

Every module here is found by itself. Its name is the one that `--as` and `--trace` take, and it has:

    ADAPTER: Adapter
    class Hooks(RuntimeHooks)    if it is traced; a package keeps the class in its module `hooks`
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from typing import TYPE_CHECKING

from dbgext.native.process import Module
from dbgext.runtimes.adapter import Adapter

if TYPE_CHECKING:
    from dbgext.runtimes.tracker import RuntimeHooks


@functools.cache
def adapters() -> dict[str, Adapter]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return {name: importlib.import_module(f"{__name__}.{name}").ADAPTER for name in names}


def owner_of(module: Module) -> Adapter | None:
    owners = (
        each for each in adapters().values() if each.libraries and re.match(each.libraries, module.name)
    )
    return next(owners, None)


def traced_runtimes() -> list[str]:
    return [name for name, adapter in adapters().items() if adapter.traced_in]


def hooks_of(runtime: str) -> type[RuntimeHooks]:
    module = importlib.import_module(f"{__name__}.{runtime}")
    if hasattr(module, "__path__"):
        module = importlib.import_module(f"{module.__name__}.hooks")
    hooks: type[RuntimeHooks] = module.Hooks
    return hooks
