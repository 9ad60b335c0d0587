"""One reader for each foreign format.

Every public module here is found by itself, and has:

    DESCRIPTION: str                  what to call it in "give a run folder, ..."
    recognises(path: Path) -> bool    cheap, and never raises for a readable path
    read(path: Path, hints: Hints) -> Run
    IS_FALLBACK = True                optional: ask it only when nothing more specific fits
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def readers() -> list[ModuleType]:
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [importlib.import_module(f"{__name__}.{name}") for name in names if not name.startswith("_")]
