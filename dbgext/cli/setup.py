"""Provide NumPy and the other dependencies for each debugger's own Python, where it has none that fit.

They go into dbgext's cache folder. No Python installation is changed.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path
from typing import Any

from dbgext.cli.debuggers import NAMES, ask, find_debugger, installed_debuggers
from dbgext.support.dependencies import REQUIREMENTS, environment_folders, lent_folder, private_folder
from dbgext.support.errors import DbgextError
from dbgext.support.installing import install_packages


def configure(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--debugger", choices=NAMES, help="set up only this one")
    which.add_argument("--abi", metavar="TAG", help="set up the Python that an error message names")
    parser.add_argument("--onnx", action="store_true", help="add the onnx package, for .onnx and .pb files")


def _missing(python: dict[str, Any]) -> list[str]:
    return [name for name, location in python["packages"].items() if location is None]


def _lender(python: dict[str, Any]) -> str | None:
    """The environment that the packages come from, if another copy of dbgext would not look there."""
    homes = {str(Path(location).parents[1]) for location in python["packages"].values() if location}
    return next((folder for folder in environment_folders() if folder in homes), None)


def _set_up(name: str, more: list[str]) -> None:
    python = ask(name, "describe_python")
    lender = _lender(python)
    if _missing(python) or lender or more:
        packages = ", ".join([*REQUIREMENTS.values(), *more])
        print(f"{name}: installing {packages} for its Python {python['version']}", flush=True)
        try:
            install_packages(python["abi"], sys.executable, more)
        except DbgextError as error:
            if _missing(python) or more or not lender:
                raise
            print(f"{name}: {error.cause}, so every checkout will use those in {lender}")
            link = Path(lent_folder(python["abi"]))
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.abspath(lender))
        python = ask(name, "describe_python")
    if missing := _missing(python):
        raise DbgextError(f"{name}'s Python still cannot import {', '.join(missing)}", "run `dbgext doctor`")
    print(f"{name}: ready, with NumPy from {os.path.dirname(python['packages']['numpy'])}")


def execute(arguments: argparse.Namespace) -> int:
    more = ["onnx"] * arguments.onnx
    if arguments.abi:
        install_packages(arguments.abi, sys.executable, more)
        print(f"ready, with the packages in {private_folder(arguments.abi)}; a running debugger can go on")
        return 0
    names = [name for name, found in installed_debuggers().items() if isinstance(found, str)]
    for name in [arguments.debugger] if arguments.debugger else names or NAMES:
        find_debugger(name)
        _set_up(name, more)
    return 0
