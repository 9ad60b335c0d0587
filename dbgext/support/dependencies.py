"""Finding NumPy and friends for a debugger's Python, which ignores the user's virtual environment.

Loading the extension imports this module, so its functions import what only they need.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from dbgext.support.this_python import PACKAGE_PARENT, abi_tag, setup_advice

# Each module that dbgext imports, and the package that `dbgext setup` installs for it.
REQUIREMENTS = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "pygments": "pygments",
    "gguf": "gguf",
    "PIL": "pillow",
    "jinja2": "jinja2",
}
# With the optional onnx, and what all of those import.
_MODULES = frozenset((*REQUIREMENTS, "onnx", "google", "typing_extensions", "yaml", "tqdm", "markupsafe"))


def private_folder(abi: str) -> str:
    from dbgext.support.files import cache_folder

    return str(cache_folder() / "python" / abi)


def _has_fitting_numpy(folder: str) -> bool:
    core = f"_multiarray_umath{EXTENSION_SUFFIXES[0]}"
    return any(os.path.exists(os.path.join(folder, "numpy", name, core)) for name in ("_core", "core"))


def lent_folder(abi: str) -> str:
    """A link to an environment's packages, which `dbgext setup` makes when it cannot download any."""
    return f"{private_folder(abi)}.lent"


def environment_folders() -> list[str]:
    """Where packages may be for this copy of dbgext and this shell, but not for another."""
    from pathlib import Path

    environments = filter(None, [os.path.join(PACKAGE_PARENT, ".venv"), os.environ.get("VIRTUAL_ENV")])
    inside = (folder for each in environments for folder in Path(each).glob("lib/python*/site-packages"))
    return [PACKAGE_PARENT, *map(str, inside)]


def _fitting_folders() -> list[str]:
    folders = [private_folder(abi_tag()), *environment_folders(), lent_folder(abi_tag()), *sys.path]
    return list(filter(_has_fitting_numpy, folders))


def location_of(name: str) -> str | None:
    try:
        return importlib.import_module(name).__file__
    except Exception:  # a package built for another Python can fail in any way
        return None


def missing_packages() -> list[str]:
    importlib.invalidate_caches()
    return [name for name in REQUIREMENTS if location_of(name) is None]


class _QuietLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        from dbgext.support.background import one_blas_thread, signals_blocked

        writes_nothing = sys.dont_write_bytecode
        sys.dont_write_bytecode = bool(sys.flags.dont_write_bytecode)  # or LLDB compiles NumPy at each start
        try:
            with one_blas_thread(), signals_blocked():  # LLDB hands its environment to the program
                super().exec_module(module)
        finally:
            sys.dont_write_bytecode = writes_nothing


class _Finder:
    """Offers only our own dependencies, so the rest of a site-packages folder stays out of the debugger."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        folders = _fitting_folders()
        spec = PathFinder.find_spec(name, folders)
        if name == "numpy":
            if spec is None or spec.origin is None:
                raise ModuleNotFoundError(f"No module named 'numpy'; {setup_advice()}", name=name)
            spec.loader = _QuietLoader(name, spec.origin)
        return spec


def install_finder() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
