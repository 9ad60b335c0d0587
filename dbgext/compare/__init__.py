"""Metrics, tolerances, alignment and diagnosis."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any


class _CallablePackage(ModuleType):
    """Importing this package binds `dbgext.compare` to it, so it has to act as that public function."""

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return importlib.import_module("dbgext.compare.api").compare(*arguments, **options)


sys.modules[__name__].__class__ = _CallablePackage
