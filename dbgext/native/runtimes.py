"""Runtime: how to tell the libraries in `dbgext.runtimes` among the files that a process has loaded."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import pkgutil
import re
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from dbgext.native.process import Module
from dbgext.support.errors import DbgextError

PLUG_INS = "dbgext.runtimes"


class Runtime(NamedTuple):
    libraries: str | None = None  # a pattern for the files whose versions a run records
    version: Callable[[Module], str | None] = lambda module: None
    ignores_caps: bool = False  # no variable of the sweeps reaches its kernels or its thread count
    traced_in: str | None = None  # a pattern for the files that its hooks are installed in
    # The function that runs each operator, if its hook needs no earlier one, and how many arguments it has.
    operator_entry: tuple[str, int] | None = None
    operator_frame: str | None = (
        None  # a pattern for a function on an operator's stack, with its name as a group
    )
    is_linked_into: Callable[[Module], bool] | None = None  # asked of a program, for a static library
    python_packages: str | None = None  # a pattern for how the packages' names begin that bring it with them
    python_files: str | None = None  # a pattern for its own Python files, whose lines are not the user's
    converts_in: str | None = None  # a pattern for the files that run another's model only to convert it
    namespaces: tuple[str, ...] = ()  # of its C++ functions, if a program may have them linked in
    needs_its_shim: bool = False  # no debugger can trace it

    def is_traced_in(self, module: Module) -> bool:
        """Return whether a library or a program holds code that its hooks are installed in."""
        if self.traced_in and re.match(self.traced_in, module.name):
            return True
        with contextlib.suppress(DbgextError):
            return bool(self.is_linked_into and module.is_program and self.is_linked_into(module))
        return False


@functools.cache
def plug_ins() -> dict[str, ModuleType]:
    names = sorted(each.name for each in pkgutil.iter_modules(importlib.import_module(PLUG_INS).__path__))
    return {name: importlib.import_module(f"{PLUG_INS}.{name}") for name in names}


@functools.cache
def runtimes() -> dict[str, Runtime]:
    return {name: module.RUNTIME for name, module in plug_ins().items() if hasattr(module, "RUNTIME")}


def traced_runtimes() -> list[str]:
    return [name for name, runtime in runtimes().items() if runtime.traced_in]


def owner_of(module: Module) -> Runtime | None:
    owners = (
        each for each in runtimes().values() if each.libraries and re.match(each.libraries, module.name)
    )
    return next(owners, None)


def version_in(module: Module, pattern: str, *files: str) -> str | None:
    """Search files near a library, named relative to its folder's parent."""
    root = Path(os.path.realpath(module.path)).parent.parent
    for name in files:
        try:
            if found := re.search(pattern, (root / name).read_text(errors="replace")):
                return ".".join(found.groups())
        except OSError:
            continue
    return None
