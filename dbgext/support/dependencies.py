"""Finding NumPy and friends for a debugger's Python, which ignores the user's virtual environment."""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType

from dbgext.support.background import signals_blocked
from dbgext.support.files import cache_folder

# Each module that dbgext imports, and the package that `dbgext setup` installs for it.
REQUIREMENTS = {
    "numpy": "numpy",
    "ml_dtypes": "ml_dtypes",
    "pygments": "pygments",
    "gguf": "gguf",
    "PIL": "pillow",
}
_MODULES = frozenset((*REQUIREMENTS, "yaml", "tqdm"))  # gguf imports the last two

PACKAGE_PARENT = str(Path(__file__).resolve().parents[2])


def abi_tag() -> str:
    """Such as cpython-311-x86_64-linux-gnu."""
    return EXTENSION_SUFFIXES[0].split(".")[1]


def private_folder(abi: str) -> str:
    return str(cache_folder() / "python" / abi)


def _has_fitting_numpy(folder: str) -> bool:
    core = f"_multiarray_umath{EXTENSION_SUFFIXES[0]}"
    return any(os.path.exists(os.path.join(folder, "numpy", name, core)) for name in ("_core", "core"))


def _fitting_folders() -> list[str]:
    environments = [os.path.join(PACKAGE_PARENT, ".venv"), os.environ.get("VIRTUAL_ENV")]
    folders = [private_folder(abi_tag()), PACKAGE_PARENT]
    for environment in filter(None, environments):
        folders += glob.glob(os.path.join(glob.escape(environment), "lib", "python*", "site-packages"))
    return [folder for folder in (*folders, *sys.path) if _has_fitting_numpy(folder)]


class _QuietLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        before = dict(os.environ)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its threads would only spin
        try:
            with signals_blocked():
                super().exec_module(module)
        finally:
            # LLDB hands its environment to the program.
            for name in os.environ.keys() - before.keys():
                del os.environ[name]
            os.environ.update(before)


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
                raise ModuleNotFoundError("No module named 'numpy'; run `dbgext setup`", name=name)
            spec.loader = _QuietLoader(name, spec.origin)
        return spec


def install_finder() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
