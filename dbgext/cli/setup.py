"""Provide NumPy and the other dependencies for each debugger's own Python, where it has none that fit.

They go into dbgext's cache folder. No Python installation is changed.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile

from dbgext.cli.debuggers import NAMES, ask, find_debugger, installed_debuggers
from dbgext.support.dependencies import REQUIREMENTS, private_folder
from dbgext.support.errors import DbgextError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--debugger", choices=NAMES, help="set up only this one")


def _installer() -> list[str]:
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip", "install", "--no-compile"]
    if uv := shutil.which("uv"):
        return [uv, "pip", "install"]
    if pip := shutil.which("pip3") or shutil.which("pip"):
        return [pip, "install", "--no-compile"]
    raise DbgextError("neither pip nor uv is installed", "install one of them")


def _install(version: str, folder: str) -> None:
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with tempfile.TemporaryDirectory(dir=os.path.dirname(folder)) as scratch:
        fresh = os.path.join(scratch, "new")
        command = [*_installer(), "--target", fresh, "--python-version", version, "--only-binary", ":all:"]
        done = subprocess.run(
            [*command, *REQUIREMENTS.values()], capture_output=True, text=True, errors="replace"
        )
        if done.returncode:
            reason = (done.stderr.strip().splitlines() or ["no output"])[-1]
            raise DbgextError(f"cannot install packages for Python {version} ({reason})", "check the network")
        if os.path.exists(folder):
            os.rename(folder, os.path.join(scratch, "old"))
        os.rename(fresh, folder)


def _missing(python: dict[str, dict[str, str | None]]) -> list[str]:
    return [name for name, location in python["packages"].items() if location is None]


def _set_up(name: str) -> None:
    python = ask(name, "describe_python")
    if _missing(python):
        print(
            f"{name}: installing {', '.join(REQUIREMENTS.values())} for its Python {python['version']}",
            flush=True,
        )
        _install(python["version"], private_folder(python["abi"]))
        python = ask(name, "describe_python")
    if missing := _missing(python):
        raise DbgextError(f"{name}'s Python still cannot import {', '.join(missing)}", "run `dbgext doctor`")
    print(f"{name}: ready, with NumPy from {os.path.dirname(python['packages']['numpy'])}")


def execute(arguments: argparse.Namespace) -> int:
    names = [name for name, found in installed_debuggers().items() if isinstance(found, str)]
    for name in [arguments.debugger] if arguments.debugger else names or NAMES:
        find_debugger(name)
        _set_up(name)
    return 0
